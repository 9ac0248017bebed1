// Frees a PCRE2 pattern while threads and fibers may be matching with it. Define PCRE2_CODE_UNIT_WIDTH first, as for
// <pcre2.h>. It works with any build of PCRE2, and with exuvia_sljit.h or without. docs/adapters.md is the manual.
//
// - Match data points at its pattern from the heap, where the cache does not look. So after the last pcre2_substring_
//   function, or the last use of a mark's name, pass the pattern to exuvia_keep_alive.
// - Any thread may be the one that frees a pattern, so a custom allocator must allow that.
// - PCRE2 counts the users of a deserialized set's tables without a lock. So do not copy one such pattern while another of
//   its set is waiting to be freed.
//
// To have the machine code in the cache's memory too, which is bounded and of which each forked child has a copy, build
// PCRE2 with the adapter for sljit. This is one command:
//
//     cmake -S pcre2 -B build -DPCRE2_SUPPORT_JIT=ON
//         -DCMAKE_C_FLAGS="-O2 $(pkg-config --cflags exuvia) -include exuvia_sljit.h"
//         -DCMAKE_C_STANDARD_LIBRARIES="$(pkg-config --libs exuvia)"

#ifndef EXUVIA_PCRE2_H
#define EXUVIA_PCRE2_H

#include <pcre2.h>

#include "exuvia.h"

static inline void exuvia_pcre2_release(void *code) { pcre2_code_free((pcre2_code *)code); }

// In place of pcre2_code_free, once no thread can newly read the pointer. A match keeps a pointer to its pattern until it
// returns, and so keeps the pattern's data and its machine code. After a failure the pattern has not been freed.
static inline exuvia_status exuvia_pcre2_code_free(pcre2_code *code) {
    exuvia_cache *cache = NULL;
    size_t size = 0;
    if (!code) return EXUVIA_OK;
    const exuvia_status status = exuvia_default_cache(NULL, &cache);
    if (status != EXUVIA_OK) return status;
    // If that is no pattern, the size stays zero, which is refused.
    (void)pcre2_pattern_info(code, PCRE2_INFO_SIZE, &size);
    return exuvia_free_later(cache, code, size, exuvia_pcre2_release, code);
}

#endif
