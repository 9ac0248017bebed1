// Compiles a function, calls it and frees it.

#include <exuvia_allocator.h>
#include <stdio.h>

#ifdef __x86_64__
static const uint8_t code[] = {0xb8, 42, 0, 0, 0, 0xc3}; // mov eax, 42; ret
#else
static const uint8_t code[] = {0x40, 0x05, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6}; // mov w0, 42; ret
#endif

int main(void) {
    uintptr_t function;
    exuvia_check(exuvia_add(exuvia_default(), code, sizeof code, &function));

    const int answer = ((int (*)(void))function)();
    exuvia_check(exuvia_free(exuvia_default(), function));
    printf("the answer is %d\n", answer);
    return answer != 42;
}
