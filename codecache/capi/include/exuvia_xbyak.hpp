// A CodeGenerator for Xbyak that may be destroyed while threads and fibers are in its code. docs/adapters.md is the manual.
//
//     struct Kernel : exuvia::CodeGenerator { ... };
//
// The code stays in the memory that Xbyak maps, so label tables, AutoGrow and the reach of jumps are as before.
//
// - Only the code's buffer is kept, and not the generator's members. So give callers the pointer from `getCode`.
// - A buffer that you pass to the constructor stays yours. Hand it to exuvia_free_later.
// - `reset` writes over the code at once, so make a new generator for each version.

#ifndef EXUVIA_XBYAK_HPP
#define EXUVIA_XBYAK_HPP

#include <xbyak/xbyak.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "exuvia.hpp"

namespace exuvia {

namespace detail {

// Xbyak assembles for the address that it writes to, so it keeps its own kind of memory, and the cache says when that goes.
class XbyakAllocator : public Xbyak::Allocator {
public:
    explicit XbyakAllocator(exuvia_cache *cache) : cache_(cache) {}

    uint8_t *alloc(size_t size) override {
        auto buffer = std::make_unique<Buffer>(size);
        return buffer->start ? buffers_.emplace_back(std::move(buffer))->start : nullptr;
    }

    void free(uint8_t *start) override {
        const auto found = std::find_if(buffers_.begin(), buffers_.end(), [&](auto &it) { return it->start == start; });
        if (found == buffers_.end()) return;
        Buffer *buffer = found->release();
        buffers_.erase(found);
        const auto address = reinterpret_cast<uintptr_t>(start);
        const exuvia_range range{address, address + buffer->size};
        // With a name it counts as a function, for which no cycle wakes a sleeping thread.
        exuvia_symbol symbol{};
        symbol.name = "xbyak";
        const exuvia_drop_fn release = [](void *it) { delete static_cast<Buffer *>(it); };
        insist(exuvia_adopt(cache_, &range, 1, &symbol, release, buffer, nullptr));
        insist(exuvia_free(cache_, address));
    }

    bool useProtect() const override { return !stays_executable_; }

    // Xbyak's destructor would otherwise take away the right to execute, before it frees.
    void stay_executable() noexcept { stays_executable_ = true; }

private:
    struct Buffer : Immovable {
        explicit Buffer(size_t length) : size(length), start(source.alloc(length)) {}
        // NOLINTNEXTLINE(bugprone-exception-escape): Xbyak throws only if its own mapping cannot be unmapped.
        ~Buffer() {
            if (start) Xbyak::CodeArray::protect(start, size, Xbyak::CodeArray::PROTECT_RW);
            source.free(start);
        }

        Xbyak::MmapAllocator source;
        size_t size;
        uint8_t *start;
    };

    exuvia_cache *cache_;
    // Two while the code grows, and otherwise one.
    std::vector<std::unique_ptr<Buffer>> buffers_;
    bool stays_executable_ = false;
};

// As a first base, it outlives Xbyak's, and brings only one name into the generator.
struct XbyakMemory {
    XbyakAllocator exuvia_allocator;
};

} // namespace detail

class CodeGenerator : private detail::XbyakMemory, public Xbyak::CodeGenerator {
public:
    // `mode` is null, Xbyak::AutoGrow or Xbyak::DontSetProtectRWE. A buffer of your own stays yours to free.
    explicit CodeGenerator(size_t max_size = Xbyak::DEFAULT_MAX_CODE_SIZE,
                           void *mode = nullptr,
                           exuvia_cache *cache = default_cache())
        : XbyakMemory{detail::XbyakAllocator(cache)}, Xbyak::CodeGenerator(max_size, mode, &exuvia_allocator) {}

    ~CodeGenerator() override { exuvia_allocator.stay_executable(); }
};

} // namespace exuvia

#endif
