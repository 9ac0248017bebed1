// Symbols, observers and the tools. It writes into the current directory. A debugger can stop at `in_the_body`.

#include "support.h"

#include <unistd.h>

static const exuvia_line lines[] = {{0, 41}, {4, 42}};
static const exuvia_symbol symbol = {"compiled_from_c", "guest.src", lines, COUNT(lines), NULL, 0, NULL, 0};

static struct {
    int installs, frees, sweeps, pauses, symbols;
} heard;

static void check_symbol(void *counter, const exuvia_symbol *found) {
    if (!found) return;
    EXPECT(!strcmp(found->name, symbol.name) && !strcmp(found->file, symbol.file));
    EXPECT(found->line_count == COUNT(lines) && !memcmp(found->lines, lines, sizeof lines));
    count(counter);
}

static void on_install(void *data, const exuvia_location *location, const exuvia_symbol *found) {
    EXPECT(data == &heard && location->tag == 5);
    check_symbol(&heard.installs, found);
}

static void on_free(void *data, const exuvia_location *location, const exuvia_symbol *found) {
    EXPECT(data == &heard && !memcmp((const void *)location->start, host, location->length));
    check_symbol(&heard.frees, found);
}

static void on_phase(void *data, uint64_t cycle, exuvia_phase phase, uint64_t nanoseconds) {
    (void)data, (void)nanoseconds;
    heard.sweeps += phase == EXUVIA_PHASE_SWEEP && cycle == 1;
}

static void on_pause(void *data, uint64_t thread, exuvia_pause pause, uint64_t nanoseconds) {
    (void)data, (void)thread;
    heard.pauses += pause == EXUVIA_PAUSE_SPACE && nanoseconds > 0;
}

NOINLINE static void in_the_body(void *counter) { count(counter); }

static bool file_has(const char *path, const char *text) {
    static char bytes[1 << 16];
    FILE *file = fopen(path, "rb");
    EXPECT(file);
    const size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    return memmem(bytes, length, text, strlen(text)) != NULL;
}

int main(void) {
    exuvia_config config = defaults(EXUVIA_WALKER_PRECISE);
    config.gdb = true, config.jitdump_directory = ".", config.trace_path = "trace.json", config.threshold = 1;
    config.data = &heard, config.on_install = on_install, config.on_free = on_free;
    config.on_phase = on_phase, config.on_pause = on_pause;
    exuvia_cache *cache = cache_of(config);
    exuvia_entry *entry = entry_of(cache);

    exuvia_region *region;
    uint8_t *bytes;
    uintptr_t start;
    OK(exuvia_reserve(cache, 4096, 16, &region));
    OK(exuvia_region_bytes(region, &bytes));
    memcpy(bytes, host, SPAN(host, host_end));
    OK(exuvia_region_truncate(region, SPAN(host, host_end)));
    OK(exuvia_region_describe(region, &symbol));
    OK(exuvia_region_tag(region, 5));
    OK(exuvia_region_body(region, NULL, &start));
    const exuvia_body body = publish(cache, entry, region);
    OK(exuvia_tools_flush(cache));

    exuvia_location location;
    EXPECT(exuvia_lookup(cache, start + 4, &location) && location.body.serial == body.serial);
    EXPECT(location.start == start && location.length == SPAN(host, host_end) && !exuvia_lookup(cache, 1, &location));
    OK(exuvia_find_symbol(cache, body, check_symbol, &heard.symbols));

    exuvia_scope scope;
    int calls = 0;
    OK(exuvia_enter(cache, &scope));
    EXPECT(call_through(entry, in_the_body, &calls, 7) == 7 && calls == 1);
    OK(exuvia_entry_free(entry));
    OK(exuvia_reserve(cache, 1, 1, &region)); // runs the cycle that is due
    OK(exuvia_region_free(region));
    OK(exuvia_leave(&scope));
    OK(exuvia_find_symbol(cache, body, check_symbol, &heard.symbols));
    EXPECT(heard.installs == 1 && heard.frees == 1 && heard.sweeps == 1 && heard.pauses == 1 && heard.symbols == 1);

    char jitdump[40];
    snprintf(jitdump, sizeof jitdump, "jit-%d.dump", (int)getpid());
    OK(exuvia_trace_finish(cache));
    EXPECT(file_has(jitdump, symbol.name) && file_has("trace.json", symbol.name));
    OK(exuvia_cache_free(cache));
}
