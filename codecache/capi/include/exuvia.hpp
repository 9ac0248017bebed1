// Exuvia for C++17: owners for the handles, scopes that end themselves, and exceptions in place of statuses.
// Each owner converts to its handle, so all of exuvia.h is at hand through exuvia::check. docs/c.md is the manual.
// Where exceptions are turned off, what would have thrown prints its reason and aborts.

#ifndef EXUVIA_HPP
#define EXUVIA_HPP

#if __cplusplus < 201703L && (!defined(_MSVC_LANG) || _MSVC_LANG < 201703L)
#error "exuvia.hpp needs C++17 or later"
#endif

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "exuvia.h"

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
#define EXUVIA_HAS_EXCEPTIONS 1
#else
#define EXUVIA_HAS_EXCEPTIONS 0
#endif

namespace exuvia {

class Error : public std::runtime_error {
public:
    explicit Error(exuvia_status status) : std::runtime_error(exuvia_last_error()), status_(status) {}
    exuvia_status status() const noexcept { return status_; }

private:
    exuvia_status status_;
};

namespace detail {

[[noreturn]] inline void abort_for(const char *why) noexcept {
    std::fprintf(stderr, "exuvia: %s\n", why);
    std::abort();
}

template <class Exception> [[noreturn]] void raise(const Exception &exception) {
#if EXUVIA_HAS_EXCEPTIONS
    throw exception;
#else
    abort_for(exception.what());
#endif
}

// A destructor cannot throw, and to go on could free live code.
inline void insist(exuvia_status status) noexcept {
    if (status != EXUVIA_OK) abort_for(exuvia_last_error());
}

class Immovable {
protected:
    Immovable() = default;
    ~Immovable() = default;

public:
    Immovable(const Immovable &) = delete;
    Immovable &operator=(const Immovable &) = delete;
};

// Carries an exception of `work` around the library's frames.
template <class Work> struct Callback {
    Work &work;
    std::exception_ptr thrown;

    static void run(void *self) noexcept {
        auto &callback = *static_cast<Callback *>(self);
#if EXUVIA_HAS_EXCEPTIONS
        try {
            callback.work();
        } catch (...) {
            callback.thrown = std::current_exception();
        }
#else
        callback.work();
#endif
    }
};

} // namespace detail

inline void check(exuvia_status status) {
    if (status != EXUVIA_OK) detail::raise(Error(status));
}

// Owns a handle.
template <class T, exuvia_status (*free)(T *)> class Owner {
public:
    // Calls `make(arguments..., &handle)`.
    template <class... Parameters, class... Arguments>
    explicit Owner(exuvia_status (*make)(Parameters...), Arguments &&...arguments) {
        T *handle = nullptr;
        check(make(std::forward<Arguments>(arguments)..., &handle));
        handle_.reset(handle);
    }

    operator T *() const noexcept { return handle_.get(); }
    T *release() noexcept { return handle_.release(); }

private:
    struct Free {
        void operator()(T *handle) const noexcept { detail::insist(free(handle)); }
    };
    std::unique_ptr<T, Free> handle_;
};

struct Config : exuvia_config {
    Config() { check(exuvia_config_init(this, sizeof(exuvia_config))); }
};

struct ScanOptions : exuvia_scan_options {
    ScanOptions() { check(exuvia_scan_options_init(this, sizeof(exuvia_scan_options))); }
};

struct Cache : Owner<exuvia_cache, exuvia_cache_free> {
    explicit Cache(const exuvia_config &config = Config()) : Owner(exuvia_cache_new, &config) {}

    // Frees what Region::finish gave, once no thread or fiber is in it.
    template <class Pointer> void free(Pointer function) const {
        check(exuvia_free(*this, reinterpret_cast<uintptr_t>(function)));
    }

    exuvia_cycle reclaim() const {
        exuvia_cycle cycle;
        check(exuvia_reclaim(*this, &cycle));
        return cycle;
    }

    exuvia_stats stats() const {
        exuvia_stats stats;
        check(exuvia_cache_stats(*this, &stats, sizeof stats));
        return stats;
    }
};

// The cache that the adapters use unless they are given another.
inline exuvia_cache *default_cache() {
    exuvia_cache *cache = nullptr;
    check(exuvia_default_cache(nullptr, &cache));
    return cache;
}

struct Region : Owner<exuvia_region, exuvia_region_free> {
    Region(exuvia_cache *cache, size_t length, size_t alignment = 16)
        : Owner(exuvia_reserve, cache, length, alignment) {}

    // Where the code will run.
    uintptr_t address() const {
        uintptr_t address;
        check(exuvia_region_body(*this, nullptr, &address));
        return address;
    }

    // Where it is written.
    uint8_t *bytes() {
        uint8_t *bytes;
        check(exuvia_region_bytes(*this, &bytes));
        return bytes;
    }

    void write(size_t offset, const void *bytes, size_t length) {
        check(exuvia_region_write(*this, offset, bytes, length));
    }

    // Gives the code as a function pointer, with the duties of exuvia_allocator.h. The region is then empty.
    template <class Pointer> Pointer finish() {
        uintptr_t function = 0;
        check(exuvia_finish(release(), &function));
        return reinterpret_cast<Pointer>(function);
    }

