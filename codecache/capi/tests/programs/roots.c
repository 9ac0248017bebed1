// A collector's calls.

#include "support.h"

// No real word lies here.
static const exuvia_range heap = {0x5eed000000000001, 0x5eee000000000000};
#define OBJECT(number) ((uintptr_t)0x5eed000000000100 + (number))
enum { MOVE = 0x1000 };

static exuvia_cache *cache;
static exuvia_entry *entry;
static exuvia_collector *collector;
static uintptr_t closure;

static void report_closure(void *data, exuvia_keep_fn keep, void *keeper) { keep(keeper, *(uintptr_t *)data); }

static struct tally {
    exuvia_scan *scan;
    bool moves, wants_again;
    size_t stacks, roots;
    exuvia_root last;
} tally;

static bool visit(void *unused, uint64_t stack_id, const exuvia_root *roots, size_t count) {
    (void)unused, (void)stack_id;
    tally.stacks += count > 0;
    for (const exuvia_root *root = roots; root < roots + count; root++) {
        tally.roots++, tally.last = *root;
        if (tally.moves) OK(exuvia_scan_set(tally.scan, root, root->value + MOVE));
    }
    return tally.wants_again;
}

static exuvia_scan_options options_for(bool precise, bool stop) {
    exuvia_scan_options options;
    OK(exuvia_scan_options_init(&options, sizeof options));
    options.heap = &heap, options.heap_count = 1, options.precise = precise, options.stop = stop;
    return options;
}

static size_t stacks_scanned(exuvia_scan_options options, struct tally initial) {
    tally = initial;
    OK(exuvia_scan_new(collector, &options, &tally.scan));
    OK(exuvia_scan_visit(tally.scan, visit, NULL));
    OK(exuvia_scan_free(tally.scan));
    return tally.stacks;
}

static void hold_two_objects(void *self) {
    exuvia_anchor anchor;
    uintptr_t references[] = {OBJECT(1)};
    OK(exuvia_anchor_roots(&anchor, references, 1));
    EXPECT(call_through(entry, park, self, OBJECT(2)) == OBJECT(2) + MOVE && references[0] == OBJECT(1) + MOVE);
    OK(exuvia_anchor_pop(&anchor));
}

static void collect(void *unused, exuvia_scan *scan) {
    REFUSED(exuvia_scan_free(scan), BAD_STATE, "lent");
    OK(exuvia_scan_visit(tally.scan = scan, visit, unused));
}

// Two fibers are parked, and stay due.
static void visits_on_demand_and_twice(const fiber *parked) {
    const exuvia_scan_options options = options_for(true, true);
    uint64_t id;
    tally = (struct tally){.wants_again = true};
    OK(exuvia_stack_id(parked->stack, &id));
    OK(exuvia_scan_new(collector, &options, &tally.scan));
    OK(exuvia_scan_visit_running(tally.scan, visit, NULL));
    OK(exuvia_scan_visit_parked(tally.scan, id, visit, NULL));
    EXPECT(tally.stacks == 1);
    OK(exuvia_scan_visit(tally.scan, visit, NULL));
    OK(exuvia_scan_rewind(tally.scan));
    OK(exuvia_scan_visit(tally.scan, visit, NULL));
    EXPECT(tally.stacks == 1 + 2 + 2);
    OK(exuvia_scan_resume_threads(tally.scan));
    REFUSED(exuvia_scan_rewind(tally.scan), BAD_STATE, "stopped");
    OK(exuvia_scan_free(tally.scan));
}

