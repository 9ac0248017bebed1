// The test that every adapter takes: code is replaced and freed while threads and fibers are inside it.
//
// The code is replaced 1,000 times while two threads call it and 16 fibers are parked inside it, and every version must be
// freed in the end. Two controls free the code in the project's own way, and must crash or get a wrong result. .ci/adapters
// also has PCRE2 pass its own tests.

#ifndef REPLACING_H
#define REPLACING_H

#include <exuvia.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) EXPECT((call) == EXUVIA_OK)

__attribute__((noreturn)) void fail(const char *file, int line, const char *what);

// Called from inside the code, with the version that the code says it is. It may wait, or park its fiber.
typedef void (*pause_fn)(void *data, long version);

typedef struct {
    exuvia_cache *cache;
    // Compiles a version, from 1 up, and gives what callers load.
    void *(*make)(long version);
    // Runs code that calls `pause(data, its version)`, and then gives its version again.
    long (*call)(void *made, pause_fn pause, void *data);
    // Frees it: through the adapter, or in a control as the project itself does.
    void (*discard)(void *made, long version);
} subject;

// How many versions are made under load. No version is higher than LAST_VERSION.
enum { REPLACEMENTS = 1000, LAST_VERSION = 1100 };

// Whether the arguments ask for a control: `control fiber` or `control thread`.
bool is_control(int count, char **arguments);

// Runs that control, which says "resuming" and should then crash. Or else it runs the whole test, which ends with every
// version freed.
void replace_while_running(const subject *tested, int count, char **arguments);

// Runs `work` on a thread whose stack goes with it, so that no stale copy of an address is left.
void elsewhere(void (*work)(void));

// Runs cycles until one frees nothing, and gives how many retired bodies remain.
uint64_t reclaim_all(exuvia_cache *cache);

exuvia_cache *default_cache(void);

#ifdef __cplusplus
}
#endif

#endif
