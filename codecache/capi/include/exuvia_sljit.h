// Makes sljit, and so PCRE2's JIT, keep its code in the default cache. sljit_free_code is then safe while threads and fibers
// are in the code. Compile sljit with `-include exuvia_sljit.h`, and link Exuvia. docs/adapters.md is the manual.
//
// The code is never writable at the address where it runs, but sljit_set_const and sljit_set_jump_addr work as before.
//
// - A jump or call from one function to another keeps nothing alive, so free the target only once the caller can no longer
//   be running.
// - sljit has no way to report a failure to free or to rewrite, so a second free aborts with a message.

#ifndef EXUVIA_SLJIT_H
#define EXUVIA_SLJIT_H

// No more than this: a build system's probes declare the functions of <stdlib.h> and <string.h> with other types.
#include "exuvia.h"

// With these two, sljit has no allocator of its own, and writes at one address the code that runs at another.
#define SLJIT_EXECUTABLE_ALLOCATOR 0
#define SLJIT_PROT_EXECUTABLE_ALLOCATOR 1

#define SLJIT_MALLOC_EXEC(size, data) exuvia_sljit_allocate(size)
#define SLJIT_FREE_EXEC(code, data) exuvia_sljit_free((uintptr_t)(code))
#define SLJIT_EXEC_OFFSET(bytes) exuvia_sljit_thread()->offset
#define SLJIT_UPDATE_WX_FLAGS(from, to, executable) \
    ((executable) ? exuvia_sljit_end_write : exuvia_sljit_begin_write)((uintptr_t)(from), (uintptr_t)(to))

// What a thread is writing. sljit begins and ends each write within one call.
typedef struct {
    exuvia_region *region;
    exuvia_rewrite *rewrite;
    // From where the code is written to where it runs.
    intptr_t offset;
} exuvia_sljit_writing;

static inline exuvia_sljit_writing *exuvia_sljit_thread(void) {
    static __thread exuvia_sljit_writing writing;
    return &writing;
}

// sljit takes no error from most of these steps, and to go on would run code that is not there. So they abort.
static inline void exuvia_sljit_finish(void) {
    exuvia_sljit_writing *writing = exuvia_sljit_thread();
    exuvia_region *region = writing->region;
    writing->region = NULL;
    if (region) exuvia_check(exuvia_finish(region, NULL));
}

static inline void *exuvia_sljit_allocate(size_t size) {
    exuvia_cache *cache = NULL;
    exuvia_region *region = NULL;
    uint8_t *bytes = NULL;
    uintptr_t address = 0;
    // A program may use the macros as a plain allocator, and never say that it has written.
    exuvia_sljit_finish();
    if (exuvia_default_cache(NULL, &cache) != EXUVIA_OK) return NULL;
    exuvia_status status = exuvia_allocate(cache, size, &region, &bytes, &address);
    // The cycle that found no room may have released patterns, whose code only the next one frees.
    if (status == EXUVIA_FULL) status = exuvia_allocate(cache, size, &region, &bytes, &address);
    if (status != EXUVIA_OK) return NULL;
    exuvia_sljit_thread()->region = region;
    exuvia_sljit_thread()->offset = (intptr_t)(address - (uintptr_t)bytes);
    return bytes;
}

static inline void exuvia_sljit_free(uintptr_t code) {
    // PCRE2 tries the allocator by freeing a block that it has not written.
    exuvia_sljit_finish();
    exuvia_check(exuvia_free(exuvia_default(), code));
}

static inline void exuvia_sljit_begin_write(uintptr_t from, uintptr_t to) {
    exuvia_sljit_finish();
    exuvia_check(exuvia_rewrite_begin(exuvia_default(), from, to - from, &exuvia_sljit_thread()->rewrite, NULL));
}

// Ends the change of a constant or a jump, or else the writing of new code.
static inline void exuvia_sljit_end_write(uintptr_t from, uintptr_t to) {
    exuvia_sljit_writing *writing = exuvia_sljit_thread();
    exuvia_rewrite *rewrite = writing->rewrite;
    writing->rewrite = NULL;
    if (rewrite) {
        exuvia_check(exuvia_rewrite_end(rewrite));
    } else if (writing->region) {
        exuvia_check(exuvia_region_truncate(writing->region, to - from));
        exuvia_sljit_finish();
    }
}

#endif
