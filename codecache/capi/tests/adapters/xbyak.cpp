// Xbyak's generators are destroyed while their code runs. It has a label table, and jumps directly to the host.

#include "replacing.h"

#include <array>
#include <cstdlib>
#include <exuvia_xbyak.hpp>
#include <memory>

namespace {

std::array<std::unique_ptr<Xbyak::CodeGenerator>, LAST_VERSION + 1> generators;

template <class Base> struct Kernel : Base {
    Kernel(long version, void *mode) : Base(mode == Xbyak::AutoGrow ? 16 : 4096, mode) {
        using namespace Xbyak::util;
        Xbyak::Label table, wrong, right;
        this->push(rax);
        this->mov(rax, rdi);
        this->mov(rdi, rsi);
        this->mov(rsi, static_cast<uint64_t>(version));
        this->call(rax);
        this->pop(rax);
        this->mov(rax, table);
        this->jmp(ptr[rax + 8]);
        this->L(wrong);
        this->ud2();
        this->L(right);
        this->mov(rdi, static_cast<uint64_t>(-version));
        // The C library lies within a direct jump of the memory that Xbyak maps.
        this->jmp(reinterpret_cast<const void *>(&labs), Base::T_NEAR);
        this->L(table);
        this->putL(wrong);
        this->putL(right);
        this->ready();
        if (mode == Xbyak::DontSetProtectRWE) this->setProtectModeRE();
    }
};

template <class Base> void *make(long version) {
    const std::array<void *, 3> modes{nullptr, Xbyak::AutoGrow, Xbyak::DontSetProtectRWE};
    const auto index = static_cast<size_t>(version);
    generators.at(index) = std::make_unique<Kernel<Base>>(version, modes.at(index % modes.size()));
    return generators.at(index)->getCode<void *>();
}

long call(void *code, pause_fn pause, void *data) { return reinterpret_cast<long (*)(pause_fn, void *)>(code)(pause, data); }

void discard(void *, long version) { generators.at(static_cast<size_t>(version)).reset(); }

} // namespace

int main(int count, char **arguments) {
    const auto maker = is_control(count, arguments) ? make<Xbyak::CodeGenerator> : make<exuvia::CodeGenerator>;
    const subject kernels{default_cache(), maker, call, discard};
    replace_while_running(&kernels, count, arguments);
}
