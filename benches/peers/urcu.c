// The call of guards.c, under a read-side critical section of liburcu's `memb` flavour.
// Usage: urcu PLACE TIMES

// This makes its functions inline, which is their fastest form.
#define _LGPL_SOURCE
#include <urcu/urcu-memb.h>

#include "guards.h"

static void returns(void) {}

static void (*function)(void) = returns;

static long call(long times) {
    long calls = 0;
    urcu_memb_register_thread();
    while (times-- > 0) {
        urcu_memb_read_lock();
        void (*const body)(void) = rcu_dereference(function);
        if (body) body(), calls++;
        urcu_memb_read_unlock();
    }
    urcu_memb_unregister_thread();
    return calls;
}

int main(int count, char **arguments) {
    return count == 3 ? measure(call, arguments[1], strtol(arguments[2], NULL, 10)) : (fputs("usage: urcu PLACE TIMES\n", stderr), 2);
}
