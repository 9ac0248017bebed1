// The header's inline functions do what the library does, and as a rule without it.

// The header then declares and calls this one, which counts.
#define exuvia_call_begin_at counted_begin_at
#include "support.h"
#undef exuvia_call_begin_at
#include <stdatomic.h>

exuvia_call exuvia_call_begin_at(exuvia_entry *entry, void *frame);

// For a thread that has made a call. Where the system cannot fence other threads, the library makes the fence.
static bool can_be_inline(void) {
#ifdef EXUVIA_INLINES
    return !(*exuvia_inline_this_thread()->last_call)->needs_fence;
#else
    return false;
#endif
}

static atomic_int library_calls, is_over;
static exuvia_cache *cache;
static exuvia_entry *entry;

exuvia_call counted_begin_at(exuvia_entry *called, void *frame) {
    library_calls++;
    return exuvia_call_begin_at(called, frame);
}

static pthread_t start(void *(*run)(void *), void *data) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, run, data) == 0);
    return thread;
}

static void join(pthread_t thread) { EXPECT(pthread_join(thread, NULL) == 0); }

NOINLINE static void call_with(exuvia_entry *called, void (*callee)(void *), void *data) {
    const exuvia_call call = exuvia_call_begin(called);
    EXPECT(call.address != 0 && ((host_fn)call.address)(data, callee, 7) == 7);
    exuvia_call_end(call);
}

static void nothing(void *unused) { (void)unused; }

// Says whether the library was called, once the thread has made one call.
static bool needs_the_library(exuvia_entry *called, void (*callee)(void *), void *data) {
    call_with(called, nothing, NULL);
    const int before = library_calls;
    call_with(called, callee, data);
    return library_calls != before;
}

static void retire_in_vain(void *called) {
    OK(exuvia_entry_retire((exuvia_entry *)called, NULL));
    EXPECT(freed(cache) == 0);
}

// The table of handles has 4,096 in each part.
static void call_of_any_entry_is_inline_and_keeps_its_body(void) {
    static exuvia_entry *entries[5000];
    for (size_t index = 0; index < COUNT(entries); index++) entries[index] = entry_of(cache);
    for (size_t index = 0; index < COUNT(entries); index += COUNT(entries) - 1) {
        define_host(cache, entries[index]);
        EXPECT(needs_the_library(entries[index], retire_in_vain, entries[index]) != can_be_inline());
        EXPECT(freed(cache) == 1);
    }
    for (size_t index = 0; index < COUNT(entries); index++) OK(exuvia_entry_free(entries[index]));
    REFUSED(exuvia_call_begin(entries[0]).status, BAD_HANDLE, "freed");
    REFUSED(exuvia_call_begin((exuvia_entry *)cache).status, BAD_HANDLE, "another kind");
    REFUSED(exuvia_call_begin((exuvia_entry *)((uintptr_t)entry | 0x7000000)).status, BAD_HANDLE, "freed");
}

static void call_inner(void *inner) {
    call_with((exuvia_entry *)inner, retire_in_vain, inner);
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 1);
}

static void nested_call_has_a_record_of_its_own(void) {
    exuvia_entry *inner = entry_of(cache);
    define_host(cache, entry), define_host(cache, inner);
    call_with(entry, call_inner, inner);
    EXPECT(freed(cache) == 1);
    OK(exuvia_entry_free(inner));
}

static void record_of_another_cache_is_not_used(void) {
    exuvia_cache *other = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    exuvia_entry *foreign = entry_of(other);
    define_host(cache, entry), define_host(other, foreign);
    call_with(foreign, nothing, NULL);
    call_with(entry, retire_in_vain, entry);
    EXPECT(freed(cache) == 1);
    OK(exuvia_entry_free(foreign));
    OK(exuvia_cache_free(other));
}

static void entry_with_no_body_gives_zero_or_its_fallback(void) {
    exuvia_entry *callee = entry_of(cache);
    exuvia_region *caller = region_with(cache, host, host_end);
    // Its cell then leads to a function that aborts.
    OK(exuvia_region_calls_through(caller, callee, NULL));
    publish(cache, entry, caller);
    call_with(entry, nothing, NULL);
    EXPECT(exuvia_call_begin(callee).address == 0);
    OK(exuvia_entry_set_fallback(callee, (uintptr_t)nothing));
    const exuvia_call call = exuvia_call_begin(callee);
    EXPECT(call.address == (uintptr_t)nothing);
    exuvia_call_end(call);
    OK(exuvia_entry_free(callee));
}

