// However a stack is left, an address that lies only in a callee-saved register keeps its body.

#include "support.h"

// Each calls `leave` with the complement of `disguised` in one register.
typedef void (*holder_fn)(uintptr_t disguised, void (*leave)(void));

#if defined(_WIN32)
#define GENERAL(X) X(rbx) X(rbp) X(rdi) X(rsi) X(r12) X(r13) X(r14) X(r15)
#define REGISTERS(X) GENERAL(X) X(xmm6) X(xmm7) X(xmm8) X(xmm9) X(xmm10) X(xmm11) X(xmm12) X(xmm13) X(xmm14) X(xmm15)
// The tests keep nothing in the upper half of a vector register.
#define DEFINE(r) \
    FUNCTION(in_##r, "sub $56, %rsp; movq %" #r ", 32(%rsp); not %rcx; movq %rcx, %" #r "; xor %ecx, %ecx\n" \
                     "call *%rdx; movq 32(%rsp), %" #r "; add $56, %rsp; ret");
#define SAVE(r) "sub $8, %rsp; movq %" #r ", (%rsp); movq %rax, %" #r "\n"
#define RESTORE(r) "movq offset(%rsp), %" #r "\n.set offset, offset - 8\n"
FUNCTION(wrapper, "xor %eax, %eax\n" REGISTERS(SAVE) "sub $808, %rsp; call *%r8; add $808, %rsp\n"
                  ".set offset, 17 * 8\n" REGISTERS(RESTORE) "add $18 * 8, %rsp; ret");
#elif defined(__x86_64__)
#define REGISTERS(X) X(rbx) X(rbp) X(r12) X(r13) X(r14) X(r15)
#define DEFINE(r) FUNCTION(in_##r, "push %" #r "; mov %rdi, %" #r "; not %" #r "; call *%rsi; pop %" #r "; ret");
// Calls `call(first, second)` with all of them saved in its own frame, and cleared.
FUNCTION(wrapper, "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; sub $904, %rsp\n"
                  "xor %ebx, %ebx; xor %ebp, %ebp; mov %rbx, %r12; mov %rbx, %r13; mov %rbx, %r14; mov %rbx, %r15\n"
                  "call *%rdx; add $904, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
#else
#define REGISTERS(X) \
    X(x19) X(x20) X(x21) X(x22) X(x23) X(x24) X(x25) X(x26) X(x27) X(x28) X(x29) \
    X(d8) X(d9) X(d10) X(d11) X(d12) X(d13) X(d14) X(d15)
#define DEFINE(r) \
    FUNCTION(in_##r, "sub sp, sp, 32; str x30, [sp]; str " #r ", [sp, 8]; mvn x0, x0; str x0, [sp, 16]\n" \
                     "ldr " #r ", [sp, 16]; str xzr, [sp, 16]; mov x0, 0; blr x1\n" \
                     "ldr x30, [sp]; ldr " #r ", [sp, 8]; add sp, sp, 32; ret");
#define SAVE(r) "str " #r ", [sp, -16]!; ldr " #r ", 1f\n"
#define RESTORE(r) "ldr " #r ", [sp, offset]\n.set offset, offset - 16\n"
FUNCTION(wrapper, "str x30, [sp, -16]!\n" REGISTERS(SAVE) "sub sp, sp, 592; blr x2; add sp, sp, 592\n"
                  ".set offset, 18 * 16\n" REGISTERS(RESTORE) "add sp, sp, 19 * 16; ldr x30, [sp], 16; ret\n"
                  ".balign 8\n1: .quad 0");
#endif

#define DECLARE(r) void in_##r(uintptr_t disguised, void (*leave)(void));
#define LIST(r) {#r, in_##r},
REGISTERS(DEFINE)
REGISTERS(DECLARE)
exuvia_status wrapper(void *first, void *second, void (*call)(void));

static const struct {
    const char *name;
    holder_fn hold;
} holders[] = {REGISTERS(LIST)};

static exuvia_cache *cache, *other;
static fiber *current, *on_top;
static size_t freed_meanwhile;
static bool has_cycled;

NOINLINE static void scribble(void) {
    volatile uintptr_t words[4096];
    for (size_t index = 0; index < COUNT(words); index++) words[index] = 0;
}

static void *cycle(void *unused) {
    scribble();
    freed_meanwhile = freed(cache);
    __atomic_store_n(&has_cycled, true, __ATOMIC_SEQ_CST);
    return unused;
}

static void cycle_on_top(void *unused) { cycle(unused); }

static void blocking(void) {
    exuvia_scope scope;
    OK(exuvia_block(&scope));
    cycle(NULL);
    OK(exuvia_leave(&scope));
}

static void blocking_in_a_wrapper(void) {
    exuvia_scope scope;
    OK(wrapper(&scope, NULL, (void (*)(void))exuvia_block));
    cycle(NULL);
    OK(exuvia_leave(&scope));
}

static void upcall(void *unused) {
    (void)unused;
    exuvia_scope scope;
    OK(exuvia_block(&scope));
    OK(exuvia_leave(&scope));
}

static void blocking_after_an_upcall(void) {
    exuvia_scope scope;
    OK(wrapper(&scope, NULL, (void (*)(void))exuvia_block));
    OK(exuvia_attach(cache, upcall, NULL));
    cycle(NULL);
    OK(exuvia_leave(&scope));
}

static void entering_another_cache(void) {
    exuvia_scope scope;
    OK(wrapper(other, &scope, (void (*)(void))exuvia_enter));
    cycle(NULL);
    OK(exuvia_leave(&scope));
}

static void at_a_safepoint(void) {
    static pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, cycle, NULL) == 0);
    while (!__atomic_load_n(&has_cycled, __ATOMIC_SEQ_CST)) OK(exuvia_safepoint());
    EXPECT(pthread_join(thread, NULL) == 0);
}

static void mounting_another(void) { OK(exuvia_mount(on_top->stack, switch_to, on_top)); }

static void suspending(void) { OK(exuvia_suspend(switch_away, current)); }

static void switching_in_a_wrapper(void) {
    OK(wrapper(cache, NULL, (void (*)(void))exuvia_before_switch));
    scribble();
    switch_away(current);
    OK(exuvia_after_switch(cache, current->stack));
}

static void blocking_and_switching(void) {
    exuvia_scope scope;
    OK(wrapper(&scope, NULL, (void (*)(void))exuvia_block));
    scribble();
    switch_away(current);
    OK(exuvia_leave(&scope));
}

static struct {
    holder_fn hold;
    uintptr_t disguised;
    void (*leave)(void);
} trial;

static void hold_and_leave(void *unused) {
    (void)unused;
    scribble();
    trial.hold(trial.disguised, trial.leave);
}

static void on_own_stack(void) { OK(exuvia_attach(cache, hold_and_leave, NULL)); }

static void mounted(void) {
    current = fiber_new(cache, hold_and_leave, NULL);
    if (!resume(cache, current)) {
        cycle(NULL);
        EXPECT(resume(cache, current));
    }
    fiber_free(current);
}

static void begin_and_end_by_switches(void *unused) {
    OK(exuvia_after_switch(cache, current->stack));
    hold_and_leave(unused);
    OK(exuvia_before_switch(cache, true));
}

static void switched_to(void) {
    current = fiber_new(cache, begin_and_end_by_switches, NULL);
    OK(exuvia_attach_thread(cache));
    for (int round = 0; round < 2; round++) {
        OK(exuvia_before_switch(cache, false));
        const bool has_ended = switch_to(current, NULL);
        OK(exuvia_after_switch(cache, NULL));
        if (!has_ended) cycle(NULL);
    }
    OK(exuvia_detach_thread(cache));
    fiber_free(current);
}

static void attach_here(void *unused) { OK(exuvia_attach(cache, hold_and_leave, unused)); }

static void unregistered(void) {
    current = fiber_new(NULL, attach_here, NULL);
    EXPECT(!switch_to(current, NULL));
    cycle(NULL);
    EXPECT(switch_to(current, NULL));
    fiber_free(current);
}

#define WAY(where, leave) {#where ", " #leave, where, leave}

static const struct {
    const char *name;
    void (*where)(void), (*leave)(void);
} ways[] = {
    WAY(on_own_stack, blocking),
    WAY(on_own_stack, blocking_in_a_wrapper),
    WAY(on_own_stack, blocking_after_an_upcall),
    WAY(on_own_stack, entering_another_cache),
    WAY(on_own_stack, at_a_safepoint),
    WAY(on_own_stack, mounting_another),
    WAY(mounted, blocking_in_a_wrapper),
    WAY(mounted, mounting_another),
    WAY(mounted, suspending),
    WAY(switched_to, switching_in_a_wrapper),
    WAY(unregistered, blocking_and_switching),
};

// On a thread of its own, so that no copy of the address stays on this one.
static void *make_retired_body(void *disguised) {
    exuvia_entry *entry = entry_of(cache);
    exuvia_region *region = region_with(cache, host, host_end);
    OK(exuvia_region_body(region, NULL, (uintptr_t *)disguised));
    *(uintptr_t *)disguised = ~(*(uintptr_t *)disguised + SPAN(host, host_return));
    publish(cache, entry, region);
    OK(exuvia_entry_free(entry));
    return NULL;
}

static bool is_kept(size_t way, size_t holder, bool has_address) {
    // Each body has an address that no earlier trial has left anywhere.
    exuvia_region *filler;
    OK(exuvia_reserve(cache, 1, 16, &filler));
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, make_retired_body, &trial.disguised) == 0 && pthread_join(thread, NULL) == 0);
    if (!has_address) trial.disguised = ~(uintptr_t)1;
    trial.hold = holders[holder].hold;
    trial.leave = ways[way].leave;
    on_top = fiber_new(cache, cycle_on_top, NULL);
    has_cycled = false;
    ways[way].where();
    fiber_free(on_top);
    EXPECT(has_cycled && freed_meanwhile + freed(cache) == 1);
    return freed_meanwhile == 0;
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    other = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    // The range's own bounds may lie on a stack.
    define_host(cache, entry_of(cache));
    for (size_t way = 0; way < COUNT(ways); way++) {
        for (size_t holder = 0; holder < COUNT(holders); holder++) {
            printf("%s, %s\n", ways[way].name, holders[holder].name);
            fflush(stdout);
            EXPECT(is_kept(way, holder, true));
            EXPECT(!is_kept(way, holder, false));
        }
    }
}
