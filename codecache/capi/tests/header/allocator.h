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

@DECLARATIONS@
#ifdef __cplusplus
}
#endif

#endif
