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
// - No exception or longjmp leaves a callback. The thread may exit or be cancelled only in those of exuvia_attach,
//   exuvia_blocking and exuvia_holding.
// - A request to cancel the thread waits while the cache calls an observer, a visitor or a destructor of yours.
// - It may be called from the destructor of a thread-specific key.
//
// A handle is a number, not an address: a null, stale or mistaken one gives EXUVIA_BAD_HANDLE. No Rust panic reaches you.
//
// If you copy this header, copy exuvia_allocator.h and the private exuvia_inline.h too. In an executable for Linux, the
// latter makes calls through entries and safepoints inline. Code that is built with -fPIC calls the library instead. A
// shared library of yours that links libexuvia.a exports this API, and nothing of Rust's.
//
// The cache finds the locals that AddressSanitizer moves to its fake stacks. ThreadSanitizer cannot see what machine code
// loads. So suppose that your code reaches a new body through a cell or a direct call, and that body calls back into C.
// Call any function of the library there, such as exuvia_lookup, before you read the body's data, or ThreadSanitizer will
// report a race. Nor does it check the reads and writes of the function that releases a body's data, since it cannot see
// that the threads which used that data have finished.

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
#ifdef __cplusplus
}
#endif

#include "exuvia_inline.h"

#ifdef __cplusplus
extern "C" {
#endif

// ==== The two halves of a call that asks nothing.

// Opens a call of the entry's current body. Call its address from this function, unless that is zero, and then end it.
#ifdef __GNUC__
__attribute__((always_inline)) static inline exuvia_call exuvia_call_begin(exuvia_entry *entry) {
#ifdef EXUVIA_INLINES
    return exuvia_inline_call_begin(entry, __builtin_frame_address(0));
#else
    return exuvia_call_begin_at(entry, __builtin_frame_address(0));
#endif
}
#else
static inline exuvia_call exuvia_call_begin(exuvia_entry *entry) { return exuvia_call_begin_at(entry, NULL); }
#endif

// Ends the call, on any thread. One that is never ended, as after a longjmp, keeps its code until the thread exits on whose
// own stack it began. It may still be ended after that.
static inline void exuvia_call_end(exuvia_call call) {
#if defined(__GNUC__) && !defined(EXUVIA_IS_SANITIZED)
    if (call.opaque) __atomic_store_n(call.opaque, 0, __ATOMIC_RELEASE);
#else
    exuvia_call_finish(call);
#endif
}

// Makes the compiler keep `pointer` in a register or on the stack until here, so that what it points into is not released
// before. Use it after the last access that reaches such memory by way of the heap.
static inline void exuvia_keep_alive(const void *pointer) {
#ifdef __GNUC__
    __asm__ __volatile__("" : : "r"(pointer) : "memory");
#else
    const void *volatile kept = pointer;
    (void)kept;
#endif
}

#ifdef __cplusplus
}
#endif

#endif
