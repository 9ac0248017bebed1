// The C++ layer: owners, scopes, and what an exception may cross.

#include "support.h"

#include <boost/context/fiber.hpp>
#include <exuvia.hpp>
#include <exuvia_boost.hpp>
#include <vector>

namespace {

using Host = uintptr_t(void *, void (*)(void *), uintptr_t);

template <class Thrown, class Work> bool throws(Work work) {
    try {
        work();
    } catch (const Thrown &) {
        return true;
    }
    return false;
}

// That of `host`, from just after it has set its frame pointer.
std::vector<uint8_t> eh_frame_of_host(uint64_t start) {
    std::vector<uint8_t> section = {
        20, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, // the common entry: version, no augmentation, factors, rip
        0x0c, 6, 16, 0x90, 1, 0x86, 2, 0, 0, 0, 0,  // the frame is at rbp + 16, with rip and rbp below it
        20, 0, 0, 0, 28, 0, 0, 0};
    for (const uint64_t word : {start, uint64_t{SPAN(host, host_end)}}) {
        for (int shift = 0; shift < 64; shift += 8) section.push_back(static_cast<uint8_t>(word >> shift));
    }
    section.insert(section.end(), 4, 0);
    return section;
}

void exception_crosses_a_body_a_hold_and_scopes() {
    const exuvia::Cache cache;
    const exuvia::Entry<Host> entry(cache);
    exuvia::Region region(cache, SPAN(host, host_end));
    region.write(0, host, SPAN(host, host_end));
    const std::vector<uint8_t> eh_frame = eh_frame_of_host(region.address());
    const exuvia_symbol symbol{"host", nullptr, nullptr, 0, eh_frame.data(), eh_frame.size(), nullptr, 0};
    exuvia::check(exuvia_region_describe(region, &symbol));
    const exuvia_body body = region.publish(cache, entry);

    const auto block_and_throw = [](void *) {
        const exuvia::Blocked blocked;
        throw 7;
    };
    EXPECT(throws<int>([&] {
        const exuvia::Attached attached(cache);
        const exuvia::Held held(entry);
        entry(nullptr, block_and_throw, 0);
    }));
    EXPECT(throws<int>([&] { exuvia::attach(cache, [&] { entry(nullptr, block_and_throw, 0); }); }));
    EXPECT(throws<exuvia::Error>([] { exuvia::safepoint(); }));
    {
        const exuvia::Pin pin(cache, body);
        exuvia::check(exuvia_entry_retire(entry, nullptr));
        EXPECT(cache.reclaim().freed == 0 && !memcmp(reinterpret_cast<void *>(pin.address()), host, 4));
    }
    EXPECT(cache.reclaim().freed == 1);
    const exuvia::Attached attached(cache);
    EXPECT(throws<std::logic_error>([&] { entry(nullptr, block_and_throw, 0); }));
}

void error_has_the_status_and_a_refused_region_stays() {
    const exuvia::Cache cache, other;
    exuvia::Region region(cache, 8);
    try {
        region.publish(cache, exuvia::Entry<Host>(other));
        EXPECT(false);
    } catch (const exuvia::Error &error) {
        EXPECT(error.status() == EXUVIA_BAD_ARGUMENT && strstr(error.what(), "another cache"));
    }
    { const exuvia::Region moved = std::move(region); }
    EXPECT(cache.stats().used_bytes == 0);

    const exuvia::Background background(cache);
    const exuvia::Collector collector(cache);
    exuvia::ScanOptions options;
    options.stop = true;
    const exuvia::Scan scan(collector, options);
    EXPECT(throws<exuvia::Error>([&] { cache.reclaim(); }));
}

struct Lender {
    std::vector<char> &memory;

    boost::context::stack_context allocate() const {
        boost::context::stack_context context;
        context.sp = memory.data() + memory.size();
        context.size = memory.size();
        return context;
    }
    void deallocate(boost::context::stack_context &) const noexcept {}
};

void destroying_a_boost_fiber_unwinds_it() {
    namespace context = boost::context;
    const exuvia::Cache cache;
    const exuvia::Attached attached(cache);
    std::vector<char> memory(STACK_BYTES);
    exuvia::Stack stack(cache, memory.data(), memory.size());
    int drops = 0;
    context::fiber parked(std::allocator_arg, Lender{memory}, [&](context::fiber &&resumer) {
        const std::unique_ptr<void, void (*)(void *)> counted(&drops, count);
        exuvia::suspend([&] { resumer = std::move(resumer).resume(); });
        EXPECT(false);
        return std::move(resumer);
    });
    stack.mount([&] { return !(parked = std::move(parked).resume()); });
    stack.mount([&] { return !(parked = {}); });
    EXPECT(drops == 1);
}

void snippet_of_the_manual_replaces_and_calls() {
    const uint8_t *code = host;
    const size_t length = SPAN(host, host_end);

    const exuvia::Cache cache; // or pass it an exuvia::Config
    const exuvia::Entry<Host> function(cache);
    exuvia::Region region(cache, length);
    region.write(0, code, length);
    region.publish(cache, function);

    int calls = 0;
    EXPECT(function.invoke(&calls, count, 7) == 7 && calls == 1);
}

void snippet_of_the_manual_adds_a_boost_stack() {
    const exuvia::Cache cache;
    const auto work = [](boost::context::fiber &&resumer) { return std::move(resumer); };
    boost::context::fiber fiber(std::allocator_arg, exuvia::StackAllocator(cache), work);
    EXPECT(!std::move(fiber).resume());
}

} // namespace

int main() {
    snippet_of_the_manual_replaces_and_calls();
    snippet_of_the_manual_adds_a_boost_stack();
    exception_crosses_a_body_a_hold_and_scopes();
    error_has_the_status_and_a_refused_region_stays();
    destroying_a_boost_fiber_unwinds_it();
}
