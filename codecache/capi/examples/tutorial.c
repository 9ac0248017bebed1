// The program of docs/tutorial-c.md. Each step has a function, which `main` calls in turn.

#define _GNU_SOURCE
#include <assert.h>
#include <err.h>
#include <exuvia.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

// Stands in for your compiler.
enum { CODE_SIZE = 20 };
static void compile(int version, uint8_t *bytes) {
#ifdef __x86_64__
    // push rax; call rdi; pop rcx; mov eax, version; ret
    const uint8_t code[CODE_SIZE] = {0x50, 0xff, 0xd7, 0x59, 0xb8, (uint8_t)version, (uint8_t)(version >> 8), 0, 0, 0xc3};
#else
    // str x30, [sp, -16]!; blr x0; ldr x30, [sp], 16; mov w0, version; ret
    const uint32_t code[] = {0xf81f0ffe, 0xd63f0000, 0xf84107fe, 0x52800000 | (uint32_t)version << 5, 0xd65f03c0};
#endif
    memcpy(bytes, code, CODE_SIZE);
}

// Step 1: allocate and free.

// Compiled code calls the host function that it is given, and then returns its version.
typedef int (*function)(void (*host)(void));

static exuvia_cache *cache;

static uintptr_t install(int version) {
    uint8_t code[CODE_SIZE];
    compile(version, code);
    uintptr_t address;
    exuvia_check(exuvia_add(cache, code, sizeof code, &address));
    return address;
}

static void do_nothing(void) {}

static void allocate_and_free(void) {
    exuvia_config config;
    exuvia_check(exuvia_config_init(&config, sizeof config));
    config.capacity = 64 << 10; // Room for about 2,000 of our functions.
    exuvia_check(exuvia_cache_new(&config, &cache));
    int runs = 0;
    for (int version = 1; version <= 10000; version++) {
        uintptr_t address = install(version);
        runs += ((function)address)(do_nothing) == version;
        exuvia_check(exuvia_free(cache, address));
    }
    exuvia_stats stats;
    exuvia_check(exuvia_cache_stats(cache, &stats, sizeof stats));
    assert(stats.freed > 7900); // The rest wait for the next cycle.
    printf("%d functions have run in 64 KiB\n", runs);
}

// Step 2: replace a running function.

static _Atomic uintptr_t current;

static int call(void (*host)(void)) { return ((function)atomic_load(&current))(host); }

static void replace(int version) {
    uintptr_t old = atomic_exchange(&current, install(version));
    exuvia_check(exuvia_free(cache, old)); // Freeing zero does nothing.
}

static pthread_barrier_t meeting;

static void wait_for_main(void) {
    pthread_barrier_wait(&meeting);
    pthread_barrier_wait(&meeting);
}

static void *call_and_wait(void *unused) {
    printf("the thread returned from version %d\n", call(wait_for_main));
    return unused;
}

static void replace_a_running_function(void) {
    pthread_t caller;
    pthread_barrier_init(&meeting, NULL, 2);
    replace(1);
    pthread_create(&caller, NULL, call_and_wait, NULL);
    pthread_barrier_wait(&meeting); // The thread is now inside version 1.
    for (int version = 2; version <= 10000; version++) replace(version);
    pthread_barrier_wait(&meeting); // Let it go on.
    pthread_join(caller, NULL);
    printf("a new call runs version %d\n", call(do_nothing));
}

// Step 3: park fibers inside.

typedef struct {
    char memory[64 << 10];
    ucontext_t context;
    exuvia_stack *stack; // For step 4.
    int result;          // Zero until it has ended.
} fiber;

static ucontext_t scheduler;
static fiber *running;

static fiber *new_fiber(void (*work)(void)) {
    fiber *made = calloc(1, sizeof *made);
    if (!made || getcontext(&made->context) != 0) err(1, "making a fiber");
    made->context.uc_stack = (stack_t){.ss_sp = made->memory, .ss_size = sizeof made->memory};
    made->context.uc_link = &scheduler;
    makecontext(&made->context, work, 0);
    return made;
}

static void resume(fiber *next) {
    running = next;
    swapcontext(&scheduler, &next->context);
}

static void park(void) { swapcontext(&running->context, &scheduler); }

static void call_and_park(void) {
    const int result = call(park);
    running->result = result;
}

