// Memory of the program's own that is freed once nothing uses it, writes to finished code, and data beside that.

#include "support.h"

#include <sched.h>
#include <stdatomic.h>

static exuvia_cache *cache;
// It lies on no stack, so it keeps nothing.
static char *_Atomic text;
static atomic_int releases;
static atomic_bool is_reading;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void release(void *memory) {
    free(memory);
    releases++;
}

// On a thread whose stack goes with it, so that no stale copy of an address is left.
static void elsewhere(void *(*work)(void *)) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, work, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void *make_text(void *unused) {
    text = strdup("some text");
    return unused;
}

static void *free_text(void *unused) {
    char *old = atomic_exchange(&text, NULL);
    OK(exuvia_free_later(cache, old, strlen(old), release, old));
    REFUSED(exuvia_free_later(cache, old, 1, release, old), BAD_ARGUMENT, "freed twice");
    return unused;
}

static void *read_text(void *unused) {
    const char *middle = text + 5;
    is_reading = true;
    EXPECT(pthread_mutex_lock(&lock) == 0 && pthread_mutex_unlock(&lock) == 0);
    EXPECT(strcmp(middle, "text") == 0);
    return unused;
}

static void data_outlives_its_free_while_a_thread_points_into_it(void) {
    pthread_t reader;
    elsewhere(make_text);
    EXPECT(pthread_mutex_lock(&lock) == 0 && pthread_create(&reader, NULL, read_text, NULL) == 0);
    while (!is_reading) sched_yield();
    elsewhere(free_text);
    EXPECT(freed(cache) == 0 && releases == 0);
    EXPECT(pthread_mutex_unlock(&lock) == 0 && pthread_join(reader, NULL) == 0);
    EXPECT(freed(cache) == 1 && releases == 1);
}

static void *adopt_and_free(void *unused) {
    char *memory = calloc(1, 100);
    uintptr_t start = (uintptr_t)memory;
    exuvia_range ranges[] = {{start + 50, start + 60}, {start + 10, start + 20}};
    exuvia_symbol symbol = {.name = "adopted"};
    exuvia_body body;
    exuvia_location location;
    OK(exuvia_adopt(cache, ranges, COUNT(ranges), &symbol, release, memory, &body));
    EXPECT(exuvia_lookup(cache, start + 55, &location) && location.body.serial == body.serial && location.length == 10);
    OK(exuvia_free(cache, ranges[0].start));
    REFUSED(exuvia_free(cache, ranges[0].start), BAD_ARGUMENT, "freed already");
    return unused;
}

static void adopted_ranges_are_released_once(void) {
    elsewhere(adopt_and_free);
    EXPECT(freed(cache) == 2 && releases == 2);
}

static void finished_code_is_rewritten_and_has_data(void) {
    exuvia_region *region;
    exuvia_rewrite *rewrite;
    uint8_t *written, *bytes;
    uintptr_t function;
    void *data;
    OK(exuvia_allocate(cache, 8, &region, &written, &function));
    memset(written, 1, 8);
    OK(exuvia_region_data(region, 100, 64, &data));
    REFUSED(exuvia_region_data(region, SIZE_MAX, 8, NULL), FULL, "bytes of data");
    REFUSED(exuvia_rewrite_begin(cache, function, 8, &rewrite, &bytes), BAD_ARGUMENT, "has published");
    OK(exuvia_finish(region, NULL));
    EXPECT(++*(int *)data == 1 && llabs((long long)(function - (uintptr_t)data)) < 1LL << 31);

    OK(exuvia_rewrite_begin(cache, (uintptr_t)written + 4, 4, &rewrite, &bytes));
    EXPECT(bytes == written + 4);
    bytes[1]++;
    OK(exuvia_rewrite_end(rewrite));
    EXPECT(memcmp((const void *)function, "\1\1\1\1\1\2\1\1", 8) == 0);
    EXPECT(exuvia_rewrite_end(rewrite) == EXUVIA_BAD_HANDLE);
#ifdef __x86_64__
    EXPECT(llabs((long long)(function - (uintptr_t)release)) < 1LL << 31);
#endif
}

static void mistakes_are_refused(void) {
    REFUSED(exuvia_free_later(cache, &cache, 8, NULL, NULL), BAD_ARGUMENT, "is null");
    REFUSED(exuvia_free_later(cache, NULL, 8, release, NULL), BAD_ARGUMENT, "no memory can lie there");
    REFUSED(exuvia_free_later(cache, &cache, 0, release, NULL), BAD_ARGUMENT, "empty");
    REFUSED(exuvia_adopt(cache, NULL, 0, NULL, release, NULL, NULL), BAD_ARGUMENT, "no range");
    REFUSED(exuvia_adopt(cache, NULL, 1, NULL, release, NULL, NULL), BAD_ARGUMENT, "is null");
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    data_outlives_its_free_while_a_thread_points_into_it();
    adopted_ranges_are_released_once();
    finished_code_is_rewritten_and_has_data();
    mistakes_are_refused();
    OK(exuvia_cache_free(cache));
    EXPECT(releases == 2);
}
