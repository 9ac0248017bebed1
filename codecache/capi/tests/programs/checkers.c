// What lies in local variables is found wherever a checker has put them, and looking disturbs no checker. It runs
// plainly, under AddressSanitizer with its fake stacks on, and under Memcheck.

#include "support.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__ 1
#endif
#endif

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
// The default of newer compilers.
const char *__asan_default_options(void) { return "detect_stack_use_after_return=1"; }
#define EXPECT_MOVED(local) EXPECT(__asan_addr_is_in_fake_stack(__asan_get_current_fake_stack(), local, NULL, NULL))
#else
#define EXPECT_MOVED(local) (void)(local)
#endif

enum { HEAP = 0x7e00000, STEP = 4096, OBJECTS = 8, ALL = (1 << OBJECTS) - 1 };

static exuvia_cache *cache;
static exuvia_entry *entry;
static exuvia_collector *collector;
static int has_arrived, may_go_on;

static bool note(void *seen, uint64_t stack, const exuvia_root *roots, size_t count) {
    (void)stack;
    for (size_t index = 0; index < count; index++) {
        if (roots[index].value % STEP == 8) *(unsigned *)seen |= 1u << (roots[index].value - HEAP) / STEP;
    }
    return true;
}

static unsigned scanned(bool precise) {
    static const exuvia_range heap = {HEAP, HEAP + STEP * OBJECTS};
    exuvia_scan_options options;
    exuvia_scan *scan;
    unsigned seen = 0;
    OK(exuvia_scan_options_init(&options, sizeof options));
    options.heap = &heap, options.heap_count = 1, options.all = true, options.precise = precise;
    OK(exuvia_scan_new(collector, &options, &scan));
    OK(exuvia_scan_visit(scan, note, &seen));
    OK(exuvia_scan_free(scan));
    return seen;
}

NOINLINE static void fill(volatile uintptr_t *objects) {
    for (uintptr_t index = 0; index < OBJECTS; index++) objects[index] = HEAP + STEP * index + 8;
}

// Runs a job while the only copies of the references, and of a body's address, lie in a partly uninitialised local.
NOINLINE static void keeping(void *work) {
    uintptr_t locals[200];
    EXPECT_MOVED(locals);
    fill(locals + 100);
    OK(exuvia_entry_load(entry, &locals[150]));
    ((job *)work)->run(((job *)work)->data);
    fill(locals);
}

static void all_are_kept(void *unused) {
    (void)unused;
    define_host(cache, entry);
    EXPECT(scanned(false) == ALL && freed(cache) == 0);
}

static void none_is_kept(void) { EXPECT(scanned(false) == 0 && freed(cache) == 1); }

static void on_the_callers_stack(void) {
    job work = {all_are_kept, NULL};
    OK(exuvia_attach(cache, keeping, &work));
    none_is_kept();
}

static void keep_and_park(void *self) {
    job work = {park, self};
    keeping(&work);
}

static void on_a_parked_fiber(void) {
    fiber *parked = fiber_new(cache, keep_and_park, NULL);
    EXPECT(!resume(cache, parked));
    all_are_kept(NULL);
    EXPECT(resume(cache, parked));
    fiber_free(parked);
    none_is_kept();
}

static void wait_unannounced(void *unused) {
    (void)unused;
    __atomic_store_n(&has_arrived, 1, __ATOMIC_SEQ_CST);
    while (!__atomic_load_n(&may_go_on, __ATOMIC_SEQ_CST)) sched_yield();
}

static void wait_blocked(void *unused) {
    exuvia_scope scope;
    EXPECT_MOVED(&scope);
    OK(exuvia_block(&scope));
    wait_unannounced(unused);
    OK(exuvia_leave(&scope));
}

static void *attach_and_keep(void *work) {
    OK(exuvia_attach(cache, keeping, work));
    return NULL;
}

static void on_another_thread(void (*wait)(void *)) {
    job work = {wait, NULL};
    pthread_t thread;
    has_arrived = may_go_on = 0;
    EXPECT(pthread_create(&thread, NULL, attach_and_keep, &work) == 0);
    while (!__atomic_load_n(&has_arrived, __ATOMIC_SEQ_CST)) sched_yield();
    all_are_kept(NULL);
    __atomic_store_n(&may_go_on, 1, __ATOMIC_SEQ_CST);
    EXPECT(pthread_join(thread, NULL) == 0);
    none_is_kept();
}

static void behind_anchors(void *unused) {
    uintptr_t objects[OBJECTS];
    exuvia_anchor anchor;
    EXPECT_MOVED(&anchor);
    fill(objects);
    OK(exuvia_anchor_roots(&anchor, objects, OBJECTS));
    EXPECT(scanned(true) == ALL);
    all_are_kept(unused);
    OK(exuvia_anchor_pop(&anchor));
}

static void set_up(uint32_t walker) {
    exuvia_config config = defaults(walker);
    config.interrupts = true;
    cache = cache_of(config), entry = entry_of(cache);
    OK(exuvia_collector_new(cache, &collector));
    define_host(cache, entry);
}

static void tear_down(void) {
    OK(exuvia_collector_free(collector));
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}

int main(void) {
    set_up(EXUVIA_WALKER_CONSERVATIVE);
    on_the_callers_stack();
    on_a_parked_fiber();
    on_another_thread(wait_unannounced);
    on_another_thread(wait_blocked);
    tear_down();

    exuvia_scope scope;
    set_up(EXUVIA_WALKER_PRECISE);
    OK(exuvia_enter(cache, &scope));
    call_through(entry, behind_anchors, NULL, 0);
    EXPECT(scanned(true) == 0 && freed(cache) == 1);
    OK(exuvia_leave(&scope));
    tear_down();
}
