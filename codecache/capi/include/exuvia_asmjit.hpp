// A JitRuntime for AsmJit whose `release` frees a function only once no thread or fiber is in it, or can return to it.
// docs/adapters.md is the manual.
//
// - A function that is called by its address, as in `call(imm(f))`, lives as long as its caller. An address that the caller
//   moves into a register keeps nothing alive.
// - Call `reset` on the exuvia::JitRuntime, and never through its base class. `allocator()` is unused.
// - In gdb and perf, a function has the name that you give as the third argument of `add`, or else the name of its first
//   named label.

#ifndef EXUVIA_ASMJIT_HPP
#define EXUVIA_ASMJIT_HPP

#include <asmjit/core.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <new>
#include <unordered_set>

#include "exuvia.hpp"

// AsmJit renamed most things in 1.18, and a few in 1.17.
#if ASMJIT_LIBRARY_VERSION >= 0x011200
#define EXUVIA_RENAMED(before, after) after
#define EXUVIA_ERROR(name) asmjit::Error::k##name
#else
#define EXUVIA_RENAMED(before, after) before
#define EXUVIA_ERROR(name) asmjit::kError##name
#endif

namespace exuvia {

class JitRuntime : public asmjit::JitRuntime {
public:
    // It throws Error if the cache cannot be made.
    explicit JitRuntime(const exuvia_config &config = Config()) : cache_(config) {}

    // For adding fibers' stacks, and running cycles.
    const Cache &cache() const noexcept { return cache_; }

    // Releases every function. That of the base class is not virtual, and must not be called.
    void reset(asmjit::ResetPolicy = asmjit::ResetPolicy::kSoft) noexcept {
        const std::lock_guard lock(mutex_);
        for (const uintptr_t function : functions_) detail::insist(exuvia_free(cache_, function));
        functions_.clear();
    }

    using asmjit::JitRuntime::add;

    // Debuggers and profilers show the function as `name`. Without one, it has that of its first named label.
    template <class Function> asmjit::Error add(Function *function, asmjit::CodeHolder *code, const char *name) noexcept {
        void *address = nullptr;
        const asmjit::Error error = install(address, *code, name);
        *function = reinterpret_cast<Function>(address);
        return error;
    }

    // It may first free functions that have been released. After an error of the cache's, exuvia_last_error says more.
    asmjit::Error _add(void **function, asmjit::CodeHolder *code) noexcept override { return add(function, code, nullptr); }

    // Replace every copy of its address first, but for those in frames and in direct calls.
    asmjit::Error _release(void *function) noexcept override {
        const auto address = reinterpret_cast<uintptr_t>(function);
        const std::lock_guard lock(mutex_);
        if (functions_.erase(address) == 0) return EXUVIA_ERROR(InvalidArgument);
        return error_of(exuvia_free(cache_, address));
    }

private:
    struct FreeRegion {
        void operator()(exuvia_region *region) const noexcept { detail::insist(exuvia_region_free(region)); }
    };

    static asmjit::Error error_of(exuvia_status status) noexcept {
        if (status == EXUVIA_OK) return EXUVIA_ERROR(Ok);
        return status == EXUVIA_FULL ? EXUVIA_ERROR(OutOfMemory) : EXUVIA_ERROR(InvalidState);
    }

    asmjit::Error install(void *&function, asmjit::CodeHolder &code, const char *name) noexcept {
        ASMJIT_PROPAGATE(code.flatten());
#if ASMJIT_LIBRARY_VERSION >= 0x011100
        ASMJIT_PROPAGATE(code.EXUVIA_RENAMED(resolveCrossSectionFixups, resolve_cross_section_fixups)());
#else
        ASMJIT_PROPAGATE(code.resolveUnresolvedLinks());
#endif
        if (size_of(code) == 0) return EXUVIA_ERROR(NoCodeGenerated);

        size_t alignment = 64;
        for (const asmjit::Section *section : code.sections()) {
            alignment = std::max<size_t>(alignment, section->alignment());
        }
        exuvia_region *reserved = nullptr;
        ASMJIT_PROPAGATE(error_of(exuvia_reserve(cache_, size_of(code), alignment, &reserved)));
        std::unique_ptr<exuvia_region, FreeRegion> region(reserved);
        ASMJIT_PROPAGATE(declare_calls(reserved, code));
        ASMJIT_PROPAGATE(write(reserved, code));
        exuvia_symbol symbol{};
        symbol.name = name != nullptr ? name : first_name(code);
        ASMJIT_PROPAGATE(error_of(exuvia_region_describe(reserved, &symbol)));

        uintptr_t address = 0;
        ASMJIT_PROPAGATE(error_of(exuvia_finish(region.release(), &address)));
        if (!remember(address)) {
            detail::insist(exuvia_free(cache_, address));
            return EXUVIA_ERROR(OutOfMemory);
        }
        function = reinterpret_cast<void *>(address);
        return EXUVIA_ERROR(Ok);
    }

