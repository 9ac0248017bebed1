// Skynet on AsmJit and Boost.Context: a tree of tasks, each parked in compiled code until its ten children have
// ended, while that code is compiled again and again.
//
//     skynet exuvia    releases each old version to exuvia::JitRuntime: the sum is right, and all of them are freed
//     skynet release   releases it to asmjit::JitRuntime: a task returns into freed code, and the process traps
//     skynet leak      never releases: the sum is right, and every version stays

#include <asmjit/x86.h>

#include <chrono>
#include <cstdio>
#include <exuvia_asmjit.hpp>
#include <future>
#include <string_view>

#include "scheduler.hpp"

namespace {

constexpr int threads = 4;
constexpr int64_t leaves = 100'000;
constexpr int least_versions = 500;

struct WithExuvia {
    using Stack = exuvia::Stack;
    exuvia::JitRuntime runtime{often()};

    static exuvia::Config often() {
        exuvia::Config config;
        config.threshold = 4 << 10;
        return config;
    }

    exuvia::Attached attach() { return exuvia::Attached(runtime.cache()); }
    static exuvia::Blocked block() { return {}; }
    Stack register_stack(void *memory, size_t size) { return {runtime.cache(), memory, size}; }
    template <class Switch> static void mount(Stack &stack, Switch resume) { stack.mount(resume); }
    template <class Switch> static void suspend(Switch away) { exuvia::suspend(away); }

    size_t bytes_in_use() {
        runtime.cache().reclaim();
        return runtime.cache().stats().used_bytes;
    }
};

struct WithAsmJitAlone {
    struct Stack {};
    asmjit::JitRuntime runtime{trapping()};

    // Or freed code would go on working, until something else was put there.
    static const asmjit::JitAllocator::CreateParams *trapping() {
        static asmjit::JitAllocator::CreateParams parameters;
        parameters.options = asmjit::JitAllocatorOptions::kFillUnusedMemory;
        return &parameters;
    }

    int attach() { return 0; }
    static int block() { return 0; }
    Stack register_stack(void *, size_t) { return {}; }
    template <class Switch> static void mount(Stack &, Switch resume) { resume(); }
    template <class Switch> static void suspend(Switch away) { away(); }

    size_t bytes_in_use() { return runtime.allocator()->statistics().usedSize(); }
};

void expect(bool condition, const char *complaint) {
    if (!condition) throw std::runtime_error(complaint);
}

template <class Hooks> class Skynet {
    using Tasks = Scheduler<Hooks>;
    using Task = typename Tasks::Task;
    using Node = int64_t (*)(Task *, int64_t first, int64_t count);

public:
    // Gives how many versions' worth of code is left at the end.
    size_t run(bool releases) {
        // Not on this thread, where a stale copy of the address would keep a version from the last count.
        const auto compile_first = [&] { return current_ = compile(0), hooks_.bytes_in_use(); };
        const size_t one_version = std::async(std::launch::async, compile_first).get();
        auto compiler = std::async(std::launch::async, [&] { recompile(releases); });
        while (versions_ < least_versions) {
            // The address is called before this thread's next safepoint, so it needs no pin.
            Tasks tasks(hooks_, [this](Task &task) { return current_.load()(&task, task.first, task.count); });
            expect(tasks.run(threads, leaves) == leaves * (leaves - 1) / 2, "the sum is wrong");
        }
        is_over_ = true;
        compiler.get();
        const size_t left = hooks_.bytes_in_use() / one_version;
        std::printf("every sum was right; %zu of %d versions are left\n", left, versions_.load());
        return left;
    }

private:
    void recompile(bool releases) {
        for (; !is_over_; versions_++) {
            const Node old = current_.exchange(compile(versions_));
            if (releases) expect(hooks_.runtime.release(old) == asmjit::kErrorOk, "cannot release");
            std::this_thread::sleep_for(std::chrono::microseconds(200));
        }
    }

    // It adds its version before it parks and takes it off afterwards, so no other version can stand in for it.
    Node compile(int version) {
        using namespace asmjit::x86;
        asmjit::CodeHolder code;
        code.init(hooks_.runtime.environment());
        Assembler a(&code);
        const asmjit::Label branch = a.newLabel(), next_child = a.newLabel();
        const Gp saved[] = {rbx, r12, r13, r14, r15}, &task = rbx, &first = r12, &count = r13, &children = r14;

        a.cmp(rdx, 1), a.jne(branch), a.mov(rax, rsi), a.ret();
        a.bind(branch);
        for (const Gp &reg : saved) a.push(reg);
        a.mov(task, rdi), a.mov(first, rsi), a.mov(children, 10), a.mov(r15, 1'000'000 + version);
        a.mov(rax, rdx), a.cqo(), a.idiv(children), a.mov(count, rax);
        a.bind(next_child);
        a.mov(rdi, task), a.mov(rsi, first), a.mov(rdx, count), a.call(asmjit::imm(&Tasks::spawn));
        a.add(first, count), a.dec(children), a.jnz(next_child);
        a.mov(rdi, task), a.call(asmjit::imm(&Tasks::join));
        a.add(rax, r15), a.sub(rax, 1'000'000 + version);
        for (auto reg = std::rbegin(saved); reg != std::rend(saved); ++reg) a.pop(*reg);
        a.ret();

        Node node;
        expect(hooks_.runtime.add(&node, &code) == asmjit::kErrorOk, "cannot add a function");
        return node;
    }

    Hooks hooks_;
    std::atomic<Node> current_{};
    std::atomic<int> versions_{1};
    std::atomic<bool> is_over_{false};
};

} // namespace

int main(int count, char **arguments) {
    const std::string_view mode = count == 2 ? arguments[1] : "";
    if (mode == "exuvia") {
        expect(Skynet<WithExuvia>().run(true) == 1, "old versions are left");
    } else if (mode == "leak") {
        expect(Skynet<WithAsmJitAlone>().run(false) >= least_versions, "old versions have gone");
    } else if (mode == "release") {
        Skynet<WithAsmJitAlone>().run(true);
    } else {
        std::fputs("usage: skynet exuvia|release|leak\n", stderr);
        return 2;
    }
}