static void park_fibers_inside(void) {
    fiber *fibers[5];
    for (int version = 1, count = 0; version <= 10000; version++) {
        replace(version);
        if (version % 2000 == 0) {
            fiber *made = fibers[count++] = new_fiber(call_and_park);
            exuvia_check(exuvia_add_fiber_stack(cache, made, sizeof *made));
            resume(made); // It parks inside this version.
        }
    }
    printf("the fibers returned from versions");
    for (int index = 0; index < 5; index++) {
        resume(fibers[index]);
        printf(" %d", fibers[index]->result);
        exuvia_check(exuvia_remove_fiber_stack(cache, fibers[index]));
        free(fibers[index]);
    }
    printf("\n");
}

// Step 4: cooperate for speed.

static exuvia_entry *entry;

static void publish(int version) {
    exuvia_region *region;
    uint8_t *bytes;
    exuvia_check(exuvia_allocate(cache, CODE_SIZE, &region, &bytes, NULL));
    compile(version, bytes);
    exuvia_check(exuvia_publish(cache, entry, region));
}

static void switch_away(void *unused) {
    (void)unused;
    park();
}

static void report_and_park(void) { exuvia_check(exuvia_suspend(switch_away, NULL)); }

static void call_the_entry(void) {
    uintptr_t address;
    exuvia_check(exuvia_entry_load(entry, &address));
    const int result = ((function)address)(report_and_park);
    running->result = result;
}

// Gives whether the fiber has ended.
static bool switch_to(void *next, void **stack_pointer) {
    (void)stack_pointer;
    resume(next);
    return running->result != 0;
}

static void report_and_resume(fiber *next) {
    exuvia_scope attached;
    exuvia_check(exuvia_enter(cache, &attached));
    exuvia_check(exuvia_mount(next->stack, switch_to, next));
    exuvia_check(exuvia_leave(&attached));
}

static fiber *fibers[1000];

static void cooperate(void) {
    exuvia_check(exuvia_cache_free(cache));
    exuvia_check(exuvia_cache_new(NULL, &cache));
    exuvia_check(exuvia_entry_new(cache, &entry));
    for (int index = 0; index < 1000; index++) {
        publish(index + 1);
        fiber *made = fibers[index] = new_fiber(call_the_entry);
        exuvia_check(exuvia_stack_new(cache, made->memory, sizeof made->memory, &made->stack));
        report_and_resume(made); // It parks inside this version.
    }
    exuvia_cycle cycle;
    exuvia_check(exuvia_reclaim(cache, &cycle));
    printf("the first cycle read %zu stacks\n", cycle.stacks_walked);
    exuvia_check(exuvia_reclaim(cache, &cycle));
    printf("the second cycle read %zu stacks\n", cycle.stacks_walked);
}

// Step 5: ask why code is still alive.

static void explain(void *unused, const exuvia_retained_body *retained) {
    (void)unused;
    for (size_t index = 0; index < retained->holder_count; index++) {
        exuvia_holder holder = retained->holders[index];
        if (holder.kind != EXUVIA_HELD_BY_STACK) continue;
        printf("body %" PRIu64 " is kept by stack %" PRIu64 "\n", retained->location.body.serial, holder.stack_id);
    }
}

static void ask_why(void) {
    exuvia_cycle cycle;
    uint64_t id;
    fiber *forgotten = fibers[6];
    for (int index = 0; index < 1000; index++)
        if (fibers[index] != forgotten) report_and_resume(fibers[index]);
    exuvia_check(exuvia_reclaim(cache, &cycle));
    printf("%zu versions were reclaimed\n", cycle.freed);
    exuvia_check(exuvia_retained(cache, explain, NULL));
    exuvia_check(exuvia_stack_id(forgotten->stack, &id));
    printf("the forgotten fiber has stack %" PRIu64 "\n", id);
}

int main(void) {
    allocate_and_free();
    replace_a_running_function();
    park_fibers_inside();
    cooperate();
    ask_why();

    for (int index = 0; index < 1000; index++) {
        exuvia_check(exuvia_stack_free(fibers[index]->stack));
        free(fibers[index]);
    }
    exuvia_check(exuvia_entry_free(entry));
    exuvia_check(exuvia_cache_free(cache));
}
