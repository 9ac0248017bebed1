// AsmJit's runtime and Boost.Context's stacks, with no thread attached and no switch reported.

#include "support.h"

#include <asmjit/x86.h>

#include <boost/context/fiber.hpp>
#include <boost/context/fixedsize_stack.hpp>
#include <exuvia_asmjit.hpp>
#include <exuvia_boost.hpp>
#include <future>
#include <thread>
#include <vector>

namespace {

namespace context = boost::context;
namespace x86 = asmjit::x86;

// Calls `callee(data)`, and gives its version. It lies on no stack, so it keeps nothing.
int (*function)(void *data, void (*callee)(void *));

// On a thread whose stack goes with it, so that no stale copy of an address is left.
template <class Work> void elsewhere(Work work) { std::thread(work).join(); }

template <class Emit> void add_emitted(exuvia::JitRuntime &runtime, Emit emit) {
    elsewhere([&] {
        asmjit::CodeHolder code;
        code.init(runtime.environment());
        x86::Assembler assembler(&code);
        emit(assembler);
        EXPECT(runtime.add(&function, &code) == asmjit::kErrorOk);
    });
}

void add(exuvia::JitRuntime &runtime, int version) {
    add_emitted(runtime, [&](auto &a) { a.push(x86::rax), a.call(x86::rsi), a.pop(x86::rcx), a.mov(x86::eax, version), a.ret(); });
}

void release(exuvia::JitRuntime &runtime) {
    elsewhere([&] { EXPECT(runtime.release(std::exchange(function, nullptr)) == asmjit::kErrorOk); });
}

template <class Work> int call(Work work) {
    return function(&work, [](void *data) { (*static_cast<Work *>(data))(); });
}

void released_function_stays_while_a_thread_waits_inside() {
    exuvia::JitRuntime runtime;
    std::promise<void> entered, go;
    add(runtime, 42);
    std::thread caller([&] { EXPECT(call([&] { entered.set_value(), go.get_future().wait(); }) == 42); });
    entered.get_future().wait();
    release(runtime);
    EXPECT(runtime.cache().reclaim().freed == 0);
    go.set_value();
    caller.join();
    EXPECT(runtime.cache().reclaim().freed == 1);
}

void function_keeps_those_that_it_calls() {
    static decltype(function) callee;
    exuvia::JitRuntime runtime;
    add(runtime, 42);
    add_emitted(runtime, [](auto &a) { a.jmp(asmjit::imm(callee = function)); });
    elsewhere([&] {
        EXPECT(runtime.release(callee) == asmjit::kErrorOk);
        EXPECT(runtime.release(callee) == asmjit::kErrorInvalidArgument);
    });
    EXPECT(runtime.cache().reclaim().freed == 0);
    elsewhere([&] { EXPECT(call([] {}) == 42), runtime.reset(); });
    EXPECT(runtime.cache().reclaim().freed == 2);
}

template <class Source> void each_version_stays_until_its_fiber_has_ended(Source source) {
    exuvia::JitRuntime runtime;
    std::vector<context::fiber> fibers;
    for (int version = 0; version < 20; version++) {
        const auto park_inside = [version](context::fiber &&resumer) {
            EXPECT(call([&] { resumer = std::move(resumer).resume(); }) == version);
            return std::move(resumer);
        };
        add(runtime, version);
        elsewhere([&] {
            exuvia::StackAllocator stacks(runtime.cache(), source);
            fibers.push_back(context::fiber(std::allocator_arg, stacks, park_inside).resume());
        });
        release(runtime);
    }
    EXPECT(runtime.cache().reclaim().freed == 0);
    for (context::fiber &parked : fibers) {
        elsewhere([&] { EXPECT(!std::move(parked).resume()); });
        EXPECT(runtime.cache().reclaim().freed == 1);
    }
}

void region_is_finished_and_freed_from_cpp() {
    const exuvia::Cache cache;
    elsewhere([&] {
        exuvia::Region region(cache, SPAN(host, host_end));
        region.write(0, host, SPAN(host, host_end));
        const auto finished = region.finish<host_fn>();
        int calls = 0;
        EXPECT(finished(&calls, count, 7) == 7 && calls == 1);
        cache.free(finished);
    });
    EXPECT(cache.reclaim().freed == 1);
}

void stack_that_cannot_be_added_is_an_error() {
    try {
        exuvia::StackAllocator(nullptr).allocate();
        EXPECT(false);
    } catch (const exuvia::Error &error) {
        EXPECT(error.status() == EXUVIA_BAD_HANDLE);
    }
}

} // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): one that escapes fails the test.
int main() {
    released_function_stays_while_a_thread_waits_inside();
    function_keeps_those_that_it_calls();
    each_version_stays_until_its_fiber_has_ended(context::protected_fixedsize_stack());
    each_version_stays_until_its_fiber_has_ended(context::fixedsize_stack());
    region_is_finished_and_freed_from_cpp();
    stack_that_cannot_be_added_is_an_error();
}
