// On Windows, exceptions and stack walks pass through bodies by their function tables, also at reused addresses.

#include "support.h"

#include <algorithm>
#include <exuvia.hpp>
#include <vector>

namespace {

using Function = void(void (*callee)());

// A function with a frame of `words` words, an odd number from 5 to 15. Rules for another size would lose its caller.
void define(const exuvia::Cache &cache, const exuvia::Entry<Function> &entry, uint8_t words) {
    const uint8_t bytes = static_cast<uint8_t>(8 * words), allocation = static_cast<uint8_t>((words - 1) << 4 | 2);
    const uint8_t code[] = {
        0x48, 0x83, 0xec, bytes, 0xff, 0xd1, 0x90, 0x48, 0x83, 0xc4, bytes, 0xc3, // sub rsp; call rcx; nop; add rsp; ret
        1,    4,    1,    0,     4,    allocation, 0, 0};                         // its UNWIND_INFO
    const exuvia_function function{0, 12, 12};
    const exuvia_symbol symbol{"function", nullptr, nullptr, 0, nullptr, 0, &function, 1};
    exuvia::Region region(cache, sizeof code);
    region.write(0, code, sizeof code);
    exuvia::check(exuvia_region_describe(region, &symbol));
    region.publish(cache, entry);
}

std::vector<uintptr_t> frames;

void walk() {
    void *found[62];
    const WORD count = RtlCaptureStackBackTrace(0, 62, found, nullptr);
    for (WORD i = 0; i < count; i++) frames.push_back(reinterpret_cast<uintptr_t>(found[i]));
}

} // namespace

int main() {
    exuvia::Config config;
    config.walker = EXUVIA_WALKER_BRACKETED;
    const exuvia::Cache cache(config);
    const exuvia::Entry<Function> entry(cache);
    const exuvia::Attached attached(cache);
    uintptr_t outermost = 0;
    for (uint8_t round = 0; round < 60; round++) {
        define(cache, entry, static_cast<uint8_t>(5 + round % 5 * 2));
        EXPECT(cache.reclaim().freed == (round > 0) && cache.stats().peak_bytes <= 64);
        const exuvia::Held held(entry);
        try {
            entry([] { throw 7; });
            EXPECT(false);
        } catch (int thrown) {
            EXPECT(thrown == 7);
        }
        frames.clear();
        entry(walk);
        if (round == 0) outermost = frames.back();
        EXPECT(std::count(frames.begin(), frames.end(), held.address() + 6) == 1 && frames.back() == outermost);
    }
}
