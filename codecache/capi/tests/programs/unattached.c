// Threads that never call the library use a function and its data, and then wait for the compiler's lock while a cycle
// runs. ThreadSanitizer must neither report them nor keep them from answering.

#include "support.h"

#include <sched.h>
#include <stdatomic.h>

enum { ROUNDS = 20 };

static exuvia_cache *cache;
static pthread_mutex_t compiler = PTHREAD_MUTEX_INITIALIZER;
// Each round has its own.
static struct version {
    uintptr_t function;
    int *data;
} versions[ROUNDS];
// Relaxed, so that it orders nothing for the sanitizer.
static atomic_int uses;
static int drops;

static void release(void *memory) {
    *(int *)memory = 0;
    free(memory);
    drops++;
}

static void install(struct version *version) {
    exuvia_region *region;
    uint8_t *bytes;
    EXPECT((version->data = calloc(1, sizeof(int))) != NULL);
    OK(exuvia_allocate(cache, SPAN(host, host_end), &region, &bytes, NULL));
    for (size_t i = 0; i < SPAN(host, host_end); i++) bytes[i] = host[i];
    OK(exuvia_region_attach(region, release, version->data));
    OK(exuvia_finish(region, &version->function));
}

static void add_one(void *number) { ++*(int *)number; }

// Its thread is not joined until the end, since that would order it before the cycles.
static void *use_and_exit(void *argument) {
    const struct version *version = argument;
    EXPECT(((host_fn)version->function)(version->data, add_one, 7) == 7);
    atomic_fetch_add_explicit(&uses, 1, memory_order_relaxed);
    return NULL;
}

static void *use_and_wait(void *version) {
    use_and_exit(version);
    EXPECT(pthread_mutex_lock(&compiler) == 0 && pthread_mutex_unlock(&compiler) == 0);
    return NULL;
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    pthread_t threads[ROUNDS];
    EXPECT(pthread_mutex_lock(&compiler) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        install(&versions[round]);
        EXPECT(pthread_create(&threads[round], NULL, round % 2 ? use_and_exit : use_and_wait, &versions[round]) == 0);
        while (atomic_load_explicit(&uses, memory_order_relaxed) == round) sched_yield();
        OK(exuvia_free(cache, versions[round].function));
        OK(exuvia_reclaim(cache, NULL));
    }
    // A thread that waits may keep its own function by a stale word.
    EXPECT(drops >= ROUNDS / 4);
    EXPECT(pthread_mutex_unlock(&compiler) == 0);
    for (int round = 0; round < ROUNDS; round++) EXPECT(pthread_join(threads[round], NULL) == 0);
    OK(exuvia_cache_free(cache));
}
