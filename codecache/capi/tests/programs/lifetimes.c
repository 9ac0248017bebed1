// What keeps a body, and what frees it, with each walker.

#include "support.h"

#include <sched.h>
#include <setjmp.h>

static exuvia_cache *cache;
static exuvia_entry *entry;
static exuvia_retained_body last_retained;
static exuvia_holder last_holder;

static void note_retained(void *counter, const exuvia_retained_body *body) {
    count(counter);
    last_retained = *body;
    EXPECT(body->holder_count > 0);
    last_holder = body->holders[0];
}

static int retained(void) {
    int bodies = 0;
    OK(exuvia_retained(cache, note_retained, &bodies));
    return bodies;
}

static void park_in_the_body(void *self) { EXPECT(call_through(entry, park, self, 7) == 7); }

static void parked_frame_keeps_its_body_and_its_data(void) {
    int drops = 0;
    exuvia_region *region = region_with(cache, host, host_end);
    OK(exuvia_region_attach(region, count, &drops));
    const exuvia_body body = publish(cache, entry, region);
    fiber *finishing = fiber_new(cache, park_in_the_body, NULL), *abandoned = fiber_new(cache, park_in_the_body, NULL);
    EXPECT(!resume(cache, finishing) && !resume(cache, abandoned));
    bool was_current;
    OK(exuvia_retire(cache, body, &was_current));
    EXPECT(was_current && freed(cache) == 0 && retained() == 1 && last_retained.stacks == 2);

    uint64_t id;
    EXPECT(resume(cache, finishing) && freed(cache) == 0 && retained() == 1);
    OK(exuvia_stack_id(abandoned->stack, &id));
    EXPECT(last_holder.kind == EXUVIA_HELD_BY_STACK && last_holder.stack_id == id);
    EXPECT(last_retained.location.body.serial == body.serial && drops == 0);
    OK(exuvia_stack_discard_frames(abandoned->stack));
    EXPECT(freed(cache) == 1 && drops == 1 && retained() == 0);
    fiber_free(finishing), fiber_free(abandoned);
}

static void pin_and_callers_keep_a_body(void) {
    exuvia_entry *entries[] = {entry, entry_of(cache)};
    exuvia_region *regions[] = {region_with(cache, host, host_end), region_with(cache, host, host_end)};
    exuvia_body bodies[2], pinned;
    uintptr_t addresses[2], called;
    for (int index = 0; index < 2; index++) OK(exuvia_region_body(regions[index], &bodies[index], &addresses[index]));
    for (int index = 0; index < 2; index++) {
        OK(exuvia_region_calls(regions[index], bodies[!index], &called));
        EXPECT(called == addresses[!index]);
    }
    const uintptr_t *cell, *declared;
    OK(exuvia_entry_cell(entry, &cell));
    OK(exuvia_region_calls_through(regions[0], entry, &declared));
    OK(exuvia_publish_batch(cache, entries, regions, 2));
    EXPECT(cell == declared && exuvia_cell_load(cell) == addresses[0]);

    exuvia_pin *pin, *second;
    OK(exuvia_entry_pin(entry, &pin));
    OK(exuvia_pin_body(pin, &pinned, &called));
    EXPECT(pinned.serial == bodies[0].serial && called == addresses[0]);
    OK(exuvia_entry_retire(entry, &pinned));
    OK(exuvia_entry_free(entries[1]));
    EXPECT(pinned.serial == bodies[0].serial && freed(cache) == 0 && retained() == 2);
    EXPECT(last_holder.kind == EXUVIA_HELD_BY_CALLER && last_holder.caller.serial == bodies[0].serial);
    REFUSED(exuvia_entry_pin(entry, &second), FREED, "no body");
    OK(exuvia_pin_new(cache, bodies[1], &second));
    OK(exuvia_pin_free(pin));
    EXPECT(freed(cache) == 0 && retained() == 2 && last_holder.kind == EXUVIA_HELD_BY_PINS && last_holder.pins == 1);
    OK(exuvia_pin_free(second));
    EXPECT(freed(cache) == 2);
    REFUSED(exuvia_pin_new(cache, bodies[0], &pin), FREED, "freed");
}

static void replace_and_reclaim(void *unused) {
    (void)unused;
    size_t versions;
    define_host(cache, entry);
    OK(exuvia_reclaim(cache, NULL));
    OK(exuvia_entry_body(entry, NULL, &versions));
    EXPECT(versions >= 3); // that one, our caller, and the one that called the sort
}

static int compare_in_an_upcall(const void *left, const void *right) {
    exuvia_scope scope;
    OK(exuvia_enter(cache, &scope));
    const uintptr_t is_greater = call_through(entry, replace_and_reclaim, NULL, *(const int *)left > *(const int *)right);
    OK(exuvia_leave(&scope));
    return is_greater ? 1 : -1;
}