static void scans_find_and_move_roots(void) {
    exuvia_region *region = region_with(cache, host, host_end);
    REFUSED(exuvia_region_stack_map(region, 1, &(exuvia_map_slot){LOCAL, 2}, 1), BAD_ARGUMENT, "4 or 8");
    OK(exuvia_region_stack_map(region, SPAN(host, host_return), &(exuvia_map_slot){LOCAL, 8}, 1));
    publish(cache, entry, region);
    fiber *first = fiber_new(cache, hold_two_objects, NULL), *second = fiber_new(cache, hold_two_objects, NULL);
    EXPECT(!resume(cache, first) && !resume(cache, second));

    visits_on_demand_and_twice(first);
    EXPECT(stacks_scanned(options_for(false, false), (struct tally){.wants_again = true}) == 2);
    EXPECT(tally.roots >= 4 && !tally.last.precise);
    EXPECT(stacks_scanned(options_for(true, true), (struct tally){.moves = true}) == 2);
    EXPECT(tally.roots == 4 && tally.last.precise);
    const exuvia_root earlier = tally.last;
    EXPECT(stacks_scanned(options_for(true, true), (struct tally){0}) == 0);

    exuvia_scan_options options = options_for(true, true);
    options.all = true;
    OK(exuvia_scan_new(collector, &options, &tally.scan));
    REFUSED(exuvia_scan_set(tally.scan, &earlier, 0), BAD_ARGUMENT, "another scan");
    OK(exuvia_scan_resume_threads(tally.scan));
    OK(exuvia_scan_visit(tally.scan, visit, NULL));
    REFUSED(exuvia_scan_set(tally.scan, &tally.last, 0), BAD_STATE, "stopped");
    OK(exuvia_scan_free(tally.scan));
    EXPECT(tally.stacks == 2 && resume(cache, first));

    exuvia_cycle cycle;
    tally = (struct tally){0};
    define_host(cache, entry);
    define_host(cache, entry);
    OK(exuvia_reclaim_during(collector, &options, collect, NULL, &cycle));
    EXPECT(cycle.freed == 1 && tally.stacks == 1 && resume(cache, second) && freed(cache) == 1);
    REFUSED(exuvia_scan_visit(tally.scan, visit, NULL), BAD_HANDLE, "freed");
    fiber_free(first), fiber_free(second);
}

static void store_object(void *result) { *(volatile uintptr_t *)result = OBJECT(4); }

static void result_of_an_upcall_is_a_root(void *unused) {
    (void)unused;
    struct {
        uintptr_t result;
        exuvia_scope blocked;
    } locals;
    static const exuvia_range only = {OBJECT(4), OBJECT(5)};
    exuvia_scan_options options = options_for(false, false);
    options.heap = &only;
    locals.result = 0;
    OK(exuvia_block(&locals.blocked));
    OK(exuvia_attach(cache, store_object, &locals.result));
    stacks_scanned(options, (struct tally){0});
    const size_t with_it = tally.roots;
    *(volatile uintptr_t *)&locals.result = 0;
    stacks_scanned(options, (struct tally){0});
    EXPECT(tally.roots < with_it);
    OK(exuvia_leave(&locals.blocked));
}

static void move_word(void *seen, exuvia_data_word word, uint64_t value) {
    *(uint64_t *)seen = value;
    OK(exuvia_patch(cache, NULL, 0, &(exuvia_word_patch){word, value + MOVE}, 1));
}

static void code_and_heap_refer_to_each_other(void) {
    const uint64_t words[] = {OBJECT(3)};
    exuvia_entry *holder = entry_of(cache);
    exuvia_region *region = region_with(cache, (const uint8_t *)words, (const uint8_t *)(words + 1));
    OK(exuvia_region_heap_word(region, 0, NULL));
    OK(exuvia_region_body(region, NULL, &closure));
    publish(cache, holder, region);
    OK(exuvia_note_stored(cache, closure));
    OK(exuvia_entry_free(holder));
    EXPECT(freed(cache) == 0);

    uint64_t seen;
    for (uintptr_t moves = 0; moves < 2; moves++) {
        OK(exuvia_heap_words(cache, move_word, &seen));
        EXPECT(seen == OBJECT(3) + moves * MOVE);
    }
    const exuvia_range nursery = {OBJECT(3) + 2 * MOVE, OBJECT(3) + 2 * MOVE + 1};
    for (int is_promoted = 0; is_promoted < 2; is_promoted++) {
        seen = 0;
        OK(exuvia_heap_words_in(cache, &nursery, 1, move_word, &seen));
        EXPECT(seen == (is_promoted ? 0 : nursery.start));
    }
    closure = 0;
    EXPECT(freed(cache) == 1);
}

int main(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_PRECISE);
    config.code_roots = report_closure, config.data = &closure;
    cache = cache_of(config), entry = entry_of(cache);
    OK(exuvia_collector_new(cache, &collector));
    scans_find_and_move_roots();
    OK(exuvia_attach(cache, result_of_an_upcall_is_a_root, NULL));
    code_and_heap_refer_to_each_other();
    OK(exuvia_collector_free(collector));
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
