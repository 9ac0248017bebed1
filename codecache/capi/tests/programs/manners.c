// Every call leaves its thread as it found it, and works wherever a thread may be in its life. It writes into the current
// directory. With an argument it forks too.

#include "support.h"

#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>
#ifdef _WIN32
#define SET_ERROR(value) SetLastError(value)
#define ERROR_NOW GetLastError()
#else
#include <malloc.h>
#include <sys/wait.h>
#define SET_ERROR(value) (errno = (value))
#define ERROR_NOW errno
#endif

enum { THE_HOSTS_ERROR = 1234 };
#define QUIETLY(call) (SET_ERROR(THE_HOSTS_ERROR), OK(call), EXPECT(ERROR_NOW == THE_HOSTS_ERROR))

static const exuvia_function function = {0, 4, 0};
static exuvia_cache *shared;

// What an observer that logs would do.
static void fail_a_call(void *data) {
    (void)data;
    pthread_testcancel();
    SET_ERROR(EBADF);
}

static void on_body(void *data, const exuvia_location *location, const exuvia_symbol *symbol) {
    (void)location, (void)symbol;
    fail_a_call(data);
}

static bool on_roots(void *data, uint64_t stack, const exuvia_root *roots, size_t count) {
    (void)stack, (void)roots, (void)count;
    fail_a_call(data);
    return false;
}

static void nothing(void *data) { (void)data; }

static void define_described(exuvia_cache *cache, exuvia_entry *entry) {
    exuvia_region *region;
    uintptr_t start;
    QUIETLY(exuvia_reserve(cache, SPAN(host, host_end), 16, &region));
    QUIETLY(exuvia_region_write(region, 0, host, SPAN(host, host_end)));
    QUIETLY(exuvia_region_body(region, NULL, &start));
    // A common entry with no rules, and a description of the first four bytes.
    const uint64_t eh_frame[] = {12, 0x1078010001, 20 | 20ull << 32, start, 4, 0};
    const exuvia_symbol symbol = {"described", "guest.src", NULL, 0, (const uint8_t *)eh_frame, sizeof eh_frame, &function, 1};
    QUIETLY(exuvia_region_describe(region, &symbol));
    QUIETLY(exuvia_region_attach(region, fail_a_call, NULL));
    QUIETLY(exuvia_publish(cache, entry, region));
}

static void use(exuvia_cache *cache) {
    exuvia_entry *entry;
    exuvia_scope attached, blocked;
    exuvia_anchor hold;
    uintptr_t address;
    QUIETLY(exuvia_entry_new(cache, &entry));
    define_described(cache, entry);
    QUIETLY(exuvia_tools_flush(cache));
    QUIETLY(exuvia_enter(cache, &attached));
    QUIETLY(exuvia_hold(entry, &hold, &address));
    QUIETLY(exuvia_entry_load(entry, &address));
    QUIETLY(exuvia_safepoint());
    QUIETLY(exuvia_block(&blocked));
    QUIETLY(exuvia_leave(&blocked));
    QUIETLY(exuvia_anchor_pop(&hold));
    QUIETLY(exuvia_leave(&attached));
    QUIETLY(exuvia_attach(cache, nothing, NULL));
    QUIETLY(exuvia_entry_free(entry));
    QUIETLY(exuvia_reclaim(cache, NULL));
    QUIETLY(exuvia_advance(cache, 1000000, NULL, NULL));
}

static exuvia_config with_observers(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    config.capacity = 1 << 20, config.on_install = config.on_free = on_body;
#ifndef _WIN32
    config.gdb = true;
#endif
    return config;
}

static void use_everything(void *data) {
    exuvia_config config = with_observers();
    exuvia_cache *cache;
    exuvia_background *background;
    exuvia_collector *collector;
    exuvia_scan *scan;
    config.trace_path = "manners.json";
    QUIETLY(exuvia_cache_new(&config, &cache));
    QUIETLY(exuvia_background_new(cache, &background));
    QUIETLY(exuvia_attach_thread(cache));
    use(cache);
    use(shared);
    QUIETLY(exuvia_collector_new(cache, &collector));
    QUIETLY(exuvia_scan_new(collector, NULL, &scan));
    QUIETLY(exuvia_scan_visit(scan, on_roots, data));
    QUIETLY(exuvia_scan_free(scan));
    QUIETLY(exuvia_collector_free(collector));
    QUIETLY(exuvia_detach_thread(cache));
    QUIETLY(exuvia_background_free(background));
    QUIETLY(exuvia_trace_finish(cache));
    QUIETLY(exuvia_cache_free(cache));
    REFUSED(exuvia_cache_free(cache), BAD_HANDLE, "has been freed");
    SET_ERROR(THE_HOSTS_ERROR);
    EXPECT(exuvia_last_error() && ERROR_NOW == THE_HOSTS_ERROR);
}

