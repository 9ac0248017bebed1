// What llvm.cpp links, as two objects: this with -DCALLER, which calls this without.

#include <stdexcept>
#include <string>

extern "C" {

// Both lie in the host, more than 2 GiB away.
long host_twice(long value);
extern long host_zero;

long halve(long value);

#ifdef CALLER

long version;

namespace {

struct Thrown {
    long value;
};

struct Guard {
    explicit Guard(long &cleanups) : count(cleanups) {}
    ~Guard() { count++; }
    long &count;
};

// It throws after the pause, by when it may have been removed.
__attribute__((noinline)) void pause_and_throw(void (*pause)(void *, long), void *data, long &cleanups) {
    const Guard guard(cleanups);
    pause(data, version);
    throw Thrown{host_twice(version) + host_zero};
}

} // namespace

long work(void (*pause)(void *, long), void *data) {
    long cleanups = 0;
    try {
        pause_and_throw(pause, data, cleanups);
    } catch (const Thrown &thrown) {
        // No frame has been in the other object until now.
        throw std::runtime_error(std::to_string(halve(thrown.value) * cleanups));
    }
    return 0;
}

#else

long divisor = 2;

long halve(long value) { return value / divisor; }

#endif
}
