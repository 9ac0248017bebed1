// A JitRuntime for AsmJit whose `release` frees a function only once no stack will return into it.
// docs/c.md is the manual.

#ifndef EXUVIA_ASMJIT_HPP
#define EXUVIA_ASMJIT_HPP

#include <asmjit/core.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <unordered_map>

#include "exuvia.hpp"

namespace exuvia {

class JitRuntime : public asmjit::JitRuntime {
public:
    // It throws Error if the cache cannot be made.
    explicit JitRuntime(const exuvia_config &config = Config()) : cache_(config) {}

    // For attaching threads, registering stacks and running cycles.
    const Cache &cache() const noexcept { return cache_; }

    // Releases every function. That of the base class is not virtual, and must not be called.
    void reset(asmjit::ResetPolicy = asmjit::ResetPolicy::kSoft) noexcept {
        const std::lock_guard lock(mutex_);
        functions_.clear();
    }

    // It is a safepoint. After an error of the cache's, exuvia_last_error says more.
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

    // Retires the function. Replace every copy of its address first, but for those in frames and in direct calls.
    asmjit::Error _release(void *function) noexcept override {
        const std::lock_guard lock(mutex_);
        return functions_.erase(function) == 1 ? asmjit::kErrorOk : asmjit::kErrorInvalidArgument;
    }

private:
    using Function = Entry<void()>;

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

        Function entry(cache_);
        void *const address = reinterpret_cast<void *>(region.address());
        region.publish(cache_, entry);
        const std::lock_guard lock(mutex_);
        functions_.emplace(address, std::move(entry));
        *function = address;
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
    // Never held across a safepoint.
    std::mutex mutex_;
    std::unordered_map<void *, Function> functions_;
};

} // namespace exuvia

#endif
