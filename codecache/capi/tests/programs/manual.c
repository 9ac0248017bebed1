// The uses of the C API that no example shows. The how-to pages take their snippets from here.

#include "support.h"

// Jumps at offset 0, and has room for a veneer.
extern const uint8_t jump[], jump_end[];
// Keeps a frame pointer, and calls the bytes at offset 32.
extern const uint8_t calling[], calling_return[], calling_end[];
extern const uint8_t seven[], seven_end[], eight[], eight_end[];

#ifdef __x86_64__
CODE(jump, ".byte 0xe9; .skip 23");
CODE(calling, "push %rbp; mov %rsp, %rbp; call 1f\n" LABEL(calling_return) "pop %rbp; ret; .skip calling + 32 - .; 1: .skip 32");
CODE(seven, "mov $7, %eax; ret");
CODE(eight, "mov $8, %eax; ret");
#else
CODE(jump, "b .; .skip 20");
CODE(calling, "stp x29, x30, [sp, -16]!; mov x29, sp; bl 1f\n" LABEL(calling_return) "ldp x29, x30, [sp], 16; ret; .skip 12; 1: .skip 32");
CODE(seven, "mov x0, 7; ret");
CODE(eight, "mov x0, 8; ret");
#endif

static exuvia_cache *cache;
static exuvia_entry *entry;

static void make_cache(void) {
    exuvia_config config;
    exuvia_check(exuvia_config_init(&config, sizeof config));
    config.capacity = 16 << 20;
    config.walker = EXUVIA_WALKER_PRECISE;
    exuvia_check(exuvia_cache_new(&config, &cache));
    entry = entry_of(cache);
}

static uint64_t call(void) {
    exuvia_scope attached, blocked;
    uintptr_t address;
    exuvia_check(exuvia_enter(cache, &attached));
    exuvia_check(exuvia_entry_load(entry, &address));
    const uint64_t result = ((uint64_t(*)(void))address)();

    exuvia_check(exuvia_block(&blocked));
    sched_yield(); // or any other wait
    exuvia_check(exuvia_leave(&blocked));
    exuvia_check(exuvia_leave(&attached));
    return result;
}

static void retire_and_expect_frees(size_t bodies) {
    exuvia_check(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == bodies);
}

static void data_and_pins(void) {
    exuvia_region *region = region_with(cache, seven, seven_end);
    double *constants = calloc(2, sizeof *constants);
    void *counter;
    exuvia_check(exuvia_region_attach(region, free, constants));
    exuvia_check(exuvia_region_data(region, sizeof(uint64_t), 8, &counter));
    EXPECT(*(uint64_t *)counter == 0);
    const exuvia_symbol symbol = {.name = "filter_17"};
    exuvia_check(exuvia_region_describe(region, &symbol));
    publish(cache, entry, region);

    exuvia_pin *pin;
    uintptr_t address;
    exuvia_check(exuvia_entry_pin(entry, &pin));
    exuvia_check(exuvia_pin_body(pin, NULL, &address)); // The address is good until exuvia_pin_free.

    const uint8_t *new_code = eight;
    const size_t length = SPAN(eight, eight_end);
    exuvia_rewrite *rewrite;
    uint8_t *bytes;
    exuvia_check(exuvia_rewrite_begin(cache, address, length, &rewrite, &bytes));
    memcpy(bytes, new_code, length);
    exuvia_check(exuvia_rewrite_end(rewrite));
    EXPECT(call() == 8);

    retire_and_expect_frees(0);
    exuvia_check(exuvia_pin_free(pin));
    EXPECT(freed(cache) == 1);
}

static uint64_t resolver(void) { return 0; }