static void *on_a_thread(void *(*work)(void *), void *data) {
    pthread_t thread;
    void *result = NULL;
    EXPECT(pthread_create(&thread, NULL, work, data) == 0 && pthread_join(thread, &result) == 0);
    return result;
}

static pthread_key_t key;

static void *use_everything_while_ending(void *is_used_before) {
    if (is_used_before) use_everything(NULL);
    pthread_setspecific(key, &key);
    return NULL;
}

static void end_threads(int count) {
    for (int i = 0; i < count; i++) on_a_thread(use_everything_while_ending, i % 2 ? &key : NULL);
}

static void calls_work_in_a_keys_destructor_and_leave_nothing(void) {
    enum { THREADS = 6, BATCHES = 20 };
    EXPECT(pthread_key_create(&key, use_everything) == 0);
    end_threads(THREADS);
#ifndef _WIN32
    // The allocator's own caches grow now and then, but a leak would add to every batch.
    bool has_grown = true;
    for (int batch = 0; batch < BATCHES && has_grown; batch++) {
        const size_t before = mallinfo2().uordblks;
        end_threads(THREADS);
        has_grown = mallinfo2().uordblks > before;
    }
    EXPECT(!has_grown);
#endif
}

#ifndef _WIN32
static void *use_everything_once_cancelled(void *has_finished) {
    pthread_cancel(pthread_self());
    use_everything(NULL);
    *(bool *)has_finished = true;
    pthread_testcancel();
    return NULL;
}

static void no_call_is_a_cancellation_point(void) {
    bool has_finished = false;
    EXPECT(on_a_thread(use_everything_once_cancelled, &has_finished) == PTHREAD_CANCELED && has_finished);
}

static atomic_bool is_over;

static void *keep_the_tools_busy(void *cache) {
    while (!is_over) {
        use(cache);
        exuvia_cache *other = cache_of(with_observers());
        use(other);
        OK(exuvia_cache_free(other));
    }
    return NULL;
}

static void *keep_flushing(void *cache) {
    while (!is_over) OK(exuvia_tools_flush(cache));
    return NULL;
}

static void child_uses_the_tools_whatever_other_threads_held(void) {
    exuvia_config config = with_observers();
    config.inheritable = true, config.jitdump_directory = ".", config.trace_path = "forks.json";
    exuvia_cache *cache = cache_of(config);
    exuvia_background *background;
    OK(exuvia_background_new(cache, &background));
    pthread_t busy, flushing;
    EXPECT(!pthread_create(&busy, NULL, keep_the_tools_busy, cache) && !pthread_create(&flushing, NULL, keep_flushing, cache));
    for (int round = 0; round < 40; round++) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(100);
            use(cache);
            use(cache_of(with_observers()));
            OK(exuvia_background_free(background));
            OK(exuvia_cache_free(cache));
            _exit(0);
        }
        int status = -1;
        char *dump;
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
        EXPECT(asprintf(&dump, "jit-%d.dump", (int)child) > 0 && unlink(dump) == 0);
        free(dump);
    }
    is_over = true;
    EXPECT(!pthread_join(busy, NULL) && !pthread_join(flushing, NULL));
    OK(exuvia_background_free(background));
    OK(exuvia_cache_free(cache));
}
#endif

int main(int count, char **arguments) {
    (void)count, (void)arguments;
    shared = cache_of(with_observers());
    use_everything(NULL);
    calls_work_in_a_keys_destructor_and_leave_nothing();
#ifndef _WIN32
    no_call_is_a_cancellation_point();
    if (count > 1) child_uses_the_tools_whatever_other_threads_held();
#endif
}
