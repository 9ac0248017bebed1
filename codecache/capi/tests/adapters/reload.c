// A C library is reloaded under threads and parked fibers, and every old copy is unmapped in the end.

#include "replacing.h"

#include <exuvia_dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef long (*function)(pause_fn pause, void *data);

static void *libraries[LAST_VERSION + 1];
static char image[1 << 16];
static size_t image_size;

// The loader would give the same copy again for the same file, or for the same name.
static void *make(long version) {
    char name[32];
    EXPECT(snprintf(name, sizeof name, "./copy-%ld.so", version) > 0);
    FILE *copy = fopen(name, "wb");
    EXPECT(copy && fwrite(image, 1, image_size, copy) == image_size && fclose(copy) == 0);
    void *library = libraries[version] = dlopen(name, RTLD_NOW);
    EXPECT(library && unlink(name) == 0);
    *(long *)dlsym(library, "version") = version;
    return dlsym(library, "work");
}

static long call(void *work, pause_fn pause, void *data) { return ((function)(uintptr_t)work)(pause, data); }

static void discard(void *work, long version) {
    (void)work;
    OK(exuvia_dlclose(libraries[version]));
}

static void discard_at_once(void *work, long version) {
    (void)work;
    EXPECT(dlclose(libraries[version]) == 0);
}

static bool is_mapped(const char *name) {
    char line[512];
    bool is_found = false;
    FILE *maps = fopen("/proc/self/maps", "r");
    EXPECT(maps != NULL);
    while (fgets(line, sizeof line, maps)) is_found |= strstr(line, name) != NULL;
    EXPECT(fclose(maps) == 0);
    return is_found;
}

static void open_thrice_and_close_twice(void) {
    for (int i = 0; i < 3; i++) libraries[0] = dlopen("./plugin.so", RTLD_NOW);
    for (int i = 0; i < 2; i++) OK(exuvia_dlclose(libraries[0]));
}

static void close_once_more(void) { OK(exuvia_dlclose(libraries[0])); }

static void library_goes_with_its_last_reference(void) {
    elsewhere(open_thrice_and_close_twice);
    EXPECT(reclaim_all(default_cache()) == 0 && is_mapped("/plugin.so"));
    elsewhere(close_once_more);
    EXPECT(is_mapped("/plugin.so"));
    EXPECT(reclaim_all(default_cache()) == 0 && !is_mapped("/plugin.so"));
}

int main(int count, char **arguments) {
    FILE *plugin = fopen("plugin.so", "rb");
    EXPECT(plugin != NULL);
    image_size = fread(image, 1, sizeof image, plugin);
    EXPECT(feof(plugin) && fclose(plugin) == 0);

    const subject copies = {default_cache(), make, call, is_control(count, arguments) ? discard_at_once : discard};
    replace_while_running(&copies, count, arguments);
    EXPECT(!is_mapped("/copy-"));
    library_goes_with_its_last_reference();
    EXPECT(exuvia_dlclose(NULL) == EXUVIA_BAD_ARGUMENT);
}
