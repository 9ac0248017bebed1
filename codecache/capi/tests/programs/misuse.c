// Bad handles, bad arguments and calls in the wrong state are refused with their reason, and lose nothing.

#include "support.h"

static exuvia_cache *cache, *other;

static void nothing(void *unused) { (void)unused; }

static void handles(void) {
    exuvia_entry *entry = entry_of(cache), *made = entry;
    REFUSED(exuvia_entry_new(NULL, &made), BAD_HANDLE, "the cache is null");
    EXPECT(made == NULL);
    REFUSED(exuvia_entry_new(cache, NULL), BAD_ARGUMENT, "new handle");
    REFUSED(exuvia_reclaim((exuvia_cache *)entry, NULL), BAD_HANDLE, "another kind");
    REFUSED(exuvia_reclaim((exuvia_cache *)&made, NULL), BAD_HANDLE, "another kind");
    REFUSED(exuvia_reclaim((exuvia_cache *)((uintptr_t)cache + 5000000), NULL), BAD_HANDLE, "cache");
    OK(exuvia_entry_free(entry));
    made = entry_of(cache);
    REFUSED(exuvia_entry_free(entry), BAD_HANDLE, "the entry has been freed");
    REFUSED(exuvia_entry_retire(entry, NULL), BAD_HANDLE, "the entry has been freed");
    OK(exuvia_entry_free(made));
    OK(exuvia_entry_free(NULL));
    EXPECT(!exuvia_lookup(NULL, 0, NULL));
}

static void default_cache(void) {
    exuvia_cache *first, *again;
    exuvia_stats stats;
    exuvia_config config = defaults(3);
    REFUSED(exuvia_default_cache(&config, &first), BAD_ARGUMENT, "no walker 3");
    config = defaults(0), config.capacity = 1 << 16;
    OK(exuvia_default_cache(&config, &first));
    REFUSED(exuvia_default_cache(&config, &again), BAD_STATE, "made already");
    EXPECT(again == NULL);
    REFUSED(exuvia_cache_free(first), BAD_ARGUMENT, "never freed");
    OK(exuvia_default_cache(NULL, &again));
    OK(exuvia_cache_stats(again, &stats, sizeof stats));
    EXPECT(again == first && exuvia_default() == first && stats.code.end - stats.code.start < 1 << 20);
}

static void settings(void) {
    exuvia_cache *made;
    exuvia_config config = defaults(3);
    REFUSED(exuvia_cache_new(&config, &made), BAD_ARGUMENT, "no walker 3");
    config = defaults(0), config.capacity = 1;
    REFUSED(exuvia_cache_new(&config, &made), BAD_ARGUMENT, "out of range");
    config = defaults(0), config.interrupts = true, config.signal = 99;
#ifndef _WIN32 // It has no signals, and so takes any number.
    REFUSED(exuvia_cache_new(&config, &made), BAD_ARGUMENT, "signal 99");
#endif
#ifdef _WIN32
    config = defaults(0), config.gdb = true;
    REFUSED(exuvia_cache_new(&config, &made), SYSTEM, "only on Linux");
#endif
    config = defaults(0), config.trace_path = "no/such/folder/trace.json";
    REFUSED(exuvia_cache_new(&config, &made), SYSTEM, "no/such/folder");
    memset(&config, 0, sizeof config);
    REFUSED(exuvia_cache_new(&config, &made), BAD_ARGUMENT, "initialise");
    REFUSED(exuvia_trace_finish(cache), BAD_STATE, "no trace");
}

// As for programs built against an earlier header, and a later one.
static void structs_of_other_sizes(void) {
    exuvia_cache *made;
    struct {
        exuvia_config known;
        uint64_t later;
    } longer;
    memset(&longer, 0xff, sizeof longer);
    OK(exuvia_config_init(&longer.known, offsetof(exuvia_config, threshold)));
    EXPECT(longer.known.capacity == 64 << 20 && longer.known.threshold == SIZE_MAX);
    longer.known.capacity = 4096;
    OK(exuvia_cache_new(&longer.known, &made));
    exuvia_stats stats = stats_of(made);
    EXPECT(stats.code.end - stats.code.start < 1 << 20);
    stats.retired = 7;
    OK(exuvia_cache_stats(made, &stats, sizeof stats.installed));
    EXPECT(stats.retired == 7);
    OK(exuvia_cache_free(made));

    OK(exuvia_config_init(&longer.known, sizeof longer));
    OK(exuvia_cache_new(&longer.known, &made));
    OK(exuvia_cache_free(made));
    longer.later = 1;
    REFUSED(exuvia_cache_new(&longer.known, &made), BAD_ARGUMENT, "newer");
    EXPECT(exuvia_version() == EXUVIA_VERSION);
}

