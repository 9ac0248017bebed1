// Compiles a function, calls it and frees it.

#include <err.h>
#include <exuvia_allocator.h>
#include <stdio.h>

#define CHECK(call) if ((call) != EXUVIA_OK) errx(1, "%s", exuvia_last_error())

#ifdef __x86_64__
static const uint8_t code[] = {0xb8, 42, 0, 0, 0, 0xc3}; // mov eax, 42; ret
#else
static const uint8_t code[] = {0x40, 0x05, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6}; // mov w0, 42; ret
#endif

int main(void) {
    exuvia_cache *cache;
    uintptr_t function;
    CHECK(exuvia_cache_new(NULL, &cache));
    CHECK(exuvia_add(cache, code, sizeof code, &function));

    const int answer = ((int (*)(void))function)();
    CHECK(exuvia_free(cache, function));
    CHECK(exuvia_cache_free(cache));
    printf("the answer is %d\n", answer);
    return answer != 42;
}
