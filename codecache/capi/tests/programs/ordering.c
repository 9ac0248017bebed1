// Plain data that only the library orders between threads. Under ThreadSanitizer nothing is reported, unless the program
// is given an argument: it then has a real race. It writes into the current directory.

#include "support.h"

#include <sched.h>
#include <stdatomic.h>

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define __SANITIZE_THREAD__ 1 // NOLINT: gcc's name for it.
#endif
#endif
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_get_current_fiber() NULL             // NOLINT: the sanitizer's names.
#define __tsan_create_fiber(flags) NULL             // NOLINT
#define __tsan_switch_to_fiber(to, flags) (void)(to) // NOLINT
#endif

enum { ROUNDS = 150, THREADS = 2 };

static exuvia_cache *cache;
static exuvia_entry *entry;
// Relaxed throughout, so that they order nothing.
static atomic_bool is_over;
static atomic_int calls;
#define PEEK(word) atomic_load_explicit(&(word), memory_order_relaxed)

static bool has_a_race;
static int raced;
static int objects[THREADS];

static void read_data(void *data) { EXPECT(*(volatile int *)data == 1); }

static void on_install(void *data, const exuvia_location *location, const exuvia_symbol *symbol) {
    (void)data, (void)symbol;
    ((int *)location->tag)[1] = 1;
}

static void on_free(void *data, const exuvia_location *location, const exuvia_symbol *symbol) {
    (void)data, (void)symbol;
    EXPECT(((int *)location->tag)[1]-- == 1);
}

static void redefine(void) {
    const exuvia_symbol symbol = {"version", NULL, NULL, 0, NULL, 0, NULL, 0};
    exuvia_region *region = region_with(cache, host, host_end);
    int *data = calloc(2, sizeof *data);
    EXPECT(data);
    *data = 1;
    OK(exuvia_region_tag(region, (uintptr_t)data));
    OK(exuvia_region_attach(region, free, data));
    OK(exuvia_region_describe(region, &symbol));
    publish(cache, entry, region);
}

static int *data_of(uintptr_t address) {
    exuvia_location location;
    EXPECT(exuvia_lookup(cache, address, &location));
    return (int *)location.tag;
}

// A fiber that parks inside a body, and reads its data on whichever thread goes on with it.
static fiber *migrant;
static void *migrant_state, *resumer_state;
static pthread_mutex_t migrant_lock = PTHREAD_MUTEX_INITIALIZER;

static void leave_migrant(void *self) {
    __tsan_switch_to_fiber(resumer_state, 0);
    switch_away(self);
}

static bool enter_migrant(void *self, void **stack_pointer) {
    resumer_state = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(migrant_state, 0);
    return switch_to(self, stack_pointer);
}

static void park_and_read(void *data) {
    OK(exuvia_suspend(leave_migrant, migrant));
    read_data(data);
}

static void call_with(void (*callee)(void *)) {
    uintptr_t address;
    OK(exuvia_entry_load(entry, &address));
    ((host_fn)address)(data_of(address), callee, 0);
}

static void migrate(void *self) {
    (void)self;
    for (;;) call_with(park_and_read);
}

static void *run(void *object) {
    exuvia_scope attached, blocked;
    const uintptr_t *cell;
    OK(exuvia_entry_cell(entry, &cell));
    OK(exuvia_enter(cache, &attached));
    while (!PEEK(is_over)) {
        ++*(int *)object;
        if (has_a_race) raced++;
        call_with(read_data);
        const uintptr_t address = exuvia_cell_load(cell);
        ((host_fn)address)(data_of(address), read_data, 0);
        if (!has_a_race && pthread_mutex_trylock(&migrant_lock) == 0) {
            OK(exuvia_mount(migrant->stack, enter_migrant, migrant));
            pthread_mutex_unlock(&migrant_lock);
        }
        atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed);
        OK(exuvia_safepoint());
        OK(exuvia_block(&blocked));
        sched_yield();
        OK(exuvia_leave(&blocked));
    }
    OK(exuvia_leave(&attached));
    return NULL;
}

static void *visit_and_exit(void *data) {
    OK(exuvia_attach_thread(cache));
    return data;
}

static bool see_roots(void *sum, uint64_t stack, const exuvia_root *roots, size_t count) {
    (void)stack;
    for (size_t i = 0; i < count; i++) *(uintptr_t *)sum += roots[i].value;
    return false;
}

static void change_objects_in_a_stop(exuvia_collector *collector) {
    exuvia_scan_options options;
    exuvia_scan *scan;
    uintptr_t sum = 0;
    OK(exuvia_scan_options_init(&options, sizeof options));
    options.stop = true;
    OK(exuvia_scan_new(collector, &options, &scan));
    OK(exuvia_scan_visit(scan, see_roots, &sum));
    for (int i = 0; i < THREADS; i++) objects[i] = 0;
    OK(exuvia_scan_free(scan));
}

int main(int count, char **arguments) {
    (void)arguments;
    has_a_race = count > 1;
    exuvia_config config = defaults(EXUVIA_WALKER_CONSERVATIVE);
    config.threshold = 1, config.trace_path = "ordering.json", config.on_install = on_install, config.on_free = on_free;
    // An interrupted thread could be stopped between reading its object and writing it.
    config.interrupts = false;
    cache = cache_of(config);
    entry = entry_of(cache);
    exuvia_background *background;
    exuvia_collector *collector;
    OK(exuvia_background_new(cache, &background));
    OK(exuvia_collector_new(cache, &collector));
    redefine();
    migrant = fiber_new(cache, migrate, NULL);
    migrant_state = __tsan_create_fiber(0);

    pthread_t threads[THREADS], visitors[ROUNDS];
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_create(&threads[i], NULL, run, &objects[i]) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        redefine();
        EXPECT(pthread_create(&visitors[round], NULL, visit_and_exit, NULL) == 0);
        for (const int seen = PEEK(calls); PEEK(calls) < seen + 4;) sched_yield();
        if (round % 3 == 0) freed(cache);
        if (round % 10 == 0) change_objects_in_a_stop(collector);
    }
    atomic_store_explicit(&is_over, true, memory_order_relaxed);
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
    for (int i = 0; i < ROUNDS; i++) EXPECT(pthread_join(visitors[i], NULL) == 0);
    EXPECT(stats_of(cache).freed > ROUNDS / 2);
    fiber_free(migrant);
    OK(exuvia_collector_free(collector));
    OK(exuvia_background_free(background));
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
