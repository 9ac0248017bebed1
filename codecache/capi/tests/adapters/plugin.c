// The library that reload.c loads.

volatile long version;

long work(void (*pause)(void *data, long version), void *data) {
    pause(data, version);
    return version;
}