static void sort_while_blocked(void *numbers) {
    exuvia_scope scope;
    define_host(cache, entry);
    OK(exuvia_block(&scope));
    qsort(numbers, 2, sizeof(int), compare_in_an_upcall);
    OK(exuvia_leave(&scope));
}

static void frames_older_than_an_upcall_stay(void) {
    int numbers[] = {2, 1};
    exuvia_scope scope;
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    EXPECT(call_through(entry, sort_while_blocked, numbers, 7) == 7 && numbers[0] == 1);
    OK(exuvia_leave(&scope));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) >= 3 && stats_of(cache).used_bytes == 0);
}

// In one struct, so that the anchor lies below the scope whatever the compiler does.
static void hold_keeps_its_body_across_a_block(void) {
    struct {
        exuvia_anchor hold;
        exuvia_scope blocked, attached;
    } locals;
    define_host(cache, entry);
    OK(exuvia_enter(cache, &locals.attached));
    OK(exuvia_hold(entry, &locals.hold, NULL));
    OK(exuvia_block(&locals.blocked));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 0);
    OK(exuvia_leave(&locals.blocked));
    OK(exuvia_anchor_pop(&locals.hold));
    OK(exuvia_leave(&locals.attached));
    EXPECT(freed(cache) == 1);
}

static void free_every_handle(void *unused) {
    (void)unused;
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}

static void code_outlives_the_handles_of_a_thread_that_runs_it(void) {
    exuvia_scope scope;
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE)), entry = entry_of(cache);
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    EXPECT(call_through(entry, free_every_handle, NULL, 7) == 7);
    OK(exuvia_leave(&scope));
}

static void exit_here(void *self) {
    OK(exuvia_after_switch(cache, ((fiber *)self)->stack));
    exit(0);
}

static void process_can_exit_on_a_fiber(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    fiber *last = fiber_new(cache, exit_here, NULL);
    OK(exuvia_attach_thread(cache));
    OK(exuvia_before_switch(cache, false));
    switch_to(last, NULL);
}

// On Windows it unwinds, and these frames have no rules for that.
#ifndef _WIN32
static jmp_buf escape;

static void jump_out(void *unused) {
    (void)unused;
    longjmp(escape, 1);
}

static void longjmp_crosses_frames_and_anchors(void) {
    exuvia_scope scope;
    exuvia_anchor mark;
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    OK(exuvia_anchor_hold(&mark, 0));
    if (!setjmp(escape)) EXPECT(call_through(entry, jump_out, NULL, 0) && false);
    OK(exuvia_anchor_pop(&mark));
    EXPECT(freed(cache) == 0);
    OK(exuvia_leave(&scope));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 1);
}
#endif

static void slices_finish_a_cycle(void) {
    define_host(cache, entry);
    OK(exuvia_entry_retire(entry, NULL));
    exuvia_cycle cycle = {0, 0};
    for (bool finished = false; !finished;) OK(exuvia_advance(cache, 0, &finished, &cycle));
    EXPECT(cycle.freed == 1);
}

static void background_thread_waits_for_a_poll(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_PRECISE);
    config.threshold = 1;
    // Or a thread that has no core for a while is interrupted, and never sees the request.
    config.interrupts = false;
    cache = cache_of(config), entry = entry_of(cache);
    exuvia_background *background;
    exuvia_scope scope;
    const uint8_t *poll;
    OK(exuvia_background_new(cache, &background));
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    OK(exuvia_poll_word(&poll));
    OK(exuvia_entry_free(entry));
    while (!(*(const volatile uint8_t *)poll & EXUVIA_POLL_MASK)) sched_yield();
    EXPECT(stats_of(cache).freed == 0);
    OK(exuvia_safepoint());
    while (stats_of(cache).freed == 0) sched_yield();
    OK(exuvia_leave(&scope));
    OK(exuvia_background_free(background));
    OK(exuvia_cache_free(cache));
}

static int stage;

static void spin(void *unused) {
    (void)unused;
    count(&stage);
    while (__atomic_load_n(&stage, __ATOMIC_SEQ_CST) == 1) sched_yield();
}

static void spin_in_the_body(void *unused) { call_through(entry, spin, unused, 0); }

static void *spin_attached(void *unused) {
    OK(exuvia_attach(cache, spin_in_the_body, NULL));
    return unused;
}

static void thread_with_no_safepoint(bool interrupts) {
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    config.interrupts = interrupts;
    if (!interrupts) config.deadline_ns = 1000000;
    cache = cache_of(config), entry = entry_of(cache), stage = 0;
    define_host(cache, entry);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, spin_attached, NULL) == 0);
    while (__atomic_load_n(&stage, __ATOMIC_SEQ_CST) == 0) sched_yield();
    OK(exuvia_entry_free(entry));
    if (interrupts) EXPECT(freed(cache) == 0);
    else REFUSED(exuvia_reclaim(cache, NULL), TIMED_OUT, "did not reach a safepoint");
    count(&stage);
    EXPECT(pthread_join(thread, NULL) == 0 && freed(cache) == 1);
    OK(exuvia_cache_free(cache));
}

