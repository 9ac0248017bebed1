// The twin of probes/steps.rs, through the C API.
// Usage: c_api call|cell|mount|install TIMES
#include <exuvia.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCH = 256 };

#define CHECK(call) ((call) == EXUVIA_OK ? (void)0 : (fprintf(stderr, "%s\n", exuvia_last_error()), exit(1)))

static exuvia_cache *cache;
static uint32_t returns[64];

static exuvia_region *returning(size_t length) {
    exuvia_region *region;
    CHECK(exuvia_reserve(cache, length, 16, &region));
    CHECK(exuvia_region_write(region, 0, returns, length));
    return region;
}

static exuvia_entry *defined(void) {
    exuvia_entry *entry;
    CHECK(exuvia_entry_new(cache, &entry));
    CHECK(exuvia_publish(cache, entry, returning(4)));
    return entry;
}

static long call(long times) {
    exuvia_entry *entry = defined();
    long calls = 0;
    while (times-- > 0) {
        uintptr_t address;
        CHECK(exuvia_entry_load(entry, &address));
        if (address) ((void (*)(void))address)(), calls++;
    }
    return calls;
}

static long cell(long times) {
    const uintptr_t *word;
    CHECK(exuvia_entry_cell(defined(), &word));
    long calls = 0;
    while (times-- > 0) {
        const uintptr_t address = exuvia_cell_load(word);
        if (address) ((void (*)(void))address)(), calls++;
    }
    return calls;
}

static uintptr_t memory[512];

static bool count(void *switches, void **stack_pointer) {
    ++*(long *)switches;
    *stack_pointer = memory + 512;
    return false;
}

static long mount(long times) {
    exuvia_stack *stack;
    CHECK(exuvia_stack_new(cache, memory, sizeof memory, &stack));
    long switches = 0;
    while (times-- > 0) CHECK(exuvia_mount(stack, count, &switches));
    return switches;
}

static long install(long times) {
    exuvia_entry *entries[BATCH];
    exuvia_region *regions[BATCH];
    for (int index = 0; index < BATCH; index++) CHECK(exuvia_entry_new(cache, &entries[index]));
    for (; times >= BATCH; times -= BATCH) {
        for (int index = 0; index < BATCH; index++) regions[index] = returning(sizeof returns);
        CHECK(exuvia_publish_batch(cache, entries, regions, BATCH));
    }
    exuvia_stats stats;
    CHECK(exuvia_cache_stats(cache, &stats, sizeof stats));
    return (long)stats.installed;
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        long (*repeat)(long);
    } steps[] = {{"call", call}, {"cell", cell}, {"mount", mount}, {"install", install}};
#ifdef __x86_64__
    memset(returns, 0xc3, sizeof returns);
#else
    for (int index = 0; index < 64; index++) returns[index] = 0xd65f03c0;
#endif
    const long times = count == 3 ? atol(arguments[2]) : 0;
    for (int index = 0; times > 0 && index < 4; index++) {
        if (strcmp(arguments[1], steps[index].name) != 0) continue;
        exuvia_scope scope;
        CHECK(exuvia_cache_new(NULL, &cache));
        const double began = nanoseconds();
        CHECK(exuvia_enter(cache, &scope));
        const long done = steps[index].repeat(times);
        CHECK(exuvia_leave(&scope));
        printf("step_ns %f\n%ld\n", (nanoseconds() - began) / (double)times, done);
        return 0;
    }
    return fputs("usage: c_api call|cell|mount|install TIMES\n", stderr), 2;
}
