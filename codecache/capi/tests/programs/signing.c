// A return address that will be authenticated is never replaced, though one signature in 128 is zero and looks like
// none. Each round has another stack pointer, and so another signature. Where nothing signs, every frame lands.

#include "support.h"

enum { ROUNDS = 1000, LANDED = 2 };

// Leaves a frame of `host` with LANDED.
void landing(void);
// As `exit_shim`, but it signs its return address.
void signing_shim(void *data);
// A body that signs its own, and calls `exit_shim(data)` through `shim`.
extern const uint8_t inner[], inner_end[];

#ifdef __aarch64__
#include <sys/auxv.h>
#define SIGNS (getauxval(AT_HWCAP) & HWCAP_PACA)
#define WITH_KEY(key) __attribute__((noinline, target("branch-protection=" key)))
FUNCTION(landing, "mov x0, 2; mov sp, x29; ldp x29, x30, [sp], 16; ret");
FUNCTION(signing_shim, "hint 25; str x30, [sp, -16]!; mov x1, x29; mov x2, sp; bl exited; ldr x30, [sp], 16; hint 29; ret");
CODE(inner, "hint 27; stp x29, x30, [sp, -16]!; mov x29, sp; ldr x1, [x0, 16]; blr x1; ldp x29, x30, [sp], 16; hint 31; ret");
#else
#define SIGNS 0
#define WITH_KEY(key) __attribute__((noinline))
FUNCTION(landing, "mov $2, %eax; leave; ret");
FUNCTION(signing_shim, "jmp exit_shim");
CODE(inner, "push %rbp; mov %rsp, %rbp; call *16(%rdi); leave; ret");
#endif

static exuvia_cache *cache;
static exuvia_entry *entry;

static void invalidate(void *unused) {
    (void)unused;
    OK(exuvia_entry_invalidate(entry, NULL));
}

// Compiled functions that anchor their own frame record, by themselves and through a helper.
WITH_KEY("pac-ret") static void anchors_itself(void *unused) {
    uintptr_t *record = __builtin_frame_address(0);
    exuvia_anchor anchor;
    OK(exuvia_anchor_exit_through(&anchor, record[0], &record[1]));
    invalidate(unused);
    OK(exuvia_anchor_pop(&anchor));
}

WITH_KEY("pac-ret+b-key") static void has_a_helper(void *work) {
    uintptr_t *record = __builtin_frame_address(0);
    exited(work, record[0], &record[1]);
    __asm__ volatile("");
}

NOINLINE static uintptr_t call_at_depth(size_t depth, void (*callee)(void *)) {
    struct {
        job work;
        void (*shim)(void *);
    } data = {{invalidate, NULL}, exit_shim};
    volatile char room[16 * depth + 1];
    uintptr_t address;
    room[0] = 0;
    OK(exuvia_entry_load(entry, &address));
    const uintptr_t result = ((host_fn)address)(&data, callee, 0);
    return result + (uintptr_t)room[0];
}

static int landings_behind(void (*callee)(void *)) {
    const exuvia_landing_site site = {SPAN(host, host_return), 0};
    int landings = 0;
    for (size_t round = 0; round < ROUNDS; round++) {
        exuvia_region *region = region_with(cache, host, host_end);
        OK(exuvia_region_land_at(region, (uintptr_t)landing, &site, 1, NULL, NULL));
        publish(cache, entry, region);
        landings += call_at_depth(round, callee) == LANDED;
    }
    EXPECT(freed(cache) == ROUNDS);
    return landings;
}

int main(void) {
    const int behind_a_signature = SIGNS ? 0 : ROUNDS;
    exuvia_scope scope;
    cache = cache_of(defaults(EXUVIA_WALKER_PRECISE)), entry = entry_of(cache);
    OK(exuvia_enter(cache, &scope));
    EXPECT(landings_behind(exit_shim) == ROUNDS);
    EXPECT(landings_behind(signing_shim) == behind_a_signature);
    EXPECT(landings_behind(anchors_itself) == behind_a_signature);
    EXPECT(landings_behind(has_a_helper) == behind_a_signature);

    uintptr_t address;
    exuvia_entry *signs = entry_of(cache);
    publish(cache, signs, region_with(cache, inner, inner_end));
    OK(exuvia_entry_load(signs, &address));
    EXPECT(landings_behind((void (*)(void *))address) == behind_a_signature);
    EXPECT(landings_behind(exit_shim) == ROUNDS);

    OK(exuvia_leave(&scope));
    OK(exuvia_entry_free(signs));
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
