// Functions that are freed by their address, under threads that never attach and fibers that report no switch.

#include "support.h"

#include <sched.h>
#include <stdatomic.h>

static exuvia_cache *cache;
// It lies on no stack, so it keeps nothing.
static _Atomic uintptr_t current;
static atomic_int drops;

static void dropped(void *data) {
    (void)data;
    drops++;
}

// On a thread whose stack goes with it, so that no stale copy of an address is left.
static void elsewhere(void *(*work)(void *), void *data) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, work, data) == 0 && pthread_join(thread, NULL) == 0);
}

static void *replace(void *is_last) {
    uintptr_t function = 0, address;
    if (!is_last) {
        exuvia_region *region;
        uint8_t *bytes;
        OK(exuvia_allocate(cache, SPAN(host, host_end), &region, &bytes, &address));
        for (size_t i = 0; i < SPAN(host, host_end); i++) bytes[i] = host[i];
        OK(exuvia_region_attach(region, dropped, NULL));
        OK(exuvia_finish(region, &function));
        EXPECT(function == address);
    }
    OK(exuvia_free(cache, atomic_exchange(&current, function)));
    return NULL;
}

static void call(void (*callee)(void *), void *data) { EXPECT(((host_fn)current)(data, callee, 7) == 7); }

// Finds the stack of the holder whose kind is given. The thread that asks may be a holder too, by a stale word.
static void take_holder(void *data, const exuvia_retained_body *body) {
    exuvia_holder *wanted = data;
    for (size_t i = 0; i < body->holder_count; i++) {
        if (body->holders[i].kind == wanted->kind) wanted->stack_id = body->holders[i].stack_id;
    }
}

static void *find_holder(void *wanted) {
    OK(exuvia_retained(cache, take_holder, wanted));
    return NULL;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_inside;

static void wait_for_the_lock(void *data) {
    (void)data;
    is_inside = true;
    EXPECT(pthread_mutex_lock(&lock) == 0 && pthread_mutex_unlock(&lock) == 0);
}

static void *wait_inside(void *data) {
    call(wait_for_the_lock, data);
    return NULL;
}

static void function_outlives_its_free_while_a_thread_is_inside(void) {
    pthread_t thread;
    elsewhere(replace, NULL);
    EXPECT(pthread_mutex_lock(&lock) == 0 && pthread_create(&thread, NULL, wait_inside, NULL) == 0);
    while (!is_inside) sched_yield();
    elsewhere(replace, &thread);
    exuvia_holder holder = {.kind = EXUVIA_HELD_BY_THREAD};
    elsewhere(find_holder, &holder);
    EXPECT(freed(cache) == 0 && drops == 0 && holder.stack_id != 0);
    EXPECT(pthread_mutex_unlock(&lock) == 0 && pthread_join(thread, NULL) == 0);
    EXPECT(freed(cache) == 1 && drops == 1);
}

// Not by a tail call: on aarch64 the return address would then be only in the saved context, which is on no added stack.
static void switch_from_a_frame(void *self) {
    switch_away(self);
    __asm__ volatile("");
}

static void park_inside(void *self) { call(switch_from_a_frame, self); }

static void *start_fiber(void *made) {
    fiber *next = *(fiber **)made = fiber_new(NULL, park_inside, NULL);
    OK(exuvia_add_fiber_stack(cache, next->memory, next->size));
    EXPECT(!switch_to(next, NULL));
    return NULL;
}

static void *end_fiber(void *parked) {
    fiber *next = parked;
#ifdef _WIN32
    EXPECT(ConvertThreadToFiber(NULL));
#endif
    EXPECT(switch_to(next, NULL));
    OK(exuvia_remove_fiber_stack(cache, next->memory));
    fiber_free(next);
    return NULL;
}

static void function_outlives_its_free_while_a_fiber_is_parked_inside(void) {
    fiber *parked = NULL;
    elsewhere(replace, NULL);
    elsewhere(start_fiber, &parked);
    elsewhere(replace, &parked);
    exuvia_holder holder = {.kind = EXUVIA_HELD_BY_FIBER};
    elsewhere(find_holder, &holder);
    EXPECT(freed(cache) == 0 && holder.stack_id == (uintptr_t)parked->memory);
    elsewhere(end_fiber, parked);
    EXPECT(freed(cache) == 1);
}

static atomic_bool is_over;

static void yield(void *data) {
    (void)data;
    sched_yield();
}

static void *keep_calling(void *data) {
    while (!is_over) call(yield, data);
    return NULL;
}

static void small_cache_serves_many_versions_while_threads_call_them(void) {
    enum { VERSIONS = 2000 };
    pthread_t threads[2];
    const int before = drops;
    elsewhere(replace, NULL);
    for (size_t i = 0; i < COUNT(threads); i++) EXPECT(pthread_create(&threads[i], NULL, keep_calling, NULL) == 0);
    for (int i = 0; i < VERSIONS; i++) replace(NULL);
    is_over = true;
    for (size_t i = 0; i < COUNT(threads); i++) EXPECT(pthread_join(threads[i], NULL) == 0);
    EXPECT(drops - before > VERSIONS * 9 / 10);
}

static void mistakes_are_refused(void) {
    static uintptr_t memory[1024];
    exuvia_region *region;
    uintptr_t function;
    OK(exuvia_allocate(cache, 1, &region, NULL, &function));
    REFUSED(exuvia_free(cache, function), BAD_ARGUMENT, "0x");
    OK(exuvia_finish(region, NULL));
    REFUSED(exuvia_finish(region, NULL), BAD_HANDLE, "region");
    REFUSED(exuvia_free(cache, function + 1), BAD_ARGUMENT, "0x");
    OK(exuvia_free(cache, function));
    REFUSED(exuvia_free(cache, function), BAD_ARGUMENT, "0x");
    REFUSED(exuvia_add(cache, NULL, 1, NULL), BAD_ARGUMENT, "the code");
    REFUSED(exuvia_allocate(cache, SIZE_MAX, &region, NULL, NULL), FULL, "too small");

    REFUSED(exuvia_add_fiber_stack(cache, NULL, 1), BAD_ARGUMENT, "is null");
    REFUSED(exuvia_add_fiber_stack(cache, memory, SIZE_MAX), BAD_ARGUMENT, "cannot have");
    OK(exuvia_add_fiber_stack(cache, memory, sizeof memory));
    REFUSED(exuvia_add_fiber_stack(cache, memory + 8, 64), BAD_ARGUMENT, "overlaps");
    OK(exuvia_remove_fiber_stack(cache, memory));
    REFUSED(exuvia_remove_fiber_stack(cache, memory), BAD_ARGUMENT, "no fiber stack");
}

int main(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    config.capacity = 4 << 10;
    cache = cache_of(config);
    function_outlives_its_free_while_a_thread_is_inside();
    function_outlives_its_free_while_a_fiber_is_parked_inside();
    small_cache_serves_many_versions_while_threads_call_them();
    mistakes_are_refused();
    OK(exuvia_cache_free(cache));
}
