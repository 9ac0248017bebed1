// Collections of an empty heap by Boehm GC, beside the sleeping threads of suites/cycles/threads.rs.

#define GC_THREADS
#include <gc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { STACK_SIZE = 128 << 10, FRAME_BYTES = 8 << 10, COLLECTIONS_ASLEEP = 3, WAKINGS = 3 };

static pthread_barrier_t all_asleep, woken;

static void *sleeper(void *unused) {
    for (int round = 0; round < WAKINGS; round++) {
        char frame[FRAME_BYTES];
        memset(frame, 1, sizeof frame);
        __asm__ volatile("" : : "r"(frame) : "memory");
        pthread_barrier_wait(&all_asleep);
        pthread_barrier_wait(&woken);
    }
    return unused;
}

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void time_a_collection(const char *name) {
    GC_word before = GC_get_gc_no();
    long long began = now_ns();
    GC_gcollect();
    printf("%s %lld\n", name, now_ns() - began);
    if (GC_get_gc_no() != before + 1) abort();
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    int count = (int)strtol(argv[1], NULL, 10);
    GC_INIT();
    pthread_barrier_init(&all_asleep, NULL, count + 1);
    pthread_barrier_init(&woken, NULL, count + 1);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_t *threads = calloc(count, sizeof *threads);
    for (int i = 0; i < count; i++) {
        if (!threads || pthread_create(&threads[i], &attributes, sleeper, NULL) != 0) abort();
    }
    for (int round = 0; round < WAKINGS; round++) {
        pthread_barrier_wait(&all_asleep);
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
        time_a_collection("after_running_ns");
        // Each collection wakes every thread, so more of them would say nothing new.
        for (int i = 0; i < COLLECTIONS_ASLEEP; i++) time_a_collection("asleep_ns");
        pthread_barrier_wait(&woken);
    }
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    printf("%d\n", count);
}
