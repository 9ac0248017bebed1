// A JitRuntime for AsmJit whose `release` frees a function only once no thread or fiber is in it, or can return to it.
// docs/c.md is the manual.

#ifndef EXUVIA_ASMJIT_HPP
#define EXUVIA_ASMJIT_HPP

#include <asmjit/core.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <unordered_set>

#include "exuvia.hpp"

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
        for (const uintptr_t function : functions_) exuvia_free(cache_, function);
        functions_.clear();
    }

    // It may first free functions that have been released. After an error of the cache's, exuvia_last_error says more.
    asmjit::Error _add(void **function, asmjit::CodeHolder *code) noexcept override {
        *function = nullptr;
        try {
            return install(function, *code);
        } catch (const Error &error) {
            const bool is_full = error.status() == EXUVIA_FULL;
            return is_full ? asmjit::kErrorOutOfMemory : asmjit::kErrorInvalidState;
        } catch (const std::bad_alloc &) {
            return asmjit::kErrorOutOfMemory;
        }
    }

    // Replace every copy of its address first, but for those in frames and in direct calls.
    asmjit::Error _release(void *function) noexcept override {
        const auto address = reinterpret_cast<uintptr_t>(function);
        const std::lock_guard lock(mutex_);
        if (functions_.erase(address) == 0) return asmjit::kErrorInvalidArgument;
        return exuvia_free(cache_, address) == EXUVIA_OK ? asmjit::kErrorOk : asmjit::kErrorInvalidState;
    }

private:
    asmjit::Error install(void **function, asmjit::CodeHolder &code) {
        if (const asmjit::Error error = code.flatten()) return error;
        if (const asmjit::Error error = code.resolveUnresolvedLinks()) return error;
        if (code.codeSize() == 0) return asmjit::kErrorNoCodeGenerated;

        size_t alignment = 64;
        for (const asmjit::Section *section : code.sections()) {
            alignment = std::max<size_t>(alignment, section->alignment());
        }
        Region region(cache_, code.codeSize(), alignment);
        if (!declare_calls(region, code)) return asmjit::kErrorInvalidAddress;
        if (const asmjit::Error error = code.relocateToBase(region.address())) return error;
        // Relocating drops the far jumps that have turned out to be near.
        const size_t length = code.codeSize();
        const auto flags = asmjit::CopySectionFlags::kPadSectionBuffer | asmjit::CopySectionFlags::kPadTargetBuffer;
        if (const asmjit::Error error = code.copyFlattenedData(region.bytes(), length, flags)) return error;
        check(exuvia_region_truncate(region, length));

        const auto address = region.finish<uintptr_t>();
        try {
            const std::lock_guard lock(mutex_);
            functions_.insert(address);
        } catch (const std::bad_alloc &) {
            exuvia_free(cache_, address);
            throw;
        }
        *function = reinterpret_cast<void *>(address);
        return asmjit::kErrorOk;
    }

    // A function that this one calls or jumps to by address lives as long as this one. One that has gone is an error.
    bool declare_calls(const Region &region, const asmjit::CodeHolder &code) const {
        using asmjit::RelocType;
        for (const asmjit::RelocEntry *relocation : code.relocEntries()) {
            const RelocType type = relocation->relocType();
            const uint64_t target = relocation->payload();
            const bool is_absolute =
                type == RelocType::kAbsToAbs || type == RelocType::kAbsToRel || type == RelocType::kX64AddressEntry;
            if (!is_absolute || target < code_.start || target >= code_.end) continue;
            exuvia_location callee;
            if (!exuvia_lookup(cache_, target, &callee)) return false;
            check(exuvia_region_calls(region, callee.body, nullptr));
        }
        return true;
    }

    Cache cache_;
    const exuvia_range code_ = cache_.stats().code;
    // Never held while a cycle is run.
    std::mutex mutex_;
    std::unordered_set<uintptr_t> functions_;
};

} // namespace exuvia

#endif
