// What the test programs share: checks, a little machine code, and fibers. It is C and C++.

#ifndef SUPPORT_H
#define SUPPORT_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <exuvia.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <ucontext.h>
#endif

#define NOINLINE __attribute__((noinline, unused))
#define COUNT(array) (sizeof(array) / sizeof *(array)) // NOLINT(bugprone-sizeof-expression): it may be of pointers.
#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == EXUVIA_OK)
#define REFUSED(call, status, words) EXPECT((call) == EXUVIA_##status && strstr(exuvia_last_error(), words))

NOINLINE static void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: %s (last error: %s)\n", file, line, what, exuvia_last_error());
    abort();
}

// ==== Machine code, assembled into read-only data between NAME and NAME_end.

#ifdef _WIN32
#define LABEL(name) ".globl " #name "\n" #name ":\n"
#define IN_SECTION(section, text) __asm__(".section " section "\n.balign 16\n" text "\n.text")
#define READ_ONLY ".rdata,\"dr\""
#else
#define LABEL(name) ".globl " #name "\n.hidden " #name "\n" #name ":\n"
#define IN_SECTION(section, text) __asm__(".pushsection " section "\n.balign 16\n" text "\n.popsection")
#define READ_ONLY ".rodata"
#endif
#define CODE(name, text) IN_SECTION(READ_ONLY, LABEL(name) text "\n" LABEL(name##_end))
#define FUNCTION(name, text) IN_SECTION(".text", LABEL(name) text)

#ifdef __cplusplus
extern "C" {
#endif

// Keeps `local` at LOCAL from its frame pointer, calls `callee(data)` until `host_return`, and gives `local`.
typedef uintptr_t (*host_fn)(void *data, void (*callee)(void *), uintptr_t local);
extern const uint8_t host[], host_return[], host_end[];
enum { LOCAL = -16 };

// A callee for `host`: it calls `exited(data, the host's frame pointer, the place of the return address)`.
void exit_shim(void *data);
void exited(void *data, uintptr_t frame_pointer, uintptr_t *return_slot);

#ifdef __cplusplus
}
#endif

#if defined(_WIN32)
CODE(host, "push %rbp; mov %rsp, %rbp; push %r8; push %r8; sub $32, %rsp; call *%rdx\n" LABEL(host_return)
     "mov -16(%rbp), %rax; leave; ret");
FUNCTION(exit_shim, "mov %rbp, %rdx; mov %rsp, %r8; jmp exited");
#elif defined(__x86_64__)
CODE(host, "push %rbp; mov %rsp, %rbp; push %rdx; push %rdx; call *%rsi\n" LABEL(host_return) "pop %rax; leave; ret");
FUNCTION(exit_shim, "mov %rbp, %rsi; mov %rsp, %rdx; jmp exited");
#else
CODE(host, "stp x29, x30, [sp, -16]!; mov x29, sp; stp x2, x2, [sp, -16]!; blr x1\n" LABEL(host_return)
     "ldr x0, [sp], 16; ldp x29, x30, [sp], 16; ret");
FUNCTION(exit_shim, "str x30, [sp, -16]!; mov x1, x29; mov x2, sp; bl exited; ldr x30, [sp], 16; ret");
#endif

#define SPAN(from, to) ((size_t)((uintptr_t)(to) - (uintptr_t)(from)))

typedef struct {
    void (*run)(void *);
    void *data;
} job;

// Runs a job with an anchor pushed.
__attribute__((used)) void exited(void *data, uintptr_t frame_pointer, uintptr_t *return_slot) {
    exuvia_anchor anchor;
    OK(exuvia_anchor_exit_through(&anchor, frame_pointer, return_slot));
    ((job *)data)->run(((job *)data)->data);
    OK(exuvia_anchor_pop(&anchor));
}

// ==== Caches.

NOINLINE static exuvia_config defaults(uint32_t walker) {
    exuvia_config config;
    OK(exuvia_config_init(&config, sizeof config));
    config.walker = walker;
    config.deadline_ns *= 20;
    return config;
}

NOINLINE static exuvia_cache *cache_of(exuvia_config config) {
    exuvia_cache *cache;
    OK(exuvia_cache_new(&config, &cache));
    return cache;
}

NOINLINE static exuvia_entry *entry_of(exuvia_cache *cache) {
    exuvia_entry *entry;
    OK(exuvia_entry_new(cache, &entry));
    return entry;
}

NOINLINE static exuvia_region *region_with(exuvia_cache *cache, const uint8_t *code, const uint8_t *end) {
    exuvia_region *region;
    OK(exuvia_reserve(cache, SPAN(code, end), 16, &region));
    OK(exuvia_region_write(region, 0, code, SPAN(code, end)));
    return region;
}

NOINLINE static exuvia_body publish(exuvia_cache *cache, exuvia_entry *entry, exuvia_region *region) {
    exuvia_body body;
    OK(exuvia_region_body(region, &body, NULL));
    OK(exuvia_publish(cache, entry, region));
    return body;
}

