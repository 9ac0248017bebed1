#include "replacing.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { THREADS = 2, FIBERS = 16, STACK_BYTES = 256 << 10, REPLACEMENTS_PER_CYCLE = 25 };

static const subject *under_test;
static _Atomic(void *) current;
static long current_version;
static bool says_when_it_resumes;

void fail(const char *file, int line, const char *what) {
    (void)fprintf(stderr, "%s:%d: %s (last error: %s)\n", file, line, what, exuvia_last_error());
    abort();
}

exuvia_cache *default_cache(void) {
    exuvia_cache *cache = NULL;
    OK(exuvia_default_cache(NULL, &cache));
    return cache;
}

static void *run_work(void *work) {
    (*(void (**)(void))work)();
    return NULL;
}

void elsewhere(void (*work)(void)) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, run_work, (void *)&work) == 0 && pthread_join(thread, NULL) == 0);
}

uint64_t reclaim_all(exuvia_cache *cache) {
    exuvia_cycle cycle;
    exuvia_stats stats;
    do OK(exuvia_reclaim(cache, &cycle));
    while (cycle.freed > 0);
    OK(exuvia_cache_stats(cache, &stats, sizeof stats));
    return stats.retired - stats.freed;
}

static void replace_with(void *next) {
    void *old = atomic_exchange(&current, next);
    if (old) under_test->discard(old, current_version);
    current_version += next != NULL;
}

static void replace(void) { replace_with(under_test->make(current_version + 1)); }

static void withdraw(void) { replace_with(NULL); }

// One call of the current version, which waits inside the code in the given way.
typedef struct {
    void (*wait)(void *data);
    void *data;
    long version;
} caller;

static void pause_inside(void *data, long version) {
    caller *self = data;
    self->version = version;
    self->wait(self->data);
}

static void call_current(void (*wait)(void *), void *data) {
    caller self = {wait, data, 0};
    const long version = under_test->call(atomic_load(&current), pause_inside, &self);
    EXPECT(version > 0 && version == self.version);
}

// ==== Fibers, whose switches the cache is not told of.

// Its registers are saved within the memory that is added.
typedef struct {
    char stack[STACK_BYTES];
    ucontext_t context;
    ucontext_t *resumer;
    bool has_ended;
} fiber;

static fiber *starting;

static void park(void *data) {
    fiber *self = data;
    EXPECT(swapcontext(&self->context, self->resumer) == 0);
}

static void run_fiber(void) {
    fiber *self = starting;
    call_current(park, self);
    self->has_ended = true;
    park(self);
}

static void resume(fiber *parked) {
    ucontext_t here;
    parked->resumer = &here;
    EXPECT(swapcontext(&here, &parked->context) == 0);
    parked->resumer = NULL;
}

static fiber *park_a_fiber_inside(void) {
    starting = mmap(NULL, sizeof(fiber), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(starting != MAP_FAILED && getcontext(&starting->context) == 0);
    OK(exuvia_add_fiber_stack(under_test->cache, starting, sizeof(fiber)));
    starting->context.uc_stack = (stack_t){.ss_sp = starting->stack, .ss_size = STACK_BYTES};
    makecontext(&starting->context, run_fiber, 0);
    resume(starting);
    EXPECT(!starting->has_ended);
    return starting;
}

static void finish_fiber(fiber *parked) {
    resume(parked);
    EXPECT(parked->has_ended);
    OK(exuvia_remove_fiber_stack(under_test->cache, parked));
    EXPECT(munmap(parked, sizeof(fiber)) == 0);
}

// ==== One caller, which stays inside while its version is freed and others are made.

// sljit is slow to reuse the place of its very first function, so a control would not crash there.
static void make_a_later_version(void) {
    replace();
    replace();
}

static void outlive_the_version(void) {
    for (int i = 0; i < 3; i++) {
        elsewhere(replace);
        const uint64_t kept = reclaim_all(under_test->cache);
        EXPECT(kept > 0 || says_when_it_resumes);
    }
    elsewhere(withdraw);
    reclaim_all(under_test->cache);
    if (says_when_it_resumes) (void)fputs("resuming\n", stderr);
}

static fiber *only_fiber;

static void park_only_fiber(void) { only_fiber = park_a_fiber_inside(); }

static void finish_only_fiber(void) { finish_fiber(only_fiber); }

static void version_stays_while_a_fiber_is_parked_inside(void) {
    elsewhere(make_a_later_version);
    elsewhere(park_only_fiber);
    outlive_the_version();
    elsewhere(finish_only_fiber);
}

static sem_t has_entered, may_leave;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) EXPECT(errno == EINTR);
}