    static size_t size_of(const asmjit::CodeHolder &code) noexcept { return code.EXUVIA_RENAMED(codeSize, code_size)(); }

    static asmjit::Error write(exuvia_region *region, asmjit::CodeHolder &code) noexcept {
        uintptr_t address = 0;
        uint8_t *bytes = nullptr;
        ASMJIT_PROPAGATE(error_of(exuvia_region_body(region, nullptr, &address)));
        ASMJIT_PROPAGATE(error_of(exuvia_region_bytes(region, &bytes)));
        ASMJIT_PROPAGATE(code.EXUVIA_RENAMED(relocateToBase, relocate_to_base)(address));
        // Relocating drops the far jumps that have turned out to be near.
        const size_t length = size_of(code);
        const auto flags = asmjit::CopySectionFlags::kPadSectionBuffer | asmjit::CopySectionFlags::kPadTargetBuffer;
        ASMJIT_PROPAGATE(code.EXUVIA_RENAMED(copyFlattenedData, copy_flattened_data)(bytes, length, flags));
        return error_of(exuvia_region_truncate(region, length));
    }

    // A function that this one calls or jumps to by address lives as long as this one. One that has gone is an error.
    asmjit::Error declare_calls(exuvia_region *region, const asmjit::CodeHolder &code) const noexcept {
        using asmjit::RelocType;
        for (const asmjit::RelocEntry *relocation : code.EXUVIA_RENAMED(relocEntries, reloc_entries)()) {
            const RelocType type = relocation->EXUVIA_RENAMED(relocType, reloc_type)();
            const uint64_t target = relocation->payload();
            const bool is_absolute =
                type == RelocType::kAbsToAbs || type == RelocType::kAbsToRel || type == RelocType::kX64AddressEntry;
            if (!is_absolute || target < code_.start || target >= code_.end) continue;
            exuvia_location callee;
            if (!exuvia_lookup(cache_, target, &callee)) return EXUVIA_ERROR(InvalidAddress);
            ASMJIT_PROPAGATE(error_of(exuvia_region_calls(region, callee.body, nullptr)));
        }
        return EXUVIA_ERROR(Ok);
    }

    static const char *first_name(const asmjit::CodeHolder &code) noexcept {
        for (const auto &label : code.EXUVIA_RENAMED(labelEntries, label_entries)()) {
            const asmjit::LabelEntry &entry = entry_of(label);
            if (entry.EXUVIA_RENAMED(hasName, has_name)() && entry.EXUVIA_RENAMED(isBound, is_bound)()) return entry.name();
        }
        return "asmjit_function";
    }

    static const asmjit::LabelEntry &entry_of(const asmjit::LabelEntry &entry) noexcept { return entry; }
    static const asmjit::LabelEntry &entry_of(const asmjit::LabelEntry *entry) noexcept { return *entry; }

    bool remember(uintptr_t function) noexcept {
        const std::lock_guard lock(mutex_);
#if EXUVIA_HAS_EXCEPTIONS
        try {
            functions_.insert(function);
        } catch (const std::bad_alloc &) {
            return false;
        }
#else
        functions_.insert(function);
#endif
        return true;
    }

    Cache cache_;
    const exuvia_range code_ = cache_.stats().code;
    // Never held while a cycle is run.
    std::mutex mutex_;
    std::unordered_set<uintptr_t> functions_;
};

} // namespace exuvia

#undef EXUVIA_RENAMED
#undef EXUVIA_ERROR

#endif