static void regions(void) {
    exuvia_region *region, *foreign = region_with(other, host, host_end);
    exuvia_entry *entry = entry_of(cache), *foreign_entry = entry_of(other);
    REFUSED(exuvia_reserve(cache, 8, 3, &region), BAD_ARGUMENT, "power of two");
    REFUSED(exuvia_reserve(cache, SIZE_MAX, 16, &region), FULL, "too small");
    region = region_with(cache, host, host_end);
    REFUSED(exuvia_region_write(region, 1, host, SPAN(host, host_end)), BAD_ARGUMENT, "do not fit");
    REFUSED(exuvia_region_write(region, SIZE_MAX, host, 2), BAD_ARGUMENT, "do not fit");
    REFUSED(exuvia_region_write(region, 0, NULL, 1), BAD_ARGUMENT, "the code is null");
    REFUSED(exuvia_region_data_word(region, 1, NULL), BAD_ARGUMENT, "multiple of 8");
    OK(exuvia_region_data_word(region, 0, NULL));
    REFUSED(exuvia_region_truncate(region, 7), BAD_ARGUMENT, "from 8 to");
    REFUSED(exuvia_region_truncate(region, 999), BAD_ARGUMENT, "not 999");
    REFUSED(exuvia_region_describe(region, &(exuvia_symbol){.name = "\xff"}), BAD_ARGUMENT, "UTF-8");
    REFUSED(exuvia_region_describe(region, &(exuvia_symbol){.file = "f"}), BAD_ARGUMENT, "name is null");
    REFUSED(exuvia_region_calls(region, (exuvia_body){0}, NULL), BAD_ARGUMENT, "the body is null");
    REFUSED(exuvia_region_calls(region, (exuvia_body){99, ~0ull}, NULL), FREED, "body 99");
    REFUSED(exuvia_region_calls_through(region, foreign_entry, NULL), BAD_ARGUMENT, "another cache");
    REFUSED(exuvia_region_call_site(region, 0, 8, (exuvia_target){.host = 0}, NULL), BAD_ARGUMENT, "exactly one");
    REFUSED(exuvia_region_stack_map(region, 1, NULL, 0), BAD_STATE, "EXUVIA_WALKER_PRECISE");
    int drops = 0;
    REFUSED(exuvia_region_land_at(region, 1, NULL, 0, count, &drops), BAD_STATE, "EXUVIA_WALKER_PRECISE");
    EXPECT(drops == 0);

    exuvia_entry *entries[] = {entry, entry};
    REFUSED(exuvia_publish(cache, foreign_entry, region), BAD_ARGUMENT, "an entry is of another cache");
    REFUSED(exuvia_publish_batch(cache, entries, (exuvia_region *[]){region, foreign}, 2), BAD_ARGUMENT, "a region");
    REFUSED(exuvia_publish_batch(cache, entries, (exuvia_region *[]){region, region}, 2), BAD_HANDLE, "twice");
    REFUSED(exuvia_publish_batch(cache, NULL, &region, 1), BAD_ARGUMENT, "entries is null");
    OK(exuvia_publish(cache, entry, region));
    REFUSED(exuvia_publish(cache, entry, region), BAD_HANDLE, "the region has been freed");
    OK(exuvia_publish(other, foreign_entry, foreign));
    OK(exuvia_entry_free(entry));
    OK(exuvia_entry_free(foreign_entry));
}

static void scopes(void) {
    static exuvia_scope not_local;
    static exuvia_anchor anchor_not_local;
    exuvia_scope outer, middle, inner;
    exuvia_anchor anchor;
    exuvia_entry *entry = entry_of(cache);
    REFUSED(exuvia_safepoint(), BAD_STATE, "not attached");
    REFUSED(exuvia_entry_load(entry, NULL), BAD_STATE, "not attached");
    REFUSED(exuvia_anchor_hold(&anchor, 0), BAD_STATE, "not attached");
    REFUSED(exuvia_detach_thread(cache), BAD_STATE, "has not been attached");
    REFUSED(exuvia_attach(cache, NULL, NULL), BAD_ARGUMENT, "the function is null");
    REFUSED(exuvia_enter(cache, NULL), BAD_ARGUMENT, "the scope is null");
    REFUSED(exuvia_enter(cache, &not_local), BAD_STATE, "local variable");
    REFUSED(exuvia_leave(&not_local), BAD_STATE, "not open");
    REFUSED(exuvia_safepoint(), BAD_STATE, "not attached");

    OK(exuvia_enter(cache, &outer));
    REFUSED(exuvia_block(&not_local), BAD_STATE, "local variable");
    REFUSED(exuvia_anchor_hold(&anchor_not_local, 0), BAD_STATE, "local variable");
    REFUSED(exuvia_anchor_pop(&anchor_not_local), BAD_STATE, "not pushed");
    inner = outer;
    REFUSED(exuvia_leave(&inner), BAD_STATE, "moved");
    OK(exuvia_anchor_hold(&anchor, 0));
    REFUSED(exuvia_anchor_hold(&anchor, 0), BAD_STATE, "in use");

    exuvia_anchor older, younger;
    static uintptr_t word_not_local;
    REFUSED(exuvia_anchor_roots(&older, &word_not_local, 1), BAD_STATE, "local variable");
    REFUSED(exuvia_anchor_exit_through(&older, 0, &word_not_local), BAD_STATE, "local variable");
    OK(exuvia_anchor_hold(&older, 0));
    OK(exuvia_anchor_hold(&younger, 0));
    OK(exuvia_anchor_pop(&older));
    REFUSED(exuvia_anchor_pop(&younger), BAD_STATE, "older one");
    REFUSED(exuvia_suspend(nothing, NULL), BAD_STATE, "own stack");

    OK(exuvia_block(&middle));
    REFUSED(exuvia_entry_load(entry, NULL), BAD_STATE, "blocked");
    REFUSED(exuvia_anchor_pop(&anchor), BAD_STATE, "blocked");
    OK(exuvia_enter(cache, &inner));
    OK(exuvia_leave(&inner));
    OK(exuvia_leave(&middle));
    OK(exuvia_anchor_pop(&anchor));
    REFUSED(exuvia_anchor_pop(&anchor), BAD_STATE, "not pushed");

    OK(exuvia_enter(other, &inner));
    REFUSED(exuvia_entry_load(entry, NULL), BAD_STATE, "another cache");
    OK(exuvia_leave(&outer));
    REFUSED(exuvia_leave(&inner), BAD_STATE, "ended with an older one");
    REFUSED(exuvia_leave(&outer), BAD_STATE, "not open");
    OK(exuvia_entry_free(entry));
}

