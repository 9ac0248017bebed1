// On Windows, a DLL keeps a cache and its threads in globals. With PLUGIN defined this is that DLL. Otherwise it is the
// program, which loads the DLL that its first argument names, and with a second argument unloads it.

#ifdef PLUGIN
#include "support.h"

#include <exuvia.hpp>

namespace {

int *drops;

exuvia::Config with_threads() {
    exuvia::Config config;
    config.threshold = 1, config.trace_path = "dll.json";
    return config;
}

// They are made and destroyed under the loader's lock.
// NOLINTBEGIN(cert-err58-cpp)
const exuvia::Cache cache(with_threads());
const exuvia::Background background(cache);
const exuvia::Entry<void()> entry(cache);
const bool has_stopped_a_thread_that_could_not_start = (exuvia::Background(cache), true);
// NOLINTEND(cert-err58-cpp)

} // namespace

extern "C" __declspec(dllexport) void define_versions(int versions, int *counter) {
    drops = counter;
    for (int i = 0; i < versions; i++) {
        exuvia_region *region = region_with(cache, host, host_end);
        OK(exuvia_region_attach(region, count, drops));
        publish(cache, entry, region);
    }
}
#else
#include <windows.h>

int main(int count, char **arguments) {
    enum { VERSIONS = 500 };
    static int drops;
    const HMODULE plugin = count > 1 ? LoadLibraryA(arguments[1]) : nullptr;
    if (!plugin) return 1;
    const auto define_versions = reinterpret_cast<void *>(GetProcAddress(plugin, "define_versions"));
    reinterpret_cast<void (*)(int, int *)>(define_versions)(VERSIONS, &drops);
    while (__atomic_load_n(&drops, __ATOMIC_SEQ_CST) == 0) Sleep(1);
    // No callback may be left to run once the DLL has gone.
    return count > 2 && !(FreeLibrary(plugin) && !GetModuleHandleA(arguments[1]) && drops == VERSIONS);
}
#endif
