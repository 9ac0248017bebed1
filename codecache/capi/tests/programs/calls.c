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
    EXPECT(call.address == 0);
    exuvia_call_end(call);
    call = exuvia_call_begin(NULL);
    EXPECT(call.address == 0 && strstr(exuvia_last_error(), "null"));
    exuvia_call_finish(call);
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
#endif
    callbacks_hold_and_block();
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