static void full_cache_evicts_only_what_it_may(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_PRECISE);
    config.capacity = 1024;
    cache = cache_of(config), entry = entry_of(cache);
    exuvia_region *region;
    exuvia_admission *admission;
    const uintptr_t *cell;
    uintptr_t address;
    OK(exuvia_entry_set_fallback(entry, (uintptr_t)abort));
    OK(exuvia_entry_cell(entry, &cell));
    OK(exuvia_admission_new(cache, &admission));
    define_host(cache, entry);
    OK(exuvia_admission_free(admission));
    REFUSED(exuvia_reserve(cache, 1000, 16, &region), FULL, "have not been retired");
    OK(exuvia_entry_set_evictable(entry, true));
    OK(exuvia_entry_revive(entry, &address));
    EXPECT(address != 0 && exuvia_cell_load(cell) == address);

    OK(exuvia_reserve(cache, 1000, 16, &region));
    OK(exuvia_entry_revive(entry, &address));
    EXPECT(stats_of(cache).evicted == 1 && address == 0 && exuvia_cell_load(cell) == (uintptr_t)abort);
    OK(exuvia_region_free(region));
    EXPECT(stats_of(cache).used_bytes == 0);
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}

static int helped;

static bool count_and_go_on(void *data) {
    count(data);
    return false;
}

static void *help(void *data) {
    OK(exuvia_help(cache, count_and_go_on, data));
    return NULL;
}

// It waits, as a real one would not, so that the helper is sure to find work.
static void lend_a_thread(void *data) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, help, data) == 0 && pthread_join(thread, NULL) == 0);
}

static void park_among_many_frames(void *data) {
    exuvia_anchor marks[130];
    const uintptr_t *cell;
    OK(exuvia_entry_cell(entry, &cell));
    for (size_t i = 0; i < COUNT(marks); i++) OK(exuvia_anchor_hold(&marks[i], *cell));
    park_in_the_body(data);
    for (size_t i = COUNT(marks); i-- > 0;) OK(exuvia_anchor_pop(&marks[i]));
}

static void lent_thread_marks_for_a_long_cycle(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_PRECISE)), entry = entry_of(cache);
    exuvia_helper *helper;
    static fiber *parked[1200];
    REFUSED(exuvia_helper_new(cache, NULL, NULL, &helper), BAD_ARGUMENT, "null");
    OK(exuvia_helper_new(cache, lend_a_thread, &helped, &helper));
    for (size_t i = 0; i < COUNT(parked); i++) {
        define_host(cache, entry);
        EXPECT(!resume(cache, parked[i] = fiber_new(cache, park_among_many_frames, NULL)));
    }
    OK(exuvia_entry_free(entry));
    EXPECT(freed(cache) == 0 && helped > 0);
    for (size_t i = 0; i < COUNT(parked); i++) EXPECT(resume(cache, parked[i])), fiber_free(parked[i]);
    EXPECT(freed(cache) == COUNT(parked));
    OK(exuvia_helper_free(helper));
    OK(exuvia_cache_free(cache));
}

static void caches_share_their_stacks(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    exuvia_cache *first = config.share_with = cache_of(config);
    cache = cache_of(config), entry = entry_of(cache);
    define_host(cache, entry);
    fiber *parked = fiber_new(first, park_in_the_body, NULL);
    EXPECT(!resume(first, parked));
    OK(exuvia_entry_free(entry));
    EXPECT(freed(cache) == 0 && resume(first, parked) && freed(cache) == 1);
    fiber_free(parked);
    OK(exuvia_cache_free(first));
    OK(exuvia_cache_free(cache));
}

int main(void) {
    for (uint32_t walker = 0; walker <= EXUVIA_WALKER_PRECISE; walker++) {
        for (uint32_t reclaimer = 0; reclaimer <= EXUVIA_RECLAIM_STOP_THE_WORLD; reclaimer++) {
            exuvia_config config = defaults(walker);
            config.reclaimer = reclaimer;
            cache = cache_of(config), entry = entry_of(cache);
            parked_frame_keeps_its_body_and_its_data();
            pin_and_callers_keep_a_body();
            frames_older_than_an_upcall_stay();
            hold_keeps_its_body_across_a_block();
#ifndef _WIN32
            longjmp_crosses_frames_and_anchors();
#endif
            slices_finish_a_cycle();
            OK(exuvia_entry_free(entry));
            OK(exuvia_cache_free(cache));
        }
    }
    background_thread_waits_for_a_poll();
    thread_with_no_safepoint(false);
    thread_with_no_safepoint(true);
    full_cache_evicts_only_what_it_may();
    lent_thread_marks_for_a_long_cycle();
    caches_share_their_stacks();
    code_outlives_the_handles_of_a_thread_that_runs_it();
    process_can_exit_on_a_fiber();
    return 1;
}