    // By this you promise to keep the contract in docs/choosing.md. The region is then empty.
    exuvia_body publish(exuvia_cache *cache, exuvia_entry *entry) {
        exuvia_body body;
        check(exuvia_region_body(*this, &body, nullptr));
        const exuvia_status status = exuvia_publish(cache, entry, *this);
        if (status != EXUVIA_BAD_HANDLE && status != EXUVIA_BAD_ARGUMENT) release();
        check(status);
        return body;
    }
};

// Keeps the address that an entry leads to, for calls on this stack. Make it a local variable.
class Held : detail::Immovable {
public:
    explicit Held(exuvia_entry *entry) { check(exuvia_hold(entry, &anchor_, &address_)); }
    ~Held() {
        detail::insist(exuvia_anchor_pop(&anchor_));
        // Left there, it would keep its body.
        static_cast<volatile uintptr_t &>(address_) = 0;
    }

    // Zero if there was neither a body nor a fallback.
    uintptr_t address() const noexcept { return address_; }

private:
    exuvia_anchor anchor_;
    uintptr_t address_;
};

template <class Signature> struct Entry;

template <class Result, class... Arguments>
struct Entry<Result(Arguments...)> : Owner<exuvia_entry, exuvia_entry_free> {
    explicit Entry(exuvia_cache *cache) : Owner(exuvia_entry_new, cache) {}

    // Calls the current body or the fallback. With EXUVIA_WALKER_BRACKETED, do so while a Held lives.
    Result operator()(Arguments... arguments) const {
        uintptr_t address;
        check(exuvia_entry_load(*this, &address));
        if (address == 0) detail::raise(std::logic_error("the entry has neither a body nor a fallback"));
        return reinterpret_cast<Result (*)(Arguments...)>(address)(std::forward<Arguments>(arguments)...);
    }

    // The same from any thread or fiber, attached or not. The call may wait, park its fiber, migrate or throw.
    Result invoke(Arguments... arguments) const {
        const struct Open {
            exuvia_call call;
            ~Open() { exuvia_call_end(call); }
        } open{exuvia_call_begin(*this)};
        check(open.call.status);
        if (open.call.address == 0) detail::raise(std::logic_error("the entry has neither a body nor a fallback"));
        return reinterpret_cast<Result (*)(Arguments...)>(open.call.address)(std::forward<Arguments>(arguments)...);
    }
};

struct Pin : Owner<exuvia_pin, exuvia_pin_free> {
    explicit Pin(exuvia_entry *entry) : Owner(exuvia_entry_pin, entry) {}
    Pin(exuvia_cache *cache, exuvia_body body) : Owner(exuvia_pin_new, cache, body) {}

    uintptr_t address() const {
        uintptr_t address;
        check(exuvia_pin_body(*this, nullptr, &address));
        return address;
    }
};

// The thread runs in the cache while this lives. Make it a local variable.
class Attached : detail::Immovable {
public:
    explicit Attached(exuvia_cache *cache) { check(exuvia_enter(cache, &scope_)); }
    ~Attached() { detail::insist(exuvia_leave(&scope_)); }

private:
    exuvia_scope scope_;
};

// Cycles go on without the thread while this lives. Make it a local variable.
class Blocked : detail::Immovable {
public:
    Blocked() { check(exuvia_block(&scope_)); }
    ~Blocked() { detail::insist(exuvia_leave(&scope_)); }

private:
    exuvia_scope scope_;
};

// As exuvia_attach, for a fiber that was never registered. An exception of `work` is thrown again here.
template <class Work> void attach(exuvia_cache *cache, Work &&work) {
    detail::Callback<Work> callback{work, nullptr};
    check(exuvia_attach(cache, callback.run, &callback));
    if (callback.thrown) std::rethrow_exception(callback.thrown);
}

inline void safepoint() { check(exuvia_safepoint()); }

struct Stack : Owner<exuvia_stack, exuvia_stack_free> {
    Stack(exuvia_cache *cache, void *memory, size_t size) : Owner(exuvia_stack_new, cache, memory, size) {}

    // `resume` switches to the fiber, and says whether it has ended. The fiber parks inside exuvia::suspend.
    template <class Resume> void mount(Resume resume) {
        const auto run = [](void *self, void **) noexcept -> bool { return (*static_cast<Resume *>(self))(); };
        check(exuvia_mount(*this, run, &resume));
    }
};

// `switch_away` switches back to the resumer. If that throws, as Boost.Context does to unwind a fiber that is being
// destroyed, the exception goes on from here.
template <class Switch> void suspend(Switch &&switch_away) {
    detail::Callback<Switch> callback{switch_away, nullptr};
    check(exuvia_suspend(callback.run, &callback));
    if (callback.thrown) std::rethrow_exception(callback.thrown);
}

struct Background : Owner<exuvia_background, exuvia_background_free> {
    explicit Background(exuvia_cache *cache) : Owner(exuvia_background_new, cache) {}
};

struct Collector : Owner<exuvia_collector, exuvia_collector_free> {
    explicit Collector(exuvia_cache *cache) : Owner(exuvia_collector_new, cache) {}
};

struct Scan : Owner<exuvia_scan, exuvia_scan_free> {
    Scan(exuvia_collector *collector, const exuvia_scan_options &options)
        : Owner(exuvia_scan_new, collector, &options) {}
};

} // namespace exuvia

#endif
