// The twin of suites/calls/guards.rs, through the C API.
// Usage: guards invoke|library|blocking|blocking-far|safepoint PLACE TIMES
#include <exuvia.h>

#include "guards.h"

#define CHECK(call) ((call) == EXUVIA_OK ? (void)0 : (fprintf(stderr, "%s\n", exuvia_last_error()), exit(1)))

static exuvia_cache *cache;
static exuvia_entry *entry;

static long invoke(long times) {
    long calls = 0;
    while (times-- > 0) {
        const exuvia_call call = exuvia_call_begin(entry);
        if (call.address) ((void (*)(void))call.address)(), calls++;
        exuvia_call_end(call);
    }
    return calls;
}

// What `invoke` comes to where the header cannot inline it.
static long library(long times) {
    long calls = 0;
    while (times-- > 0) {
        const exuvia_call call = exuvia_call_begin_at(entry, __builtin_frame_address(0));
        if (call.address) ((void (*)(void))call.address)(), calls++;
        exuvia_call_end(call);
    }
    return calls;
}

static void returns(void) {}

static void (*volatile wait_for_something)(void) = returns;

// The scope is that of a host function which waits.
__attribute__((noinline)) static void wait_blocked(void) {
    exuvia_scope blocked;
    CHECK(exuvia_block(&blocked));
    wait_for_something();
    CHECK(exuvia_leave(&blocked));
}

static long blocking(long times) {
    exuvia_scope attached;
    long waits = 0;
    CHECK(exuvia_enter(cache, &attached));
    for (; waits < times; waits++) wait_blocked();
    CHECK(exuvia_leave(&attached));
    return waits;
}

// exuvia_block copies the stack as far as the scope, or else 1.5 KiB of it. So this is its worst case.
static long blocking_far(long times) {
    exuvia_scope scopes[2];
    long waits = 0;
    CHECK(exuvia_enter(cache, &scopes[0]));
    for (; waits < times; waits++) {
        CHECK(exuvia_block(&scopes[1]));
        wait_for_something();
        CHECK(exuvia_leave(&scopes[1]));
    }
    CHECK(exuvia_leave(&scopes[0]));
    return waits;
}

static long safepoint(long times) {
    exuvia_scope attached;
    long polls = 0;
    CHECK(exuvia_enter(cache, &attached));
    for (; polls < times; polls++) CHECK(exuvia_safepoint());
    CHECK(exuvia_leave(&attached));
    return polls;
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        loop steps;
    } guards[] = {
        {"invoke", invoke}, {"library", library}, {"blocking", blocking}, {"blocking-far", blocking_far}, {"safepoint", safepoint}};
#ifdef __x86_64__
    const uint32_t code = 0xc3c3c3c3;
#else
    const uint32_t code = 0xd65f03c0;
#endif
    exuvia_region *region;
    CHECK(exuvia_cache_new(NULL, &cache));
    CHECK(exuvia_entry_new(cache, &entry));
    CHECK(exuvia_reserve(cache, sizeof code, 16, &region));
    CHECK(exuvia_region_write(region, 0, &code, sizeof code));
    CHECK(exuvia_publish(cache, entry, region));
    for (size_t index = 0; count == 4 && index < sizeof guards / sizeof *guards; index++)
        if (strcmp(arguments[1], guards[index].name) == 0) return measure(guards[index].steps, arguments[2], strtol(arguments[3], NULL, 10));
    return fputs("usage: guards invoke|library|blocking|blocking-far|safepoint PLACE TIMES\n", stderr), 2;
}
