// The library that the example reloads. Each copy has a `version` of its own.

long version;

// Gives its version from both before and after the pause, or -1 if they differ.
long work(void (*pause)(void *), void *context) {
    long before = version;
    pause(context);
    return version == before ? before : -1;
}
