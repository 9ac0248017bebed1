// Exuvia's allocator: executable memory in which a function can be freed at any time, even while it is running.
// exuvia.h includes this file, and has the rest of the API. Begin with docs/tutorial-c.md.
//
//     exuvia_check(exuvia_add(exuvia_default(), code, length, &function));
//     int answer = ((int (*)(void))function)();
//     exuvia_check(exuvia_free(exuvia_default(), function));
//
// You have three duties. Free a function only once no thread can newly read its address, and have a thread that has read it
// make the call before it next sleeps, does input or output, or switches fibers. Add each fiber's stack before the code runs
// on it. Keep a cache of your own until the last call has returned.
//
// Any thread may call these functions. Each gives EXUVIA_OK, or a status that exuvia_last_error explains, and a result that
// you do not want may be null. This file is made from codecache/capi/src by that package's tests.

#ifndef EXUVIA_ALLOCATOR_H
#define EXUVIA_ALLOCATOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// An ignored status gets a warning, which a cast to void silences.
#if defined(__clang__)
#define EXUVIA_CHECKED_ENUM typedef enum __attribute__((__warn_unused_result__))
#elif defined(__GNUC__) && __GNUC__ >= 10
#define EXUVIA_CHECKED_ENUM __extension__ typedef enum [[__nodiscard__]]
#elif defined(_MSVC_LANG) && _MSVC_LANG >= 201703L
#define EXUVIA_CHECKED_ENUM typedef enum [[nodiscard]]
#else
#define EXUVIA_CHECKED_ENUM typedef enum
#endif

// The cache keeps only the address of `memory`, so gcc need not warn that its bytes have no values yet.
#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__)
#define EXUVIA_MEMORY_IS_NOT_READ __attribute__((__access__(__none__, 2)))
#else
#define EXUVIA_MEMORY_IS_NOT_READ
#endif

// Settings, which exuvia.h defines.
typedef struct exuvia_config exuvia_config;

// A later version may add more.
EXUVIA_CHECKED_ENUM {
    EXUVIA_OK = 0,
    // A handle is null, has been freed, or is of another kind.
    EXUVIA_BAD_HANDLE = 1,
    // Another argument is null, out of range or of another cache.
    EXUVIA_BAD_ARGUMENT = 2,
    // The call cannot be made now, or by this thread.
    EXUVIA_BAD_STATE = 3,
    // There is no room for the code, its pads, a stack or a handle.
    EXUVIA_FULL = 4,
    // The body has been freed or invalidated.
    EXUVIA_FREED = 5,
    // A thread could not be examined by the deadline, or left a scan open. Nothing was freed.
    EXUVIA_TIMED_OUT = 6,
    // The cache or region belongs to this process's parent.
    EXUVIA_FORKED = 7,
    // A system call failed, or the unwinder cannot take an .eh_frame.
    EXUVIA_SYSTEM = 8,
    // A bug in Exuvia. The cache should not be used again.
    EXUVIA_INTERNAL = 9,
} exuvia_status;

// Why this thread's last failed call failed. It is never null, and is good until the next failure on this thread:
// a fiber reads it before it switches.
const char *exuvia_last_error(void);

// Prints exuvia_last_error and aborts, unless `status` is EXUVIA_OK.
void exuvia_check(exuvia_status status);

// A bounded store of machine code.
typedef struct exuvia_cache exuvia_cache;

// The process's default cache, which is made when it is first needed and is never freed. It aborts if the system refuses
// the memory; exuvia_default_cache gives a status instead.
exuvia_cache *exuvia_default(void);

// Makes a cache. `config` may be null for the defaults, and is not kept.
exuvia_status exuvia_cache_new(const exuvia_config *config, exuvia_cache **cache);

// Frees the handle. The code is unmapped once every other handle that was made from it has been freed too, and every
// attached thread has left it.
exuvia_status exuvia_cache_free(exuvia_cache *cache);

// Copies in `length` bytes of code that work at any multiple of 16, and gives the address to cast to a function pointer.
// It is exuvia_allocate and exuvia_finish in one.
exuvia_status exuvia_add(exuvia_cache *cache,
                         const void *code,
                         size_t length,
                         uintptr_t *function);

// Room for one body, at its final address.
typedef struct exuvia_region exuvia_region;

// Makes room for `length` bytes of code. Write them at `bytes`, assembled to run at `address`. This may first free
// functions that nothing uses any more, and gives EXUVIA_FULL if there is still no room.
exuvia_status exuvia_allocate(exuvia_cache *cache,
                              size_t length,
                              exuvia_region **region,
                              uint8_t **bytes,
                              uintptr_t *address);

// Makes the code callable, on every thread, and gives the address to cast to a function pointer. It frees the region's
// handle, even if it fails.
exuvia_status exuvia_finish(exuvia_region *region, uintptr_t *function);

// Gives back the room of a region that will not be finished or published.
exuvia_status exuvia_region_free(exuvia_region *region);

// Frees the function that exuvia_add or exuvia_finish gave, or does nothing with zero. Calls that are under way go on: the memory is
// reused only once no thread or fiber is in it, or can return to it.
exuvia_status exuvia_free(exuvia_cache *cache,
                          uintptr_t function);

// Says that the `size` bytes at `memory`, its lowest address, are a fiber's stack. They are private to the
// process, and may include guard pages. The fiber's switches need no call.
exuvia_status exuvia_add_fiber_stack(exuvia_cache *cache, const void *memory, size_t size) EXUVIA_MEMORY_IS_NOT_READ;

// Undoes exuvia_add_fiber_stack. Call it once the fiber will not run again, and before freeing the memory.
exuvia_status exuvia_remove_fiber_stack(exuvia_cache *cache, const void *memory) EXUVIA_MEMORY_IS_NOT_READ;

#ifdef __cplusplus
}
#endif

#endif
