// The short paths of exuvia.h's inline functions. That header includes this one, and nothing here is for you to use.
//
// Each does what the library would in the common case, and otherwise calls it. They need a thread-local, so they are used
// only in an executable for Linux. Code for a shared library (-fPIC) always calls, as does code whose sanitizer
// cannot follow what the library has stored. codecache/capi/src/inlined.rs is the other side.

#ifndef EXUVIA_INLINE_H
#define EXUVIA_INLINE_H

#ifndef EXUVIA_H
#error "include exuvia.h instead"
#endif

#ifdef __SANITIZE_THREAD__
#define EXUVIA_IS_SANITIZED
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer) || __has_feature(memory_sanitizer)
#define EXUVIA_IS_SANITIZED
#endif
#endif

#if defined(__GNUC__) && defined(__linux__) && (!defined(__PIC__) || defined(__PIE__)) && !defined(EXUVIA_IS_SANITIZED)
#define EXUVIA_INLINES

#ifdef __cplusplus
extern "C" {
#endif

// The record of a thread's call. `word` is zero while it is closed.
typedef struct {
    uintptr_t word, frame;
    uint64_t table;
    bool needs_fence;
} exuvia_inline_record;

// A place in the table of handles.
typedef struct {
    uintptr_t handle;
    const char *object;
} exuvia_inline_slot;

// What a call needs of an entry.
typedef struct {
    const uintptr_t *cell, *fallback;
    const bool *has_code;
    uint64_t table;
} exuvia_inline_route;

// Where one thread finds all that. It is zero until the library has filled it in.
typedef struct {
    const char *const *carrier;
    exuvia_inline_record *const *last_call;
    size_t poll_offset, loaded_offset, route_offset;
    const exuvia_inline_slot *const *chunks;
    uintptr_t no_body;
} exuvia_inline_thread;

// A library whose layout is another leaves `thread` as it is.
void exuvia_inline_prepare(exuvia_inline_thread *thread, uint32_t layout);

#define EXUVIA_IS_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define EXUVIA_ACQUIRE(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)

// The calling thread's, or null. It is in assembly because a compiler keeps the address of a thread-local across calls,
// during which a fiber may have moved to another thread.
static inline __attribute__((always_inline)) const exuvia_inline_thread *exuvia_inline_this_thread(void) {
    exuvia_inline_thread *thread;
    __asm__ __volatile__(".ifndef exuvia_inline_thread_1\n"
                         ".pushsection .tbss.exuvia_inline_thread_1, \"awTG\", %%nobits, exuvia_inline_thread_1, comdat\n"
                         ".weak exuvia_inline_thread_1\n"
                         ".hidden exuvia_inline_thread_1\n"
                         ".balign 8\n"
                         "exuvia_inline_thread_1: .zero 56\n"
                         ".popsection\n"
                         ".endif\n"
#ifdef __x86_64__
                         "{movq %%fs:0, %0|mov %0, qword ptr fs:[0]}\n"
                         "{leaq exuvia_inline_thread_1@tpoff(%0), %0|lea %0, [%0 + exuvia_inline_thread_1@tpoff]}"
#else
                         "mrs %0, tpidr_el0\n"
                         "add %0, %0, #:tprel_hi12:exuvia_inline_thread_1, lsl #12\n"
                         "add %0, %0, #:tprel_lo12_nc:exuvia_inline_thread_1"
#endif
                         : "=r"(thread));
    if (EXUVIA_IS_LIKELY(thread->carrier)) return thread;
    exuvia_inline_prepare(thread, 1);
    return NULL;
}

// Null unless the handle is that of an entry which lives.
static inline const exuvia_inline_route *exuvia_inline_route_of(const exuvia_inline_thread *thread, exuvia_entry *entry) {
    const uintptr_t handle = (uintptr_t)entry;
    const exuvia_inline_slot *const chunk = EXUVIA_ACQUIRE(&thread->chunks[handle >> 12 & 0x7fff]);
    if (!EXUVIA_IS_LIKELY(handle >> 60 == 2 && chunk && EXUVIA_ACQUIRE(&chunk[handle & 0xfff].handle) == handle)) return NULL;
    return (const exuvia_inline_route *)(const void *)(chunk[handle & 0xfff].object + thread->route_offset);
}

static inline __attribute__((always_inline)) exuvia_call exuvia_inline_call_begin(exuvia_entry *entry, void *frame) {
    const exuvia_inline_thread *const thread = exuvia_inline_this_thread();
    const exuvia_inline_route *const route = thread ? exuvia_inline_route_of(thread, entry) : NULL;
    exuvia_inline_record *const record = route ? *thread->last_call : NULL;
    if (EXUVIA_IS_LIKELY(record && record->table == route->table && !record->needs_fence && *route->has_code)) {
        const exuvia_call call = {EXUVIA_ACQUIRE(route->cell), EXUVIA_OK, &record->word};
        if (EXUVIA_IS_LIKELY(call.address != 0 && call.address != thread->no_body &&
                             call.address != EXUVIA_ACQUIRE(route->fallback) && EXUVIA_ACQUIRE(&record->word) == 0)) {
            record->frame = (uintptr_t)frame;
            __atomic_store_n(&record->word, call.address, __ATOMIC_RELEASE);
            // A cycle makes this a real fence. So either it sees the record, or we see that the body is retired.
            __atomic_signal_fence(__ATOMIC_SEQ_CST);
            if (EXUVIA_IS_LIKELY(EXUVIA_ACQUIRE(route->cell) == call.address)) return call;
            __atomic_store_n(&record->word, 0, __ATOMIC_RELEASE);
        }
    }
    return exuvia_call_begin_at(entry, frame);
}

static inline exuvia_status exuvia_inline_safepoint(void) {
    const exuvia_inline_thread *const thread = exuvia_inline_this_thread();
    const char *const carrier = thread ? *thread->carrier : NULL;
    if (EXUVIA_IS_LIKELY(carrier && !(__atomic_load_n(carrier + thread->poll_offset, __ATOMIC_RELAXED) & EXUVIA_POLL_MASK)))
        return EXUVIA_OK;
    return exuvia_safepoint();
}

// An attached thread lists what it has loaded since its last safepoint. It finds the recent ones by their hash.
static inline uintptr_t exuvia_inline_cell_load(const uintptr_t *cell) {
    const exuvia_inline_thread *const thread = exuvia_inline_this_thread();
    if (EXUVIA_IS_LIKELY(thread)) {
        const char *const carrier = *thread->carrier;
        const uintptr_t address = EXUVIA_ACQUIRE(cell), hash = (address >> 5 ^ address >> 10) % 32;
        if (EXUVIA_IS_LIKELY(!carrier || ((const uintptr_t *)(const void *)(carrier + thread->loaded_offset))[hash] == address))
            return address;
    }
    return exuvia_cell_load(cell);
}

// The names alone still give the library's functions, which machine code can call.
#define exuvia_safepoint() exuvia_inline_safepoint()
#define exuvia_cell_load(cell) exuvia_inline_cell_load(cell)

#ifdef __cplusplus
}
#endif

#endif

#endif
