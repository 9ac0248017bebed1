// Exuvia: a JIT code cache that frees single functions while threads and fibers are parked inside them.
// Begin with exuvia_allocator.h, which is all that most programs need, and which this file includes.
// docs/c.md is the manual. This file is made from codecache/capi/src by that package's tests.
//
// Unless a function says otherwise:
//
// - It gives EXUVIA_OK, or a status that exuvia_last_error explains. After EXUVIA_BAD_HANDLE it has changed nothing.
// - Any thread may call it, attached or not, and several may at once. No signal handler may.
// - It is no cancellation point, and unless it fails it leaves errno, or on Windows the last error, as it was.
// - It borrows its arguments until it returns. Strings are UTF-8. A list of no items may be null.
// - A result that you do not want may be null, unless it is a new handle. That is null after a failure.
// - A new handle is yours. Free it once, on any thread, while no other call is using it. Freeing null does nothing.
// - No exception or longjmp leaves a callback. The thread may exit or be cancelled only in that of exuvia_attach.
//
// A handle is a number, not an address: a null, stale or mistaken one gives EXUVIA_BAD_HANDLE.

#ifndef EXUVIA_H
#define EXUVIA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "exuvia_allocator.h"

#ifdef __cplusplus
extern "C" {
#endif

@DECLARATIONS@
// ==== With no call into the library.

// Reads a cell as machine code does. Call what it gives as you would the result of exuvia_entry_load, which also checks
// the thread and revives a cold body.
static inline uintptr_t exuvia_cell_load(const uintptr_t *cell) {
#ifdef __GNUC__
    return __atomic_load_n(cell, __ATOMIC_ACQUIRE);
#else
    return *(const volatile uintptr_t *)cell;
#endif
}

#ifdef __cplusplus
}
#endif

#endif
