// What guards.c and urcu.c share: running a loop on some threads or on a fiber, and timing it.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

// Takes so many steps, and gives how many of them did their work.
typedef long (*loop)(long times);

static loop timed_loop;
static long timed_times;
static pthread_barrier_t start_together;

typedef struct {
    double nanoseconds;
    long done;
} timing;

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

// The first step, in which a thread makes itself known, is not timed.
static void *time_loop(void *result) {
    timed_loop(1);
    pthread_barrier_wait(&start_together);
    const double began = nanoseconds();
    const long done = timed_loop(timed_times);
    *(timing *)result = (timing){nanoseconds() - began, done};
    return NULL;
}

static timing timings[2];

static void time_on_this_fiber(void) { time_loop(&timings[0]); }

static void *time_on_a_fiber(void *unused) {
    static char stack[256 << 10];
    ucontext_t fiber, thread;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    fiber.uc_link = &thread;
    makecontext(&fiber, time_on_this_fiber, 0);
    swapcontext(&thread, &fiber);
    return unused;
}

// `place` is "thread", "two-threads" or "fiber". It prints the slowest thread's time for a step.
static int measure(loop steps, const char *place, long times) {
    const int on_a_fiber = strcmp(place, "fiber") == 0, count = strcmp(place, "two-threads") == 0 ? 2 : 1;
    if (times <= 0 || (count == 1 && !on_a_fiber && strcmp(place, "thread") != 0))
        return fputs("the place is thread, two-threads or fiber, and the count is positive\n", stderr), 2;
    pthread_t threads[2];
    timed_loop = steps, timed_times = times;
    pthread_barrier_init(&start_together, NULL, (unsigned)count);
    for (int index = 0; index < count; index++)
        if (pthread_create(&threads[index], NULL, on_a_fiber ? time_on_a_fiber : time_loop, &timings[index]) != 0) return 1;
    for (int index = 0; index < count; index++) pthread_join(threads[index], NULL);
    const double slowest = timings[timings[1].nanoseconds > timings[0].nanoseconds].nanoseconds;
    printf("step_ns %f\n%ld\n", slowest / (double)times, timings[0].done + timings[1].done);
    return 0;
}
