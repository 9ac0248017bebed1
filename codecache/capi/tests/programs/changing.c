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

// The caller's value of a callee-saved register, which the body saves at SAVED from its frame pointer and then overwrites.
// The body calls the exit at EXIT with its own argument, until `saving_return`.
extern const uint8_t saving[], saving_return[], saving_end[];
// Calls `function(argument)` with 1234 in that register, and adds the register to the result.
uintptr_t call_marked(void *argument, uintptr_t function);
enum { SAVED = -16, EXIT = 64 };
// Gives 1, or 2 from SECOND.
extern const uint8_t two_entries[], two_entries_end[];
enum { SECOND = 8 };

#ifdef __x86_64__
enum { SAVED_REGISTER = 3 };
CODE(saving, "push %rbp; mov %rsp, %rbp; push %rbx; push %rbx; sub $32, %rsp; mov $55, %ebx; call 1f\n"
     LABEL(saving_return) "ud2; .skip saving + 64 - .; 1: .skip 32");
CODE(two_entries, "mov $1, %eax; ret; .balign 8; mov $2, %eax; ret");
#ifdef _WIN32
FUNCTION(call_marked, "push %rbx; sub $32, %rsp; mov $1234, %ebx; call *%rdx; add %rbx, %rax; add $32, %rsp; pop %rbx; ret");
#else
FUNCTION(call_marked, "push %rbx; mov $1234, %ebx; call *%rsi; add %rbx, %rax; pop %rbx; ret");
#endif
#else
enum { SAVED_REGISTER = 19 };
CODE(saving, "stp x29, x30, [sp, -16]!; mov x29, sp; str x19, [sp, -16]!; mov x19, 55; bl 1f\n"
     LABEL(saving_return) "brk 0; .skip 40; 1: .skip 32");
CODE(two_entries, "mov x0, 1; ret; mov x0, 2; ret");
FUNCTION(call_marked, "stp x19, x30, [sp, -16]!; mov x19, 1234; blr x1; add x0, x0, x19; ldp x19, x30, [sp], 16; ret");
#endif

static uintptr_t park_and_give_three(void *self) { return park(self), 3; }

static void finish_frame(void *drops, const exuvia_landed_frame *frame) {
    EXPECT(*(int *)drops == 0 && frame->integers[SAVED_REGISTER] == 55 && freed(cache) == 0);
    EXPECT(*(const uintptr_t *)(frame->frame_pointer - (uintptr_t)-SAVED) == 1234);
    frame->integers[0] += frame->landed.site.data;
}

static void park_and_reach_the_handler(void *self) {
    uintptr_t address;
    OK(exuvia_entry_load(entry, &address));
    EXPECT(call_marked(self, address) == 3 + 30 + 1234);
}

static void exit_and_landing_of_the_library_need_no_assembly(void) {
    int drops = 0;
    const exuvia_landing_site site = {SPAN(saving, saving_return), 30};
    exuvia_saved_register saved = {.number = 99, .offset = SAVED};
    const exuvia_landing handled = {finish_frame, &drops, count, &site, 1, &saved, 1, false};
    exuvia_body bodies[2];
    fiber *fibers[COUNT(bodies)];
    for (size_t index = 0; index < COUNT(bodies); index++) {
        exuvia_region *region = region_with(cache, saving, saving_end);
        REFUSED(exuvia_region_write_exit(region, EXIT + 8, (uintptr_t)nine, 0), BAD_ARGUMENT, "past the region");
        OK(exuvia_region_write_exit(region, EXIT, (uintptr_t)park_and_give_three, 0));
        saved.number = 99;
        REFUSED(exuvia_region_set_landing(region, &handled), BAD_ARGUMENT, "no such register");
        saved.number = SAVED_REGISTER;
        OK(exuvia_region_set_landing(region, &handled));
        bodies[index] = publish(cache, entry, region);
        EXPECT(!resume(cache, fibers[index] = fiber_new(cache, park_and_reach_the_handler, NULL)));
    }
    size_t invalidated;
    EXPECT(freed(cache) == 0);
    OK(exuvia_invalidate_all(cache, bodies, COUNT(bodies), &invalidated));
    EXPECT(invalidated == 2 && freed(cache) == 2);
    for (size_t index = 0; index < COUNT(fibers); index++) {
        EXPECT(resume(cache, fibers[index]));
        fiber_free(fibers[index]);
        EXPECT(freed(cache) == 0 && drops == 1);
        drops = 0;
    }
}

static void site_leads_into_a_body_and_keeps_it(void) {
    exuvia_entry *callee = entry_of(cache);
    const exuvia_body body = publish(cache, callee, region_with(cache, two_entries, two_entries_end));
    exuvia_site_patch site = {.target = {.body = body, .host = SECOND}};
    exuvia_region *region = region_with(cache, jump, jump_end);
    OK(exuvia_region_call_site(region, 0, VENEER, site.target, &site.site));
    publish(cache, entry, region);
    OK(exuvia_entry_free(callee));
    EXPECT(freed(cache) == 0 && call(entry) == 2);
    site.target.host = SPAN(two_entries, two_entries_end);
    REFUSED(exuvia_patch(cache, &site, 1, NULL, 0), BAD_ARGUMENT, "past the end of its body");
    site.target.host = 0;
    OK(exuvia_patch(cache, &site, 1, NULL, 0));
    EXPECT(call(entry) == 1);
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 2);
}

int main(void) {
    cache = cache_of(defaults(EXUVIA_WALKER_PRECISE)), entry = entry_of(cache);
    site_follows_its_target_and_keeps_it();
    code_is_freed_under_frames_that_then_land();
    exit_and_landing_of_the_library_need_no_assembly();
    site_leads_into_a_body_and_keeps_it();
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
}