static exuvia_scope *resumers_scope;

static void inside_a_fiber(void *data) {
    fiber *self = data;
    REFUSED(exuvia_mount(self->stack, switch_to, self), BAD_STATE, "mounted already");
    REFUSED(exuvia_stack_free(self->stack), BAD_STATE, "mounted");
    REFUSED(exuvia_stack_discard_frames(self->stack), BAD_STATE, "mounted");
    REFUSED(exuvia_leave(resumers_scope), BAD_STATE, "another stack");
    exuvia_scope scope;
    OK(exuvia_block(&scope));
    REFUSED(exuvia_suspend(switch_away, self), BAD_STATE, "blocked");
    OK(exuvia_leave(&scope));
}

static void inside_an_unregistered_fiber(void *unused) {
    exuvia_scope scope;
    REFUSED(exuvia_enter(cache, &scope), BAD_STATE, "callback");
    OK(exuvia_attach(cache, nothing, unused));
}

static void stacks(void) {
    exuvia_stack *stack;
    exuvia_scope scope;
    fiber *ours = fiber_new(cache, inside_a_fiber, NULL), *foreign = fiber_new(other, nothing, NULL);
    REFUSED(exuvia_stack_new(cache, NULL, 4096, &stack), BAD_ARGUMENT, "memory is null");
    REFUSED(exuvia_stack_new(cache, ours->memory, SIZE_MAX, &stack), BAD_ARGUMENT, "cannot have");
    REFUSED(exuvia_mount(ours->stack, switch_to, ours), BAD_STATE, "not attached");
    REFUSED(exuvia_before_switch(cache, false), BAD_STATE, "attached thread");

    OK(exuvia_enter(cache, resumers_scope = &scope));
    REFUSED(exuvia_mount(foreign->stack, switch_to, foreign), BAD_STATE, "its own registry");
    REFUSED(exuvia_after_switch(cache, NULL), BAD_STATE, "must follow");
    REFUSED(exuvia_before_switch(cache, true), BAD_STATE, "cannot end");
    OK(exuvia_before_switch(cache, false));
    REFUSED(exuvia_before_switch(cache, false), BAD_STATE, "twice");
    REFUSED(exuvia_after_switch(cache, foreign->stack), BAD_STATE, "another");
    OK(exuvia_after_switch(cache, NULL));
    mount(ours);
    OK(exuvia_leave(&scope));
    resumers_scope = NULL;

    fiber *unknown = fiber_new(NULL, inside_an_unregistered_fiber, NULL);
    EXPECT(ours->has_ended && switch_to(unknown, NULL));
    fiber_free(ours), fiber_free(foreign), fiber_free(unknown);
}

static void stopped_world(void) {
    exuvia_collector *collector;
    exuvia_scan *scan;
    exuvia_scan_options options;
    exuvia_scope attached, blocked;
    OK(exuvia_collector_new(cache, &collector));
    OK(exuvia_scan_options_init(&options, sizeof options));
    options.stop = true;
    OK(exuvia_enter(cache, &attached));
    REFUSED(exuvia_scan_new(collector, &options, &scan), BAD_STATE, "running");
    OK(exuvia_block(&blocked));
    OK(exuvia_scan_new(collector, &options, &scan));
    REFUSED(exuvia_leave(&blocked), BAD_STATE, "stopped");
    REFUSED(exuvia_reclaim(cache, NULL), BAD_STATE, "inside another");
    OK(exuvia_scan_free(scan));
    OK(exuvia_leave(&blocked));
    OK(exuvia_leave(&attached));
    OK(exuvia_collector_free(collector));
}

int main(void) {
    EXPECT(*exuvia_last_error() == 0);
    OK(exuvia_cache_new(NULL, &cache));
    OK(exuvia_cache_new(NULL, &other));
    handles();
    settings();
    default_cache();
    structs_of_other_sizes();
    regions();
    scopes();
    stacks();
    stopped_world();
    OK(exuvia_cache_free(cache));
    OK(exuvia_cache_free(other));
}