NOINLINE static exuvia_body define_host(exuvia_cache *cache, exuvia_entry *entry) {
    return publish(cache, entry, region_with(cache, host, host_end));
}

// Runs `run(data)` inside a call of the entry's body, in a way that suits every walker.
NOINLINE static uintptr_t call_through(exuvia_entry *entry, void (*run)(void *), void *data, uintptr_t local) {
    job work = {run, data};
    exuvia_anchor hold;
    uintptr_t address;
    OK(exuvia_hold(entry, &hold, &address));
    local = ((host_fn)address)(&work, exit_shim, local);
    OK(exuvia_anchor_pop(&hold));
    return local;
}

NOINLINE static size_t freed(exuvia_cache *cache) {
    exuvia_cycle cycle;
    OK(exuvia_reclaim(cache, &cycle));
    return cycle.freed;
}

NOINLINE static exuvia_stats stats_of(exuvia_cache *cache) {
    exuvia_stats stats;
    OK(exuvia_cache_stats(cache, &stats, sizeof stats));
    return stats;
}

NOINLINE static void count(void *counter) { __atomic_add_fetch((int *)counter, 1, __ATOMIC_SEQ_CST); }

// ==== Fibers. Their contexts lie off the stacks, where no walker looks.

enum { STACK_BYTES = 512 << 10 };

#ifdef _WIN32
typedef void *saved_context;
#else
typedef ucontext_t saved_context;
#endif

typedef struct {
    saved_context context, resumer;
    void *memory;
    size_t size;
    exuvia_stack *stack;
    job work;
    bool has_ended;
} fiber;

NOINLINE static void switch_away(void *self);
NOINLINE static bool switch_to(void *next, void **stack_pointer);

NOINLINE static void run_job(fiber *self) {
    self->work.run(self->work.data);
    self->has_ended = true;
    switch_away(self);
}

#ifdef _WIN32
// Only the fiber itself can ask where its stack is.
static void WINAPI run_fiber(void *data) {
    fiber *self = (fiber *)data;
    ULONG_PTR low, high;
    GetCurrentThreadStackLimits(&low, &high);
    self->memory = (void *)low, self->size = high - low;
    switch_away(self);
    run_job(self);
}

NOINLINE static void make_context(fiber *made) {
    EXPECT(IsThreadAFiber() || ConvertThreadToFiber(NULL));
    EXPECT((made->context = CreateFiberEx(0, STACK_BYTES, 0, run_fiber, made)) != NULL);
    switch_to(made, NULL);
}

NOINLINE static void free_context(fiber *old) { DeleteFiber(old->context); }

static void switch_away(void *self) { SwitchToFiber(((fiber *)self)->resumer); }

static bool switch_to(void *next, void **stack_pointer) {
    (void)stack_pointer;
    ((fiber *)next)->resumer = GetCurrentFiber();
    SwitchToFiber(((fiber *)next)->context);
    return ((fiber *)next)->has_ended;
}
#else
static void run_fiber(unsigned high, unsigned low) { run_job((fiber *)((uintptr_t)high << 32 | low)); }

NOINLINE static void make_context(fiber *made) {
    made->memory = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(made->memory != MAP_FAILED && getcontext(&made->context) == 0);
    made->context.uc_stack.ss_sp = made->memory;
    made->context.uc_stack.ss_size = made->size = STACK_BYTES;
    makecontext(&made->context, (void (*)(void))run_fiber, 2, (unsigned)((uintptr_t)made >> 32), (unsigned)(uintptr_t)made);
}

NOINLINE static void free_context(fiber *old) { munmap(old->memory, old->size); }

static void switch_away(void *self) { swapcontext(&((fiber *)self)->context, &((fiber *)self)->resumer); }

static bool switch_to(void *next, void **stack_pointer) {
    (void)stack_pointer;
    swapcontext(&((fiber *)next)->resumer, &((fiber *)next)->context);
    return ((fiber *)next)->has_ended;
}
#endif

// It is registered unless `cache` is null. With null for `data`, `run` is given the fiber.
NOINLINE static fiber *fiber_new(exuvia_cache *cache, void (*run)(void *), void *data) {
    fiber *made = (fiber *)calloc(1, sizeof *made);
    made->work.run = run;
    made->work.data = data ? data : made;
    make_context(made);
    if (cache) OK(exuvia_stack_new(cache, made->memory, made->size, &made->stack));
    return made;
}

NOINLINE static void fiber_free(fiber *old) {
    OK(exuvia_stack_free(old->stack));
    free_context(old);
    free(old);
}

NOINLINE static void park(void *self) { OK(exuvia_suspend(switch_away, self)); }

NOINLINE static void mount(void *next) { OK(exuvia_mount(((fiber *)next)->stack, switch_to, next)); }

// Gives whether it has ended.
NOINLINE static bool resume(exuvia_cache *cache, fiber *next) {
    OK(exuvia_attach(cache, mount, next));
    return next->has_ended;
}

#endif
