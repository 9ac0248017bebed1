// AsmJit's functions are released while they run. With `names`, it runs two that gdb and perf should name.

#include "replacing.h"

#include <asmjit/x86.h>

#include <exuvia_asmjit.hpp>
#include <string_view>

extern "C" __attribute__((noinline)) void called_from_the_code(void *, long) { __asm__ volatile(""); }

namespace {

namespace x86 = asmjit::x86;

using Function = long (*)(pause_fn, void *);

asmjit::JitRuntime *runtime;

void emit(asmjit::CodeHolder &code, long version, const char *label = nullptr) {
    code.init(runtime->environment());
    x86::Assembler a(&code);
#if ASMJIT_LIBRARY_VERSION >= 0x011200
    if (label != nullptr) a.bind(a.new_named_label(label));
#else
    if (label != nullptr) a.bind(a.newNamedLabel(label));
#endif
    a.push(x86::rbp), a.mov(x86::rbp, x86::rsp);
    a.mov(x86::rax, x86::rdi), a.mov(x86::rdi, x86::rsi), a.mov(x86::rsi, version), a.call(x86::rax);
    a.mov(x86::rax, version), a.pop(x86::rbp), a.ret();
}

void *make(long version) {
    asmjit::CodeHolder code;
    void *function = nullptr;
    emit(code, version);
    EXPECT(runtime->add(&function, &code) == asmjit::kErrorOk);
    return function;
}

long call(void *function, pause_fn pause, void *data) { return reinterpret_cast<Function>(function)(pause, data); }

void discard(void *function, long) { EXPECT(runtime->release(function) == asmjit::kErrorOk); }

void run_named_functions(exuvia::JitRuntime &named) {
    asmjit::CodeHolder first, second;
    Function by_label = nullptr, by_argument = nullptr;
    emit(first, 1, "named_by_its_label");
    emit(second, 2, "overridden");
    EXPECT(named.add(&by_label, &first) == asmjit::kErrorOk);
    EXPECT(named.add(&by_argument, &second, "named_by_an_argument") == asmjit::kErrorOk);
    // Enough for a sampling profiler to meet both.
    for (int i = 0; i < 30'000'000; i++) {
        EXPECT(by_label(called_from_the_code, nullptr) + by_argument(called_from_the_code, nullptr) == 3);
    }
}

} // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): it is built without exceptions.
int main(int count, char **arguments) {
    const bool shows_names = count == 2 && std::string_view(arguments[1]) == "names";
    exuvia::Config config;
    config.gdb = shows_names;
    config.jitdump_directory = shows_names ? "." : nullptr;
    exuvia::JitRuntime ours(config);
    asmjit::JitRuntime theirs;
    runtime = is_control(count, arguments) ? &theirs : &ours;
    const subject functions{ours.cache(), make, call, discard};
    if (shows_names) {
        run_named_functions(ours);
    } else {
        replace_while_running(&functions, count, arguments);
    }
}
