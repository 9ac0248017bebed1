// Patterns are replaced under threads, under fibers that are parked in callouts, and in forked children.

#define PCRE2_CODE_UNIT_WIDTH 8

#include "replacing.h"

#include <exuvia_pcre2.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHILDREN = 2, INHERITED = 7 };

static PCRE2_UCHAR text[LAST_VERSION];
static pcre2_compile_context *counting;
static atomic_long blocks;
static bool is_in_the_cache;

static void *count_malloc(size_t size, void *unused) {
    (void)unused;
    atomic_fetch_add(&blocks, 1);
    return malloc(size);
}

static void count_free(void *block, void *unused) {
    (void)unused;
    atomic_fetch_sub(&blocks, block != NULL);
    free(block);
}

static pcre2_code *compile(const char *pattern) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &error, &offset, counting);
    EXPECT(code && pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0);
    return code;
}

// It matches as many letters as its version. The machine code reads the class from the pattern's data.
static void *make(long version) {
    char pattern[64];
    EXPECT(snprintf(pattern, sizeof pattern, "^(?C'%ld')(?<letters>[acegikmoq]{%ld})", version, version) > 0);
    return compile(pattern);
}

typedef struct {
    pause_fn pause;
    void *data;
} pausing;

static int callout(pcre2_callout_block *block, void *data) {
    const pausing *self = data;
    self->pause(self->data, strtol((const char *)block->callout_string, NULL, 10));
    return 0;
}

static long call(void *code, pause_fn pause, void *data) {
    pausing self = {pause, data};
    PCRE2_SIZE length = 0;
    pcre2_match_data *match = pcre2_match_data_create(2, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    pcre2_set_callout(context, callout, &self);
    EXPECT(pcre2_match(code, text, sizeof text, 0, 0, match, context) == 2);
    // This reads the pattern's names, by way of the match data.
    EXPECT(pcre2_substring_length_byname(match, (PCRE2_SPTR) "letters", &length) == 0);
    exuvia_keep_alive(code);
    pcre2_match_context_free(context);
    pcre2_match_data_free(match);
    return (long)length;
}

static void discard(void *code, long version) {
    (void)version;
    OK(exuvia_pcre2_code_free(code));
}

static void discard_at_once(void *code, long version) {
    (void)version;
    pcre2_code_free(code);
}

static void go_on(void *data, long version) { (void)data, (void)version; }

static pcre2_code *inherited;

static void make_inherited(void) {
    exuvia_stats stats;
    inherited = make(INHERITED);
    OK(exuvia_cache_stats(default_cache(), &stats, sizeof stats));
    EXPECT((stats.used_bytes > 0) == is_in_the_cache);
}

static void use_and_free_inherited(void) {
    EXPECT(call(inherited, go_on, NULL) == INHERITED);
    OK(exuvia_pcre2_code_free(inherited));
    EXPECT(exuvia_pcre2_code_free(inherited) == EXUVIA_BAD_ARGUMENT);
    OK(exuvia_pcre2_code_free(NULL));
}

// These have far more code than data, so the cache fills before the patterns that wait make a cycle due.
static void full_cache_frees_the_code_of_waiting_patterns(void) {
    exuvia_stats stats;
    OK(exuvia_cache_stats(default_cache(), &stats, sizeof stats));
    for (size_t total = 0; total < 3 * (stats.code.end - stats.code.start);) {
        size_t size = 0;
        pcre2_code *code = compile("(*UTF)(*UCP)\\X+?\\b\\R*\\w+?\\h*\\X{2,5}\\B\\d*?\\s+\\X");
        EXPECT(pcre2_pattern_info(code, PCRE2_INFO_JITSIZE, &size) == 0 && size > 0);
        total += size;
        OK(exuvia_pcre2_code_free(code));
    }
}

int main(int count, char **arguments) {
    exuvia_config config;
    exuvia_cache *cache = NULL;
    OK(exuvia_config_init(&config, sizeof config));
    config.capacity = 1 << 20;
    OK(exuvia_default_cache(&config, &cache));
    const subject patterns = {cache, make, call, is_control(count, arguments) ? discard_at_once : discard};
    is_in_the_cache = count == 2 && strcmp(arguments[1], "in-the-cache") == 0;
    memset(text, 'a', sizeof text);
    counting = pcre2_compile_context_create(pcre2_general_context_create(count_malloc, count_free, NULL));
    const long contexts = atomic_load(&blocks);

    // As a server does: compile, and then fork the workers. Each frees its copy, and the parent's must stay.
    elsewhere(make_inherited);
    bool is_child = false;
    for (int i = 0; i < CHILDREN && !is_child && !is_control(count, arguments); i++) is_child = fork() == 0;
    for (int i = 0, status = 0; i < CHILDREN && !is_child && !is_control(count, arguments); i++) {
        EXPECT(wait(&status) > 0 && status == 0);
    }
    elsewhere(use_and_free_inherited);
    replace_while_running(&patterns, count, arguments);
    elsewhere(full_cache_frees_the_code_of_waiting_patterns);
    EXPECT(reclaim_all(cache) == 0 && atomic_load(&blocks) == contexts);
}
