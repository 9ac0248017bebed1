// Names a body in a map file, as a runtime does for perf, and spends its time there. It prints its process id.

#include "../support.h"

#include <unistd.h>

extern const uint8_t spin[], spin_end[];
#ifdef __x86_64__
CODE(spin, "1: dec %rdi; jnz 1b; ret");
#else
CODE(spin, "1: subs x0, x0, 1; b.ne 1b; ret");
#endif

int main(void) {
    exuvia_cache *cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    exuvia_entry *entry = entry_of(cache);
    exuvia_scope attached;
    uintptr_t address;
    publish(cache, entry, region_with(cache, spin, spin_end));
    OK(exuvia_enter(cache, &attached));
    OK(exuvia_entry_load(entry, &address));

    char *path;
    EXPECT(asprintf(&path, "/tmp/perf-%d.map", (int)getpid()) > 0 && printf("%d\n", (int)getpid()) > 0);
    FILE *map = fopen(path, "w");
    EXPECT(map && fprintf(map, "%zx %zx named_by_the_map\n", (size_t)address, SPAN(spin, spin_end)) > 0 && !fclose(map));
    free(path);
    ((void (*)(uint64_t))address)(300000000);
    OK(exuvia_leave(&attached));
}
