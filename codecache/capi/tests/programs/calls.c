// Calls that ask nothing, and the forms with callbacks.

#include "support.h"

static exuvia_cache *cache;
static exuvia_entry *entry;

NOINLINE static void call_with(void (*callee)(void *), void *data) {
    exuvia_call call = exuvia_call_begin(entry);
    EXPECT(call.address != 0 && ((host_fn)call.address)(data, callee, 7) == 7);
    exuvia_call_end(call);
}

static void park_unannounced(void *self) { call_with(switch_away, self); }

static void *finish(void *parked) {
#ifdef _WIN32
    EXPECT(ConvertThreadToFiber(NULL));
#endif
    EXPECT(switch_to(parked, NULL));
    return NULL;
}

static void fiber_parks_and_migrates(void) {
    pthread_t thread;
    fiber *parked = fiber_new(NULL, park_unannounced, NULL);
    define_host(cache, entry);
    EXPECT(!switch_to(parked, NULL));
    define_host(cache, entry);
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 1);
    EXPECT(pthread_create(&thread, NULL, finish, parked) == 0 && pthread_join(thread, NULL) == 0);
    EXPECT(freed(cache) == 1);
    fiber_free(parked);
}

static void nothing_to_call(void) {
    exuvia_call call = exuvia_call_begin(entry);
    EXPECT(call.address == 0 && call.status == EXUVIA_OK);
    exuvia_call_end(call);
    call = exuvia_call_begin(NULL);
    EXPECT(call.address == 0);
    REFUSED(call.status, BAD_HANDLE, "null");
    exuvia_call_finish(call);
    call = exuvia_call_begin(entry);
    EXPECT(call.address == 0 && call.status == EXUVIA_OK);
}

#ifndef _WIN32
static void *exit_inside(void *unused) {
    call_with((void (*)(void *))pthread_exit, unused);
    abort();
}

static void thread_that_exits_inside_a_call_ends_it(void) {
    pthread_t thread;
    define_host(cache, entry);
    EXPECT(pthread_create(&thread, NULL, exit_inside, NULL) == 0 && pthread_join(thread, NULL) == 0);
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 1);
}

static void *begin_and_exit(void *call) {
    *(exuvia_call *)call = exuvia_call_begin(entry);
    return NULL;
}

static void retire_and_end(void *call) {
    OK(exuvia_entry_retire(entry, NULL));
    exuvia_call_end(*(exuvia_call *)call);
    EXPECT(freed(cache) == 0);
}

static void *call_and_end(void *call) {
    call_with(retire_and_end, call);
    return NULL;
}

// If its record had been freed, a later thread's call could have that memory, and be ended in its place.
static void call_may_be_ended_after_its_thread_has_gone(void) {
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        exuvia_call call;
        define_host(cache, entry);
        EXPECT(pthread_create(&thread, NULL, begin_and_exit, &call) == 0 && pthread_join(thread, NULL) == 0);
        EXPECT(freed(cache) == 0);
        EXPECT(pthread_create(&thread, NULL, call_and_end, &call) == 0 && pthread_join(thread, NULL) == 0);
        EXPECT(freed(cache) == 1);
    }
}

// ==== Stacks that look like a thread's own. The call has gone on into `linked`, which no scan of them would find.

static exuvia_entry *linked;
static ucontext_t inside, outside;
static size_t found_dead;

static void enter_linked(void *work) {
    const uintptr_t *cell;
    OK(exuvia_entry_cell(linked, &cell));
    ((host_fn)exuvia_cell_load(cell))(NULL, ((job *)work)->run, 0);
}

// The old body's address does not pass over the stack that is under test.
static void *replace_and_count(void *unused) {
    define_host(cache, linked);
    found_dead = freed(cache) + freed(cache);
    return unused;
}

static void replace_linked(void) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, replace_and_count, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void start_on(char *stack, size_t size, void (*run)(void)) {
    EXPECT(getcontext(&inside) == 0);
    inside.uc_stack.ss_sp = stack, inside.uc_stack.ss_size = size, inside.uc_link = &outside;
    makecontext(&inside, run, 0);
}

static void go_inside(void *unused) { (void)unused, swapcontext(&outside, &inside); }

static void go_outside(void *unused) { (void)unused, swapcontext(&inside, &outside); }

static void park_in_linked(void) { call_with(enter_linked, &(job){go_outside, NULL}); }

static void frames_that_are_copied_away_keep_their_code(void) {
    static char copy[256 << 10];
    char shared[sizeof copy];
    replace_linked();
    start_on(shared, sizeof shared, park_in_linked);
    go_inside(NULL);
    for (size_t at = 0; at < sizeof shared; at++) copy[at] = shared[at], ((volatile char *)shared)[at] = 0;
    replace_linked();
    EXPECT(found_dead == 0);
    memcpy(shared, copy, sizeof shared);
    go_inside(NULL);
    EXPECT(freed(cache) == 1);
}

static void run_a_fiber_in_this_frame(void *unused) {
    char stack[256 << 10];
    (void)unused;
    start_on(stack, sizeof stack, replace_linked);
    enter_linked(&(job){go_inside, NULL});
    EXPECT(found_dead == 0);
}

static void frames_that_are_younger_than_the_running_fiber_keep_their_code(void) {
    replace_linked();
    call_with(run_a_fiber_in_this_frame, NULL);
    EXPECT(freed(cache) == 1);
}
#endif

static void while_blocked(void *calls) {
    REFUSED(exuvia_entry_load(entry, NULL), BAD_STATE, "blocked");
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 0);
    count(calls);
}

static void while_held(void *calls, uintptr_t address) {
    OK(exuvia_blocking(while_blocked, calls));
    EXPECT(((host_fn)address)(calls, count, 7) == 7);
}

static void hold_and_block(void *calls) { OK(exuvia_holding(entry, while_held, calls)); }

static void callbacks_hold_and_block(void) {
    int calls = 0;
    define_host(cache, entry);
    OK(exuvia_attach(cache, hold_and_block, &calls));
    EXPECT(calls == 2 && freed(cache) == 1);
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    entry = entry_of(cache);
    nothing_to_call();
    fiber_parks_and_migrates();
#ifndef _WIN32
    thread_that_exits_inside_a_call_ends_it();
    call_may_be_ended_after_its_thread_has_gone();
    linked = entry_of(cache);
    define_host(cache, entry);
    frames_that_are_copied_away_keep_their_code();
    frames_that_are_younger_than_the_running_fiber_keep_their_code();
    OK(exuvia_entry_free(linked));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 2);
#endif
    callbacks_hold_and_block();
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
