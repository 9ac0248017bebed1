// With -fno-exceptions the C++ headers work, and a failure aborts with its reason.

#include "support.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <exuvia_asmjit.hpp>
#include <exuvia_boost.hpp>

namespace {

void entry_is_published_and_called() {
    const exuvia::Cache cache;
    const exuvia::Entry<uintptr_t(void *, void (*)(void *), uintptr_t)> entry(cache);
    exuvia::Region region(cache, SPAN(host, host_end));
    region.write(0, host, SPAN(host, host_end));
    region.publish(cache, entry);
    int calls = 0;
    exuvia::attach(cache, [&] { EXPECT(entry(&calls, count, 7) == 7); });
    EXPECT(entry.invoke(&calls, count, 8) == 8 && calls == 2);
}

void failure_aborts_with_its_reason() {
    int ends[2], status = 0;
    char said[200] = "";
    EXPECT(pipe(ends) == 0);
    if (fork() == 0) {
        dup2(ends[1], STDERR_FILENO);
        const exuvia::Region region(nullptr, 1);
        _exit(0);
    }
    close(ends[1]);
    EXPECT(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    EXPECT(read(ends[0], said, sizeof said - 1) > 0 && strstr(said, "the cache is null"));
}

} // namespace

int main() {
    entry_is_published_and_called();
    failure_aborts_with_its_reason();
}
