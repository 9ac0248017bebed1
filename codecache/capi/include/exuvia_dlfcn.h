// Closes a shared library while threads and fibers may be inside it. It is for Linux, and needs _GNU_SOURCE to be defined
// before the first system header. docs/adapters.md is the manual.
//
// - Load each version from a file with a name of its own. While the old copy is open, dlopen gives that copy again for the
//   same name.
// - If the library alone needs another one, open that one yourself and keep it open. Otherwise the two are unloaded
//   together, and a tail call can leave a thread in the second with no frame in the first.

#ifndef EXUVIA_DLFCN_H
#define EXUVIA_DLFCN_H

#ifndef _GNU_SOURCE
#error "exuvia_dlfcn.h needs _GNU_SOURCE"
#endif

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include "exuvia.h"

typedef struct {
    // The library's dynamic section, by which it is known: its name and its base need not be unique.
    uintptr_t dynamic;
    exuvia_range memory;
} exuvia_dl_search;

static inline int exuvia_dl_visit(struct dl_phdr_info *object, size_t size, void *data) {
    exuvia_dl_search *search = (exuvia_dl_search *)data;
    exuvia_range memory = {UINTPTR_MAX, 0};
    (void)size;
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD) continue;
        if (start < memory.start) memory.start = start;
        if (start + segment->p_memsz > memory.end) memory.end = start + segment->p_memsz;
    }
    if (search->dynamic < memory.start || search->dynamic >= memory.end) return 0;
    search->memory = memory;
    return 1;
}

static inline void exuvia_dl_release(void *library) { (void)dlclose(library); }

// The library was opened twice, and its other reference has been handed over. That one can stand for both, since a pinned
// range is released only by a cycle that begins after the pin has gone.
static inline exuvia_status exuvia_dl_merge(exuvia_cache *cache, void *library, exuvia_range memory) {
    exuvia_location waiting;
    exuvia_pin *pin = NULL;
    const bool is_waiting = exuvia_lookup(cache, memory.start + 1, &waiting) && waiting.start == memory.start &&
                            waiting.length == memory.end - memory.start;
    const exuvia_status status = is_waiting ? exuvia_pin_new(cache, waiting.body, &pin) : EXUVIA_BAD_ARGUMENT;
    if (status != EXUVIA_OK) return status;
    exuvia_dl_release(library);
    return exuvia_pin_free(pin);
}

// In place of dlclose, once no thread can newly read an address in the library. The default cache calls dlclose when no
// thread or fiber is in the library, can return to it, or has a pointer into it. After a failure it is still open.
static inline exuvia_status exuvia_dlclose(void *library) {
    enum { TRIES = 1000 };
    exuvia_cache *cache = NULL;
    struct link_map *map = NULL;
    exuvia_dl_search search = {0, {0, 0}};
    exuvia_status status = exuvia_default_cache(NULL, &cache);
    if (status != EXUVIA_OK) return status;
    // With no library the range stays empty, which is refused.
    if (library && dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) == 0) {
        search.dynamic = (uintptr_t)map->l_ld;
        (void)dl_iterate_phdr(exuvia_dl_visit, &search);
    }
    // Both ways fail while another thread is in the middle of handing the library over, or of releasing it.
    for (int tries = 0; tries < TRIES; tries++) {
        const exuvia_range memory = search.memory;
        status = exuvia_free_later(cache, (const void *)memory.start, memory.end - memory.start, exuvia_dl_release, library);
        if (status != EXUVIA_BAD_ARGUMENT || memory.end == 0) break;
        status = exuvia_dl_merge(cache, library, memory);
        if (status == EXUVIA_OK) break;
        (void)sched_yield();
    }
    return status;
}

#endif