static void sleep_inside(void *unused) {
    (void)unused;
    EXPECT(sem_post(&has_entered) == 0);
    wait_for(&may_leave);
}

static void *call_and_sleep(void *unused) {
    call_current(sleep_inside, unused);
    return NULL;
}

static void version_stays_while_a_thread_sleeps_inside(void) {
    pthread_t thread;
    elsewhere(make_a_later_version);
    EXPECT(sem_init(&has_entered, 0, 0) == 0 && sem_init(&may_leave, 0, 0) == 0);
    EXPECT(pthread_create(&thread, NULL, call_and_sleep, NULL) == 0);
    wait_for(&has_entered);
    outlive_the_version();
    EXPECT(sem_post(&may_leave) == 0 && pthread_join(thread, NULL) == 0);
}

// ==== Many callers.

static atomic_bool is_over;
static atomic_long calls;

static void yield_now_and_then(void *unused) {
    (void)unused;
    if (atomic_fetch_add(&calls, 1) % 8 == 0) sched_yield();
}

static void *keep_calling(void *unused) {
    while (!atomic_load(&is_over)) call_current(yield_now_and_then, unused);
    return NULL;
}

static void versions_are_freed_under_threads_and_fibers(void) {
    pthread_t threads[THREADS];
    fiber *fibers[FIBERS] = {NULL};
    exuvia_stats before, after;
    replace();
    OK(exuvia_cache_stats(under_test->cache, &before, sizeof before));
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_create(&threads[i], NULL, keep_calling, NULL) == 0);
    for (int round = 1; round <= REPLACEMENTS; round++) {
        fiber **place = &fibers[round % FIBERS];
        if (*place) finish_fiber(*place);
        *place = park_a_fiber_inside();
        replace();
        if (round % REPLACEMENTS_PER_CYCLE != 0) continue;
        for (const long seen = atomic_load(&calls); atomic_load(&calls) == seen;) sched_yield();
        OK(exuvia_reclaim(under_test->cache, NULL));
    }
    // Freeing went on while they ran.
    OK(exuvia_cache_stats(under_test->cache, &after, sizeof after));
    EXPECT(after.freed - before.freed >= REPLACEMENTS / 2);
    atomic_store(&is_over, true);
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
    withdraw();
    for (int i = 0; i < FIBERS; i++) finish_fiber(fibers[i]);
}

bool is_control(int count, char **arguments) { return count == 3 && strcmp(arguments[1], "control") == 0; }

void replace_while_running(const subject *tested, int count, char **arguments) {
    under_test = tested;
    says_when_it_resumes = is_control(count, arguments);
    if (says_when_it_resumes) {
        const bool is_fiber = strcmp(arguments[2], "fiber") == 0;
        (is_fiber ? version_stays_while_a_fiber_is_parked_inside : version_stays_while_a_thread_sleeps_inside)();
        _Exit(0);
    }
    version_stays_while_a_fiber_is_parked_inside();
    EXPECT(reclaim_all(tested->cache) == 0);
    version_stays_while_a_thread_sleeps_inside();
    EXPECT(reclaim_all(tested->cache) == 0);
    elsewhere(versions_are_freed_under_threads_and_fibers);
    EXPECT(reclaim_all(tested->cache) == 0 && current_version <= LAST_VERSION);
}
