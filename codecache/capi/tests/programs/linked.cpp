// Exceptions pass through code as a compiler and a linker left it, with its pc-relative .eh_frame, personality and landing
// pads. The body is a copy of this whole program, which must be position-independent. A debugger can stop at `thrower`.

#include "support.h"

#include <algorithm>
#include <exuvia.hpp>
#include <link.h>

extern "C" NOINLINE void thrower(int *thrown) { throw *thrown; }

namespace {

struct Counted {
    int *drops;
    ~Counted() { ++*drops; }
};

NOINLINE void clean_up(void (*callee)(int *), int *drops) {
    const Counted counted{drops};
    callee(drops);
}

// Catches the first exception, and lets the second go.
NOINLINE void guest(void (*callee)(int *), int *drops) {
    try {
        clean_up(callee, drops);
    } catch (int) {
        clean_up(callee, drops);
    }
}

// This program's memory. The offsets count from `start`.
struct Image {
    dl_phdr_info loaded{};
    const uint8_t *start = nullptr;
    size_t length = 0, eh_frame = 0, eh_frame_length = 0;

    Image() {
        dl_iterate_phdr([](dl_phdr_info *first, size_t, void *self) { return static_cast<Image *>(self)->loaded = *first, 1; }, this);
        start = reinterpret_cast<const uint8_t *>(loaded.dlpi_addr);
        EXPECT(start);
        each(PT_LOAD, [&](size_t at, size_t size) { length = std::max(length, at + size); });
        // The header's second word leads to the section, and counts from itself.
        each(PT_GNU_EH_FRAME, [&](size_t at, size_t) { eh_frame = at + 4 + static_cast<size_t>(word(at + 4)); });
        while (const int32_t entry = word(eh_frame + eh_frame_length)) eh_frame_length += 4 + static_cast<size_t>(entry);
    }

    template <class Visit> void each(uint32_t type, Visit visit) const {
        std::for_each_n(loaded.dlpi_phdr, loaded.dlpi_phnum, [&](const auto &segment) {
            if (segment.p_type == type) visit(segment.p_vaddr, segment.p_memsz);
        });
    }

    int32_t word(size_t at) const {
        int32_t value = 0;
        memcpy(&value, start + at, sizeof value);
        return value;
    }
};

void exceptions_pass_through_a_copy(const exuvia::Cache &cache, bool is_given_in_place) {
    const Image image;
    exuvia::Region region(cache, image.length, 4096);
    uint8_t *const bytes = region.bytes();
    image.each(PT_LOAD, [&](size_t at, size_t size) { memcpy(bytes + at, image.start + at, size); });
    const uint8_t *const eh_frame = (is_given_in_place ? bytes : image.start) + image.eh_frame;
    const exuvia_symbol symbol{"linked", nullptr, nullptr, 0, eh_frame, image.eh_frame_length, nullptr, 0};
    exuvia::check(exuvia_region_describe(region, &symbol));
    const auto copy = reinterpret_cast<decltype(&guest)>(region.address() + SPAN(image.start, guest));
    const exuvia::Entry<void()> entry(cache);
    region.publish(cache, entry);

    const exuvia::Attached attached(cache);
    int drops = 0;
    try {
        copy(thrower, &drops);
        EXPECT(false);
    } catch (int thrown) {
        EXPECT(thrown == 1 && drops == 2);
    }
}

} // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): one that escapes fails the test.
int main() {
    for (const bool debuggable : {false, true}) {
        exuvia::Config config;
        config.gdb = true, config.debuggable = debuggable;
        const exuvia::Cache cache(config);
        for (const bool is_given_in_place : {true, false, true}) {
            exceptions_pass_through_a_copy(cache, is_given_in_place);
            cache.reclaim();
        }
    }
}
