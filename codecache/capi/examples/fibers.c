// Plain C, with pthreads and swapcontext. Each fiber parks inside whichever version of a function is current, while
// that function is replaced and its old versions are freed. Any thread may resume any fiber.
//
//     cc fibers.c $(pkg-config --cflags --libs exuvia) -pthread

#define _GNU_SOURCE
#include <exuvia.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { THREADS = 3, FIBERS = 100, VERSIONS = 2000, STACK_BYTES = 256 << 10 };

#define CHECK(call) ((call) == EXUVIA_OK ? (void)0 : fail(#call, exuvia_last_error()))
#define EXPECT(condition) ((condition) ? (void)0 : fail(#condition, "it is false"))

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    abort();
}

typedef struct {
    ucontext_t context, *resumer;
    void *memory;
    exuvia_stack *stack;
    atomic_flag is_taken;
    bool has_ended;
} fiber;

// Calls `wait(self)`, and gives its own version.
typedef uint32_t (*function)(fiber *self, void (*wait)(fiber *));

static exuvia_cache *cache;
static exuvia_entry *entry;
static fiber fibers[FIBERS];
static atomic_uint rounds;
static atomic_bool is_over;

static void compile(uint16_t version) {
#ifdef __x86_64__
    // push rax; call rsi; pop rcx; mov eax, version; ret
    const uint8_t code[] = {0x50, 0xff, 0xd6, 0x59, 0xb8, (uint8_t)version, (uint8_t)(version >> 8), 0, 0, 0xc3};
#else
    // str x30, [sp, -16]!; blr x1; ldr x30, [sp], 16; mov w0, version; ret
    const uint32_t code[] = {0xf81f0ffe, 0xd63f0020, 0xf84107fe, 0x52800000 | (uint32_t)version << 5, 0xd65f03c0};
#endif
    exuvia_region *region;
    CHECK(exuvia_reserve(cache, sizeof code, 16, &region));
    CHECK(exuvia_region_write(region, 0, code, sizeof code));
    CHECK(exuvia_region_tag(region, version));
    CHECK(exuvia_publish(cache, entry, region)); // retires the version before
}

static void switch_away(void *data) {
    fiber *self = data;
    swapcontext(&self->context, self->resumer);
}

static void park(fiber *self) { CHECK(exuvia_suspend(switch_away, self)); }

static void run_fiber(int index) {
    fiber *self = &fibers[index];
    while (!is_over) {
        uintptr_t address;
        exuvia_location location;
        CHECK(exuvia_entry_load(entry, &address));
        EXPECT(exuvia_lookup(cache, address, &location));
        // Had its code been freed meanwhile, it would trap, or return into another version.
        EXPECT(((function)address)(self, park) == location.tag);
    }
    self->has_ended = true;
    setcontext(self->resumer);
}

static bool switch_to(void *data, void **stack_pointer) {
    (void)stack_pointer;
    fiber *next = data;
    ucontext_t here = {0};
    next->resumer = &here;
    swapcontext(&here, &next->context);
    return next->has_ended;
}

// Gives whether it has ended.
static bool resume(fiber *next) {
    if (atomic_flag_test_and_set(&next->is_taken)) return false;
    if (!next->has_ended) CHECK(exuvia_mount(next->stack, switch_to, next));
    const bool has_ended = next->has_ended;
    atomic_flag_clear(&next->is_taken);
    return has_ended;
}

// The first fiber is left parked, for `main`.
static void *work(void *unused) {
    exuvia_scope attached;
    CHECK(exuvia_enter(cache, &attached));
    for (int ended = 0; ended < FIBERS - 1; rounds++) {
        ended = 0;
        for (int index = 1; index < FIBERS; index++) ended += resume(&fibers[index]);

        exuvia_scope blocked;
        CHECK(exuvia_block(&blocked));
        sched_yield();
        CHECK(exuvia_leave(&blocked));
    }
    CHECK(exuvia_leave(&attached));
    return unused;
}

static void make_fiber(int index) {
    fiber *made = &fibers[index];
    made->memory = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(made->memory != MAP_FAILED && getcontext(&made->context) == 0);
    made->context.uc_stack = (stack_t){.ss_sp = made->memory, .ss_size = STACK_BYTES};
    makecontext(&made->context, (void (*)(void))run_fiber, 1, index);
    atomic_flag_clear(&made->is_taken);
    CHECK(exuvia_stack_new(cache, made->memory, STACK_BYTES, &made->stack));
}

static void resume_first(void *unused) {
    (void)unused;
    resume(&fibers[0]);
}

static size_t versions_left(void) {
    size_t versions;
    CHECK(exuvia_reclaim(cache, NULL));
    CHECK(exuvia_entry_body(entry, NULL, &versions));
    return versions;
}

int main(void) {
    exuvia_config config;
    CHECK(exuvia_config_init(&config, sizeof config));
    config.capacity = 32 << 10; // room for half of the versions
    config.threshold = 256;
    CHECK(exuvia_cache_new(&config, &cache));
    CHECK(exuvia_entry_new(cache, &entry));
    compile(0);
    for (int index = 0; index < FIBERS; index++) make_fiber(index);
    CHECK(exuvia_attach(cache, resume_first, NULL));

    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++) EXPECT(pthread_create(&threads[index], NULL, work, NULL) == 0);
    for (uint16_t version = 1; version <= VERSIONS; version++) {
        compile(version);
        for (const unsigned before = rounds; version % 10 == 0 && rounds == before;) sched_yield();
    }
    is_over = true;
    for (int index = 0; index < THREADS; index++) EXPECT(pthread_join(threads[index], NULL) == 0);

    EXPECT(versions_left() == 2); // the last, and the first
    CHECK(exuvia_attach(cache, resume_first, NULL));
    EXPECT(fibers[0].has_ended && versions_left() == 1);

    exuvia_stats stats;
    CHECK(exuvia_cache_stats(cache, &stats, sizeof stats));
    EXPECT(stats.freed == VERSIONS);
    printf("%d versions were freed under %d fibers, in %lu cycles\n", VERSIONS, FIBERS, (unsigned long)stats.cycles);
    for (int index = 0; index < FIBERS; index++) {
        CHECK(exuvia_stack_free(fibers[index].stack));
        munmap(fibers[index].memory, STACK_BYTES);
    }
    CHECK(exuvia_entry_free(entry));
    CHECK(exuvia_cache_free(cache));
}
