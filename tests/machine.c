// Says what an aarch64 machine really does, for .ci/aarch64-kernel to compare with what it has asked for.

#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

// A signature may be zero by chance, so this looks at many frames. The compiler strips the address that it gives.
__attribute__((noinline)) static bool signs(int frames) {
    void *const volatile *record = __builtin_frame_address(0);
    return (frames > 1 && signs(frames - 1)) | (record[1] != __builtin_return_address(0));
}

int main(void) { printf("%ld-byte pages, %s return addresses\n", sysconf(_SC_PAGESIZE), signs(32) ? "signed" : "plain"); }