static void late_linking(void) {
    exuvia_entry *callee = entry_of(cache);
    publish(cache, callee, region_with(cache, seven, seven_end));
    exuvia_region *region = region_with(cache, jump, jump_end);
    const size_t call_offset = 0, veneer_offset = 8;

    exuvia_site_patch patch = {.target.host = (uintptr_t)resolver};
    exuvia_check(exuvia_region_call_site(region, call_offset, veneer_offset, patch.target, &patch.site));
    exuvia_check(exuvia_publish(cache, entry, region));

    patch.target = (exuvia_target){.entry = callee};
    exuvia_check(exuvia_patch(cache, &patch, 1, NULL, 0));
    EXPECT(call() == 7);
    exuvia_check(exuvia_entry_free(callee));
    retire_and_expect_frees(2);
}

// Breaks the assumption of the body that calls it.
static uint64_t store_global(void) {
    exuvia_check(exuvia_entry_invalidate(entry, NULL));
    return 3;
}

static uint64_t interpret_from(uint64_t bytecode_offset, uint64_t result) { return bytecode_offset + result; }

static void finish_frame(void *data, const exuvia_landed_frame *frame) {
    (void)data;
    frame->integers[0] = interpret_from(frame->landed.site.data, frame->integers[0]);
}

static void deoptimising(void) {
    exuvia_region *region = region_with(cache, calling, calling_end);
    const size_t exit_offset = 32, return_offset = SPAN(calling, calling_return), bytecode_offset = 40;
    exuvia_check(exuvia_region_write_exit(region, exit_offset, (uintptr_t)store_global, 0));

    const exuvia_landing_site site = {return_offset, bytecode_offset};
    const exuvia_landing landing = {.handler = finish_frame, .sites = &site, .site_count = 1};
    exuvia_check(exuvia_region_set_landing(region, &landing));
    publish(cache, entry, region);
    EXPECT(call() == 43);
}

static uintptr_t forward(uintptr_t object) { return object + 0x1000; }

static bool move_roots(void *scan, uint64_t stack_id, const exuvia_root *roots, size_t count) {
    (void)stack_id;
    for (size_t i = 0; i < count; i++) exuvia_check(exuvia_scan_set(scan, &roots[i], forward(roots[i].value)));
    return false; // Visit this stack again only if it runs.
}

static void collect(void *collector) {
    const exuvia_range nursery = {0x1000, 0x2000};
    exuvia_scan_options options;
    exuvia_scan *scan;
    exuvia_check(exuvia_scan_options_init(&options, sizeof options));
    options.heap = &nursery, options.heap_count = 1;
    options.precise = options.stop = true;
    exuvia_check(exuvia_scan_new(collector, &options, &scan));
    exuvia_check(exuvia_scan_visit(scan, move_roots, scan));
    exuvia_check(exuvia_scan_free(scan));
}

static void collect_under_a_root(void *collector) {
    exuvia_anchor anchor;
    uintptr_t references[] = {0x1008};
    exuvia_check(exuvia_anchor_roots(&anchor, references, 1));
    exuvia_check(exuvia_blocking(collect, collector));
    exuvia_check(exuvia_anchor_pop(&anchor));
    EXPECT(references[0] == 0x2008);
}

static void collecting(void) {
    exuvia_collector *collector;
    exuvia_check(exuvia_collector_new(cache, &collector));
    exuvia_check(exuvia_attach(cache, collect_under_a_root, collector));
    exuvia_check(exuvia_collector_free(collector));
}

// Last, since it would make later cycles look for threads, which an emulator does not allow.
static void handing_over(void) {
    const size_t size = 64 << 10;
    void *table = calloc(1, size), *memory = calloc(1, size);
    exuvia_check(exuvia_free_later(cache, table, size, free, table));
    EXPECT(exuvia_lookup(cache, (uintptr_t)table, NULL));

    exuvia_check(exuvia_add_fiber_stack(cache, memory, size));
    // The fiber runs, and ends.
    exuvia_check(exuvia_remove_fiber_stack(cache, memory));
    free(memory);
}

int main(void) {
    make_cache();
    data_and_pins();
    late_linking();
    deoptimising();
    collecting();
    handing_over();
    exuvia_check(exuvia_entry_free(entry));
    exuvia_check(exuvia_cache_free(cache));
}
