// Patching and invalidation.

#include "support.h"

// Jumps at offset 0, with a veneer at VENEER.
extern const uint8_t jump[], jump_end[];
// Gives the word at DATA_WORD.
extern const uint8_t constant[], constant_end[];
enum { VENEER = 8, DATA_WORD = 8 };
// Leaves a frame of `host` with what `landed` gives for its own return address and that frame's local.
void landing(void);

#ifdef __x86_64__
CODE(jump, ".byte 0xe9; .skip 23");
CODE(constant, "mov 1f(%rip), %rax; ret; 1: .quad 5");
#ifdef _WIN32
FUNCTION(landing, "mov (%rsp), %rcx; mov -16(%rbp), %rdx; sub $40, %rsp; call landed; leave; ret");
#else
FUNCTION(landing, "mov (%rsp), %rdi; mov -16(%rbp), %rsi; push %rax; call landed; leave; ret");
#endif
#else
CODE(jump, "b .; .skip 20");
CODE(constant, "ldr x0, 1f; ret; 1: .quad 5");
FUNCTION(landing, "mov x0, x30; ldur x1, [x29, -16]; bl landed; mov sp, x29; ldp x29, x30, [sp], 16; ret");
#endif

static exuvia_cache *cache;
static exuvia_entry *entry;
static exuvia_landed last_landed;

__attribute__((used)) uintptr_t landed(uintptr_t return_address, uintptr_t local) {
    OK(exuvia_find_landed(cache, return_address, &last_landed));
    return local + last_landed.site.data;
}

static uintptr_t nine(void) { return 9; }

static uintptr_t call(exuvia_entry *callee) {
    exuvia_scope scope;
    uintptr_t address;
    OK(exuvia_enter(cache, &scope));
    OK(exuvia_entry_load(callee, &address));
    const uintptr_t result = ((uintptr_t(*)(void))address)();
    OK(exuvia_leave(&scope));
    return result;
}

static void site_follows_its_target_and_keeps_it(void) {
    exuvia_entry *callee = entry_of(cache);
    exuvia_site_patch site = {.target.host = (uintptr_t)nine};
    exuvia_word_patch word = {.value = 6};
    exuvia_region *region = region_with(cache, jump, jump_end);
    OK(exuvia_region_call_site(region, 0, VENEER, site.target, &site.site));
    REFUSED(exuvia_patch(cache, &site, 1, NULL, 0), BAD_STATE, "not been published");
    publish(cache, entry, region);
    EXPECT(call(entry) == 9);

    region = region_with(cache, constant, constant_end);
    OK(exuvia_region_data_word(region, DATA_WORD, &word.word));
    site.target = (exuvia_target){.body = publish(cache, callee, region)};
    OK(exuvia_patch(cache, &site, 1, &word, 1));
    publish(cache, callee, region_with(cache, constant, constant_end));
    EXPECT(freed(cache) == 0 && call(entry) == 6);

    site.target = (exuvia_target){.entry = callee};
    OK(exuvia_patch(cache, &site, 1, NULL, 0));
    EXPECT(freed(cache) == 1 && call(entry) == 5);
    OK(exuvia_patch(cache, NULL, 0, &word, 1));
    OK(exuvia_entry_retire(entry, NULL));
    OK(exuvia_entry_free(callee));
    EXPECT(freed(cache) == 2);
}

static void park_and_land(void *self) {
    job work = {park, self};
    uintptr_t address;
    OK(exuvia_entry_load(entry, &address));
    EXPECT(((host_fn)address)(&work, exit_shim, 7) == 7 + 30);
}

static void code_is_freed_under_frames_that_then_land(void) {
    int drops = 0;
    const exuvia_landing_site site = {SPAN(host, host_return), 30};
    exuvia_region *region = region_with(cache, host, host_end);
    OK(exuvia_region_land_at(region, (uintptr_t)landing, &site, 1, count, &drops));
    OK(exuvia_region_tag(region, 99));
    const exuvia_body body = publish(cache, entry, region);
    fiber *fibers[20];
    for (size_t index = 0; index < COUNT(fibers); index++) {
        EXPECT(!resume(cache, fibers[index] = fiber_new(cache, park_and_land, NULL)));
    }

    exuvia_pin *pin;
    exuvia_body runnable;
    size_t bodies;
    bool is_new;
    OK(exuvia_entry_pin(entry, &pin));
    OK(exuvia_entry_invalidate(entry, &bodies));
    OK(exuvia_invalidate(cache, body, &is_new));
    EXPECT(bodies == 1 && !is_new);
    OK(exuvia_await_invalidations(cache, &runnable, 1, &bodies));
    EXPECT(bodies == 1 && runnable.serial == body.serial);
    OK(exuvia_pin_free(pin));
    OK(exuvia_await_invalidations(cache, NULL, 0, &bodies));
    EXPECT(bodies == 0 && freed(cache) == 1 && stats_of(cache).used_bytes == 0 && drops == 0);

    for (size_t index = 0; index < COUNT(fibers); index++) {
        EXPECT(resume(cache, fibers[index]));
        fiber_free(fibers[index]);
    }
    EXPECT(last_landed.body.serial == body.serial && last_landed.tag == 99);
    EXPECT(last_landed.site.return_offset == site.return_offset);
    EXPECT(freed(cache) == 0 && drops == 1 && stats_of(cache).pad_bytes == 0);
    REFUSED(exuvia_find_landed(cache, 1, NULL), BAD_ARGUMENT, "no landing");
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_PRECISE)), entry = entry_of(cache);
    site_follows_its_target_and_keeps_it();
    code_is_freed_under_frames_that_then_land();
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