// ==== Beside a thread that replaces the body, in a cache so small that it is soon overwritten.

static atomic_int is_replaced;

static void *call_until_replaced(void *called) {
    while (!is_replaced) call_with((exuvia_entry *)called, nothing, NULL);
    return NULL;
}

static void callers_never_meet_freed_code(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    config.capacity = 1 << 10;
    exuvia_cache *small = cache_of(config);
    exuvia_entry *called = entry_of(small);
    define_host(small, called);
    const pthread_t first = start(call_until_replaced, called), second = start(call_until_replaced, called);
    for (int version = 0; version < 2000; version++) define_host(small, called);
    is_replaced = 1;
    join(first), join(second);
    EXPECT(stats_of(small).freed > 1900);
    OK(exuvia_entry_free(called));
    OK(exuvia_cache_free(small));
}

// ==== On a fiber that moves between threads, each of which then ends.

static void call_and_move(void *self) {
    for (int move = 0; move < 10; move++) {
        const exuvia_call call = exuvia_call_begin(entry);
        OK(exuvia_entry_retire(entry, NULL));
        freed(cache);
        EXPECT(((host_fn)call.address)(self, switch_away, 7) == 7);
        exuvia_call_end(call);
    }
}

static void *resume_on_this_thread(void *parked) {
    define_host(cache, entry);
    call_with(entry, nothing, NULL);
    const int before = library_calls;
    switch_to(parked, NULL);
    EXPECT(library_calls == before || !can_be_inline());
    return NULL;
}

static void fiber_uses_the_record_of_its_present_thread(void) {
    fiber *moving = fiber_new(NULL, call_and_move, NULL);
    while (!moving->has_ended) join(start(resume_on_this_thread, moving));
    fiber_free(moving);
}

// ==== Attached.

static void poll_until_over(void *is_polling) {
    *(atomic_int *)is_polling = 1;
    while (!is_over) OK(exuvia_safepoint());
}

static void *attach_and_poll(void *is_polling) {
    OK(exuvia_attach(cache, poll_until_over, is_polling));
    REFUSED(exuvia_safepoint(), BAD_STATE, "not attached");
    return NULL;
}

static void safepoint_answers_a_cycle_that_may_not_interrupt(void) {
    exuvia_cache *const earlier = cache;
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    atomic_int is_polling = 0;
    config.interrupts = false;
    cache = cache_of(config);
    const pthread_t thread = start(attach_and_poll, &is_polling);
    while (!is_polling) sched_yield();
    for (int cycle = 0; cycle < 5; cycle++) freed(cache);
    is_over = 1;
    join(thread);
    OK(exuvia_cache_free(cache));
    cache = earlier;
}

// Registers hold far fewer addresses than these.
static exuvia_entry *loaded[1000];

static void *retire_the_loaded(void *unused) {
    for (size_t index = 0; index < COUNT(loaded); index++) OK(exuvia_entry_free(loaded[index]));
    EXPECT(freed(cache) == 0);
    return unused;
}

static void load_and_wait(void *unused) {
    for (size_t index = 0; index < COUNT(loaded); index++) {
        const uintptr_t *cell;
        OK(exuvia_entry_cell(loaded[index], &cell));
        EXPECT(exuvia_cell_load(cell) == *cell && exuvia_cell_load(cell) == *cell);
    }
    join(start(retire_the_loaded, unused));
}

static void loaded_address_stays_though_its_thread_is_interrupted(void) {
    for (size_t index = 0; index < COUNT(loaded); index++) define_host(cache, loaded[index] = entry_of(cache));
    freed(cache);
    OK(exuvia_attach(cache, load_and_wait, NULL));
    EXPECT(freed(cache) == COUNT(loaded));
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    entry = entry_of(cache);
    call_of_any_entry_is_inline_and_keeps_its_body();
    nested_call_has_a_record_of_its_own();
    record_of_another_cache_is_not_used();
    entry_with_no_body_gives_zero_or_its_fallback();
    callers_never_meet_freed_code();
    fiber_uses_the_record_of_its_present_thread();
    safepoint_answers_a_cycle_that_may_not_interrupt();
    loaded_address_stays_though_its_thread_is_interrupted();
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
