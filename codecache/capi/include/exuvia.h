// Exuvia: a JIT code cache that frees single functions while threads and fibers are parked inside them.
// Begin with exuvia_allocator.h, which is all that most programs need, and which this file includes.
// docs/c.md is the manual. This file is made from codecache/capi/src by that package's tests.
//
// Unless a function says otherwise:
//
// - It gives EXUVIA_OK, or a status that exuvia_last_error explains. After EXUVIA_BAD_HANDLE it has changed nothing.
// - Any thread may call it, attached or not, and several may at once. No signal handler may.
// - It is no cancellation point, and unless it fails it leaves errno, or on Windows the last error, as it was.
// - It borrows its arguments until it returns. Strings are UTF-8. A list of no items may be null.
// - A result that you do not want may be null, unless it is a new handle. That is null after a failure.
// - A new handle is yours. Free it once, on any thread, while no other call is using it. Freeing null does nothing.
// - No exception or longjmp leaves a callback. The thread may exit or be cancelled only in those of exuvia_attach,
//   exuvia_blocking and exuvia_holding.
// - A request to cancel the thread waits while the cache calls an observer, a visitor or a destructor of yours.
// - It may be called from the destructor of a thread-specific key.
//
// A handle is a number, not an address: a null, stale or mistaken one gives EXUVIA_BAD_HANDLE. No Rust panic reaches you.
//
// If you copy this header, copy exuvia_allocator.h and the private exuvia_inline.h too. In an executable for Linux, the
// latter makes calls through entries and safepoints inline. Code that is built with -fPIC calls the library instead. A
// shared library of yours that links libexuvia.a exports this API, and nothing of Rust's.
//
// The cache finds the locals that AddressSanitizer moves to its fake stacks. ThreadSanitizer cannot see what machine code
// loads. So suppose that your code reaches a new body through a cell or a direct call, and that body calls back into C.
// Call any function of the library there, such as exuvia_lookup, before you read the body's data, or ThreadSanitizer will
// report a race. Nor does it check the reads and writes of the function that releases a body's data, since it cannot see
// that the threads which used that data have finished.

#ifndef EXUVIA_H
#define EXUVIA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "exuvia_allocator.h"

#ifdef __cplusplus
extern "C" {
#endif

// ==== Results.

// That of this header, as major * 1000000 + minor * 1000 + patch.
#define EXUVIA_VERSION 1000

// That of the library. It serves any program whose EXUVIA_VERSION is no higher.
uint32_t exuvia_version(void);

// ==== Bodies. A body is one compiled version of one function. Addresses of code are integers: cast one to call it.

// Names one body, and no other ever. It keeps nothing alive, and a stale one is harmless.
typedef struct {
    // From 1, in the order of reserving. Zero stands for no body.
    uint64_t serial;
    uint64_t opaque;
} exuvia_body;

// Where a body is.
typedef struct {
    exuvia_body body;
    uintptr_t start;
    size_t length;
    // What exuvia_region_tag was given, or zero.
    uint64_t tag;
} exuvia_location;

// The addresses from `start` up to, and without, `end`.
typedef struct {
    uintptr_t start;
    uintptr_t end;
} exuvia_range;

// From `offset` up to the next row, the code comes from `line`.
typedef struct {
    uint32_t offset;
    uint32_t line;
} exuvia_line;

// A Windows RUNTIME_FUNCTION, in bytes from the start of the body. The UNWIND_INFO lies in the body too, and any
// address in that counts from the start of the cache's code.
typedef struct {
    uint32_t start;
    uint32_t end;
    uint32_t unwind_info;
} exuvia_function;

// What debuggers, profilers and unwinders are told of a body. All but the name may be zero.
typedef struct {
    const char *name;
    const char *file;
    // In order of offset.
    const exuvia_line *lines;
    size_t line_count;
    // A whole .eh_frame section, by which Linux unwinds. If its addresses are pc-relative, it is part of the body, or
    // else this points at where it was linked to lie.
    const uint8_t *eh_frame;
    size_t eh_frame_length;
    // In order of offset. Windows unwinds by them.
    const exuvia_function *functions;
    size_t function_count;
} exuvia_symbol;

// ==== Observers. The cache calls those that its settings name, on any thread. None may start a cycle.

// What a cycle has been doing.
typedef enum {
    EXUVIA_PHASE_OTHER = 0,
    EXUVIA_PHASE_HANDSHAKE = 1,
    EXUVIA_PHASE_MARK = 2,
    EXUVIA_PHASE_SWEEP = 3,
} exuvia_phase;

// What has kept a thread from its work.
typedef enum {
    EXUVIA_PAUSE_OTHER = 0,
    // It reported its own stacks.
    EXUVIA_PAUSE_HANDSHAKE = 1,
    // The world was stopped.
    EXUVIA_PAUSE_STOP = 2,
    // It reported a stack before mounting it.
    EXUVIA_PAUSE_BARRIER = 3,
    // It waited while one of its stacks was read.
    EXUVIA_PAUSE_CLAIM = 4,
    // It was interrupted.
    EXUVIA_PAUSE_INTERRUPT = 5,
    // It waited for room for new code.
    EXUVIA_PAUSE_SPACE = 6,
    // It left its core to a cycle that somebody was waiting for.
    EXUVIA_PAUSE_COURTESY = 7,
} exuvia_pause;

// Hears of a body. `symbol` is null if it was not described. Both are good until this returns.
typedef void (*exuvia_body_fn)(void *data, const exuvia_location *location, const exuvia_symbol *symbol);

// Hears that a phase of a cycle, or a slice of one, has just ended.
typedef void (*exuvia_phase_fn)(void *data, uint64_t cycle, exuvia_phase phase, uint64_t nanoseconds);

// Hears that a pause has just ended, usually on the thread that it kept. It must be brief, and not reserve.
typedef void (*exuvia_pause_fn)(void *data, uint64_t thread, exuvia_pause pause, uint64_t nanoseconds);

// ==== Caches, and their settings. docs/tuning.md explains them.

// Walks only the stacks that have run since the last cycle, while the threads go on. The default.
#define EXUVIA_RECLAIM_CONCURRENT 0

// Stops every thread, and walks every stack.
#define EXUVIA_RECLAIM_STOP_THE_WORLD 1

// Frees nothing.
#define EXUVIA_RECLAIM_OFF 2

// Any live stack word or register that points into a body keeps it. The default.
#define EXUVIA_WALKER_CONSERVATIVE 0

// Only such a word in a frame that is younger than an exuvia_hold does. Compiled code runs nowhere else.
#define EXUVIA_WALKER_BRACKETED 1

// Only frames do. Compiled code keeps frame pointers, and each call out that may reach a safepoint pushes an anchor.
#define EXUVIA_WALKER_PRECISE 2

// Keeps the body at `address` through this cycle.
typedef void (*exuvia_keep_fn)(void *keeper, uintptr_t address);

// Calls `keep(keeper, address)` for each address of code in your heap, as a cycle begins, on that cycle's thread.
typedef void (*exuvia_code_roots_fn)(void *data, exuvia_keep_fn keep, void *keeper);

// Begin with exuvia_config_init. A later version may add fields at the end.
struct exuvia_config {
    // Set by exuvia_config_init.
    size_t size;
    // The most bytes of code at once, from 1 KiB to 1 GiB. 64 MiB by default.
    size_t capacity;
    // A cycle is due once this many bytes have been retired. 1 MiB by default, and SIZE_MAX for never.
    size_t threshold;
    // How long a thread may take to reach a safepoint before a cycle or a scan gives up. Five seconds by default.
    uint64_t deadline_ns;
    // An EXUVIA_RECLAIM_ value.
    uint32_t reclaimer;
    // An EXUVIA_WALKER_ value.
    uint32_t walker;
    // With `interrupts`, how long a thread has to reach a safepoint by itself. 10 ms by default.
    uint64_t patience_ns;
    // With `interrupts`, the signal to use, or zero for SIGURG.
    int signal;
    // Interrupts a thread that reaches no safepoint. On Linux this installs a signal handler, for the life of the process.
    bool interrupts;
    // Lets a full cache invalidate the bodies that only parked frames hold.
    bool evict_parked;
    // Lets exceptions and backtraces pass through each body whose symbol has an .eh_frame, or functions. On by default.
    bool unwindable;
    // Whether a forked child gets the code, and goes on with the cache. On by default.
    bool inheritable;
    // Lets a debugger set breakpoints in the code. Installing is slower. Linux only, as are the next two.
    bool debuggable;
    // Shows each body that has a symbol to gdb and lldb.
    bool gdb;
    // Where to write jit-PID.dump for perf, or null. One cache of a process can.
    const char *jitdump_directory;
    // A file for a Perfetto timeline, or null. It is written by a thread of its own.
    const char *trace_path;
    // A cache whose threads and stacks this one shares, or null.
    exuvia_cache *share_with;
    // The first argument of the callbacks below, each of which may be null.
    void *data;
    exuvia_code_roots_fn code_roots;
    // Called before any entry leads to the body.
    exuvia_body_fn on_install;
    // Called while its code is still intact.
    exuvia_body_fn on_free;
    exuvia_phase_fn on_phase;
    exuvia_pause_fn on_pause;
    // While a caller waits for a cycle, a thread that takes longer than this to answer then sleeps briefly, to leave its
    // core to the others; in a crowd, all do. 20 microseconds by default, and UINT64_MAX for never.
    uint64_t make_way_after_ns;
    // With the precise walker, keeps the code of each call that reaches a safepoint with no anchor, and names that call on
    // standard error. On by default in a debug build of the library.
    bool check_anchors;
};

// Fills `config` with the defaults. `size` is its sizeof.
exuvia_status exuvia_config_init(exuvia_config *config, size_t size);

// Gives the one cache that the adapters and their users share, which is never freed. The first call makes it, with `config`
// or with null for the defaults. Settings in a later call give EXUVIA_BAD_STATE.
// The cache belongs to one copy of Exuvia, so if several modules of a process use it, link them all to the shared library.
exuvia_status exuvia_default_cache(const exuvia_config *config,
                                   exuvia_cache **cache);

// Shows a debugger the bodies that are waiting for their batch, and fails if the jitdump file has lost any.
exuvia_status exuvia_tools_flush(exuvia_cache *cache);

// Completes the trace's file, and says whether it was written. Later events are left out.
exuvia_status exuvia_trace_finish(exuvia_cache *cache);

// ==== Entries and pins. An entry is the way to a function's current body.

// The cell that callers load to reach a function.
typedef struct exuvia_entry exuvia_entry;

// Keeps one body from being freed, retired or not. It belongs to no thread or stack.
typedef struct exuvia_pin exuvia_pin;

// Makes an entry with no body.
exuvia_status exuvia_entry_new(exuvia_cache *cache, exuvia_entry **entry);

// Frees the entry, and retires its body.
exuvia_status exuvia_entry_free(exuvia_entry *entry);

// Gives the address to call: the current body, revived if it was cold; or the fallback; or zero. The thread is
// running in the entry's cache, and makes the call before its next safepoint, block or switch.
exuvia_status exuvia_entry_load(exuvia_entry *entry, uintptr_t *address);

// Gives the word that machine code and exuvia_cell_load read. It is there while the entry lives.
// On aarch64, load it with `ldar` if you rely on the order in which a batch changes its entries.
exuvia_status exuvia_entry_cell(exuvia_entry *entry, const uintptr_t **cell);

// Reads a cell as machine code does. Call what it gives as you would the result of exuvia_entry_load, which also checks
// the thread and revives a cold body.
uintptr_t exuvia_cell_load(const uintptr_t *cell);

// Gives the current body, if any, and how many of the entry's bodies have not been freed.
exuvia_status exuvia_entry_body(exuvia_entry *entry, exuvia_body *body, size_t *versions);

// Unlinks the current body, if any, so that no new call reaches it.
exuvia_status exuvia_entry_retire(exuvia_entry *entry, exuvia_body *retired);

// Unlinks `body` from its entry, and says whether it was current.
exuvia_status exuvia_retire(exuvia_cache *cache, exuvia_body body, bool *was_current);

// Sets where the cell leads while there is no body, or the body is cold. `fallback` can be called as a body can, for
// as long as the cell lives; or it is zero, and callers test for that.
exuvia_status exuvia_entry_set_fallback(exuvia_entry *entry, uintptr_t fallback);

// Lets a full cache retire this entry's bodies, coldest first. Callers that read the cell themselves then need a
// fallback, which should try exuvia_entry_revive.
exuvia_status exuvia_entry_set_evictable(exuvia_entry *entry, bool evictable);

// Points the cell at the current body again, and gives its address as exuvia_entry_load does; or zero.
exuvia_status exuvia_entry_revive(exuvia_entry *entry, uintptr_t *address);

// Pins a published body, or gives EXUVIA_FREED.
exuvia_status exuvia_pin_new(exuvia_cache *cache, exuvia_body body, exuvia_pin **pin);

// Pins the current body, or gives EXUVIA_FREED if there is none.
exuvia_status exuvia_entry_pin(exuvia_entry *entry, exuvia_pin **pin);

// Gives the body and its first byte, which may be kept anywhere while the pin lives.
exuvia_status exuvia_pin_body(exuvia_pin *pin, exuvia_body *body, uintptr_t *address);

// Lets go of the body. A call that was made under the pin may go on.
exuvia_status exuvia_pin_free(exuvia_pin *pin);

// ==== Regions: reserve one, write it, and publish it. A region is used by one thread at a time.

// Releases your data, on any thread, outside every lock of the cache.
typedef void (*exuvia_drop_fn)(void *data);

// Reserves `length` bytes, aligned to `alignment`: a power of two up to 4096. It is a safepoint. If there is no room
// it runs cycles and evicts, and then gives EXUVIA_FULL.
exuvia_status exuvia_reserve(exuvia_cache *cache, size_t length, size_t alignment, exuvia_region **region);

// Gives the name that the body will have, and the address at which it will run.
exuvia_status exuvia_region_body(exuvia_region *region, exuvia_body *body, uintptr_t *address);

// Copies `length` bytes to `offset` bytes past the region's start.
exuvia_status exuvia_region_write(exuvia_region *region, size_t offset, const void *bytes, size_t length);

// Lends the region's bytes to an assembler, until it is published or freed. They are a second view: the code runs at
// the address that exuvia_region_body gives.
exuvia_status exuvia_region_bytes(exuvia_region *region, uint8_t **bytes);

// Keeps only the first `length` bytes, which must hold all that has been declared.
exuvia_status exuvia_region_truncate(exuvia_region *region, size_t length);

// Calls `drop(data)` once the body or the region has been freed; but not if this call fails.
exuvia_status exuvia_region_attach(exuvia_region *region, exuvia_drop_fn drop, void *data);

// Sets the word that exuvia_lookup gives with the body.
exuvia_status exuvia_region_tag(exuvia_region *region, uint64_t tag);

// Gives the body a copy of `symbol`.
exuvia_status exuvia_region_describe(exuvia_region *region, const exuvia_symbol *symbol);

// Declares a direct call of `callee`, which then lives as long as this body, and gives the address to call.
exuvia_status exuvia_region_calls(exuvia_region *region, exuvia_body callee, uintptr_t *address);

// Declares that the body loads and calls the cell of `entry`, which then lives as long as it does, and gives that cell.
exuvia_status exuvia_region_calls_through(exuvia_region *region, exuvia_entry *entry, const uintptr_t **cell);

// Makes `region` the body of `entry`, and retires the one before. By this you promise to keep the contract in
// docs/choosing.md. It frees the region's handle, unless it gives EXUVIA_BAD_HANDLE or EXUVIA_BAD_ARGUMENT.
exuvia_status exuvia_publish(exuvia_cache *cache, exuvia_entry *entry, exuvia_region *region);

// The same for `count` regions, for the price of one system call: all of them, or none.
exuvia_status exuvia_publish_batch(exuvia_cache *cache,
                                   exuvia_entry *const *entries,
                                   exuvia_region *const *regions,
                                   size_t count);

// ==== Calls that ask nothing. Any thread or fiber may call an entry between exuvia_call_begin and exuvia_call_end, with no
// scope or safepoint. Inside, it may spin, wait, park its fiber and go on on another thread. No cycle reads its stack.
// So the call keeps its body, and whatever is retired meanwhile that a cell, a site or a pin could have led it to. A call
// that lasts, and goes on through cells, keeps less between exuvia_enter and exuvia_leave, with exuvia_entry_load.

// An open call. It may be copied, and is ended once, on any thread, before the cache has gone.
typedef struct {
    // What to call: the current body, or the fallback. It is zero if there is neither, and after a failure.
    uintptr_t address;
    // Tells those two apart. An entry with nothing to call gives EXUVIA_OK.
    exuvia_status status;
    uintptr_t *opaque;
} exuvia_call;

// What exuvia_call_begin does. `frame` is an address on the stack that makes the call, so that a thread which exits
// inside it leaves no code behind. It may be null.
exuvia_call exuvia_call_begin_at(exuvia_entry *entry, void *frame);

// What exuvia_call_end does, for a language that cannot use an inline function.
void exuvia_call_finish(exuvia_call call);

// ==== Memory: ranges of your own that are freed once nothing uses them, writes to finished code, and data beside it.

// Some bytes of finished code, open for writing.
typedef struct exuvia_rewrite exuvia_rewrite;

// Calls `release(data)` once no thread or fiber is in the `length` bytes at `memory`, can return there, or has a pointer
// into them or just past them in its registers or on its stack; but not if this call fails. Call it in place of freeing
// the memory, once nothing in your heap leads there. It may first release memory that earlier calls handed over. Bytes
// that the cache has already, as after a second call for them, give EXUVIA_BAD_ARGUMENT.
exuvia_status exuvia_free_later(exuvia_cache *cache,
                                const void *memory,
                                size_t length,
                                exuvia_drop_fn release,
                                void *data) EXUVIA_MEMORY_IS_NOT_READ;

// The first half of exuvia_free_later, for memory that is still in use. The second is exuvia_free, with the start of
// the first range. The ranges live and die together, and `body` is that of the first. With a `symbol`, which may be null,
// the first is readable code that debuggers and profilers are told of.
exuvia_status exuvia_adopt(exuvia_cache *cache,
                           const exuvia_range *ranges,
                           size_t count,
                           const exuvia_symbol *symbol,
                           exuvia_drop_fn release,
                           void *data,
                           exuvia_body *body);

// Opens `length` bytes of a finished or published body for writing, at `bytes`. That is where they were first written,
// and `address` is either that place or where they run. No thread may run them meanwhile, unless the change is one aligned
// store of a kind that the processor allows in running code.
// An address that you write there keeps no body alive.
exuvia_status exuvia_rewrite_begin(exuvia_cache *cache,
                                   uintptr_t address,
                                   size_t length,
                                   exuvia_rewrite **rewrite,
                                   uint8_t **bytes);

// Once this has returned, every core runs the new bytes. It frees the handle, even if it fails.
exuvia_status exuvia_rewrite_end(exuvia_rewrite *rewrite);

// Gives `length` bytes of zeros that stay writable, within 2 GiB of all the cache's code. `alignment` is a power of two up
// to 4096. They are freed with the body, after what is attached to it. If there is no room it runs a cycle, and then gives
// EXUVIA_FULL.
exuvia_status exuvia_region_data(exuvia_region *region,
                                 size_t length,
                                 size_t alignment,
                                 void **data);

// ==== Threads. A thread runs compiled code only while it is attached to the cache and not blocked, and must then reach a
// safepoint now and then.

// A safepoint is wanted while the byte of exuvia_poll_word has any of these bits.
#define EXUVIA_POLL_MASK 7

// What exuvia_leave undoes. It is a local variable of the function that leaves it, needs no initialiser, and is not
// copied or moved. Scopes and anchors nest. Frames that return while it is open, such as a wrapper's or a
// constructor's, take at most 1 KiB. A thread may exit, be cancelled or longjmp while it is open.
// If it exits, the cache forgets it, and the frames of any fibers that it had mounted. A function that has a scope cannot
// use SafeStack.
//
// Blocking copies the callee-saved registers into the scope, with up to about 1 KiB of the frames that lie between the
// scope and the call. So it is cheapest in a function that has no other large local. A collector's conservative scan may
// miss a reference that a blocked function moves about beyond that copy.
typedef struct {
    uint64_t opaque[216];
} exuvia_scope;

// Work of yours.
typedef void (*exuvia_work_fn)(void *data);

// Attaches this thread until exuvia_leave. It nests, and inside exuvia_block it is an upcall. It fails on a fiber that
// has not been registered: use exuvia_attach there.
// It takes in the thread's whole stack, so a stale address in an older frame can keep a body. exuvia_attach takes in only
// the frames of its callback.
exuvia_status exuvia_enter(exuvia_cache *cache,
                           exuvia_scope *scope);

// Lets cycles go on without this thread until exuvia_leave: for a wait, or for native code that may take long. Until
// then it runs no compiled code. On a thread that is not running in a cache, the pair does nothing.
exuvia_status exuvia_block(exuvia_scope *scope);

// Ends an exuvia_enter or exuvia_block of this stack, with any younger scopes and anchors that a longjmp or an exception
// has left behind. Waking may wait for a stopped world.
exuvia_status exuvia_leave(exuvia_scope *scope);

// Calls `work(data)` with this thread attached. It works on any stack. A fiber that was never registered may switch
// away, and go on on any thread, inside exuvia_block and nowhere else.
exuvia_status exuvia_attach(exuvia_cache *cache, exuvia_work_fn work, void *data);

// Calls `work(data)` between exuvia_block and exuvia_leave, for a language that cannot put a scope on its stack.
exuvia_status exuvia_blocking(exuvia_work_fn work, void *data);

// Keeps this thread known to the cache until exuvia_detach_thread or its exit, for a pool's start hook. No cycle
// waits for it outside exuvia_enter, which then takes no lock. It may report switches.
exuvia_status exuvia_attach_thread(exuvia_cache *cache);

// Undoes one exuvia_attach_thread.
exuvia_status exuvia_detach_thread(exuvia_cache *cache);

// Answers a cycle, if one is waiting for this thread. Machine code may call it as it would any C function; with
// the precise walker, only through one that pushes an anchor. In an executable for Linux, C tests for a cycle inline.
exuvia_status exuvia_safepoint(void);

// Gives the byte that machine code tests against EXUVIA_POLL_MASK. It is this thread's, so fetch it again after each
// exuvia_enter, and after anything that may have moved the caller to another thread.
exuvia_status exuvia_poll_word(const uint8_t **word);

// ==== Anchors: records on a stack that tell walkers what it holds. The thread is running in a cache.

// How many bytes an exit takes.
#define EXUVIA_EXIT_LENGTH 32

// A local variable that needs no initialiser, and is not copied or moved. Pop it before its function returns.
typedef struct {
    uint64_t opaque[5];
} exuvia_anchor;

// Work of yours, with the address that is held for it.
typedef void (*exuvia_held_fn)(void *data, uintptr_t address);

// As exuvia_entry_load, but until the anchor is popped the address may be kept anywhere, across safepoints, and called
// on this stack. The anchor is pushed even if the address is zero.
exuvia_status exuvia_hold(exuvia_entry *entry, exuvia_anchor *anchor, uintptr_t *address);

// Calls `work(data, address)` between exuvia_hold and exuvia_anchor_pop, for a language that cannot put an anchor on its
// stack.
exuvia_status exuvia_holding(exuvia_entry *entry,
                             exuvia_held_fn work,
                             void *data);

// Holds an address that is good now, such as one from a pin or from your heap.
exuvia_status exuvia_anchor_hold(exuvia_anchor *anchor, uintptr_t address);

// For the precise walker: writes an exit at `offset`, a multiple of 8. To call it is to call `host` with an anchor
// pushed, which is popped as `host` returns or throws. `stack_arguments` is the bytes that the arguments take on the
// stack, not counting the 32 that Windows always reserves. After a longjmp out of `host`, pop an older anchor.
exuvia_status exuvia_region_write_exit(exuvia_region *region, size_t offset, uintptr_t host, size_t stack_arguments);

// For a shim of your own, in place of an exit: compiled code with this frame pointer has called out, and will return through the stack
// word at `return_slot`.
exuvia_status exuvia_anchor_exit_through(exuvia_anchor *anchor,
                                         uintptr_t frame_pointer,
                                         uintptr_t *return_slot);

// The same, with only a copy of the return address. Invalidation cannot reach such a frame.
exuvia_status exuvia_anchor_exit(exuvia_anchor *anchor, uintptr_t frame_pointer, uintptr_t return_address);

// For a precise scan: `count` heap references that lie on this stack. A scan may change them at any safepoint, and
// they are not touched while blocked.
exuvia_status exuvia_anchor_roots(exuvia_anchor *anchor, uintptr_t *references, size_t count);

// Pops the anchor, with any younger ones that a longjmp or an exception has left behind.
exuvia_status exuvia_anchor_pop(exuvia_anchor *anchor);

// ==== Fibers. Register each one's stack, and report its switches: with exuvia_mount if it comes back to its resumer, or
// else with exuvia_before_switch. A stack is used by one thread at a time.

// The registration of a fiber's stack. Once its frames have gone, it can serve another fiber.
typedef struct exuvia_stack exuvia_stack;

// Switches to a fiber, and once that has come back says whether it has ended. If it parked without exuvia_suspend, set
// `*stack_pointer` to where the switch pushed its registers, as Boost.Context's fcontext_t says.
typedef bool (*exuvia_resume_fn)(void *data, void **stack_pointer);

// Registers the `size` bytes at `memory`, which no other stack has, before a fiber first runs there.
exuvia_status exuvia_stack_new(exuvia_cache *cache, void *memory, size_t size, exuvia_stack **stack);

// Gives up any frames that are parked on it, and unregisters it. Call it before freeing the memory.
exuvia_status exuvia_stack_free(exuvia_stack *stack);

// Gives up the frames that are parked on it. The next switch to it starts a new fiber.
exuvia_status exuvia_stack_discard_frames(exuvia_stack *stack);

// Gives the number by which scans and exuvia_retained name it. That changes when its frames go.
exuvia_status exuvia_stack_id(exuvia_stack *stack, uint64_t *id);

// Mounts `stack` on this running thread, calls `resume`, and unmounts it. `resume` does nothing but switch. Mounts
// nest, any thread may make the next, and each end is a safepoint. It aborts if a fiber parks and says nowhere how.
exuvia_status exuvia_mount(exuvia_stack *stack, exuvia_resume_fn resume, void *data);

// Inside a mounted fiber: calls `switch_away`, which does nothing but switch back to the resumer. It returns once the
// fiber has been mounted again.
exuvia_status exuvia_suspend(exuvia_work_fn switch_away, void *data);

// Says that this thread is about to leave the stack that it is on; for good, if `ends`. It is a safepoint. Until
// exuvia_after_switch the thread only switches, and the frames that return meanwhile take at most 1 KiB.
exuvia_status exuvia_before_switch(exuvia_cache *cache, bool ends);

// Says where the thread has arrived: on `stack`, or with null on its own. A new fiber begins with it.
exuvia_status exuvia_after_switch(exuvia_cache *cache, exuvia_stack *stack);

// ==== Cycles. A cycle frees the retired bodies that nothing can reach. Its caller counts as blocked.

// Leave to compile. It times the compile.
typedef struct exuvia_admission exuvia_admission;

// A thread that runs each cycle that is due.
typedef struct exuvia_background exuvia_background;

// An offer of threads to mark on.
typedef struct exuvia_helper exuvia_helper;

// What one cycle did.
typedef struct {
    size_t freed;
    size_t stacks_walked;
} exuvia_cycle;

// Called with its `data` when a long cycle wants another thread. It wakes one that is idle, which then calls
// exuvia_help, and does not wait for that. It may be called on several threads at once.
typedef void (*exuvia_wake_fn)(void *data);

// Says, from its `data`, whether a helper has something better to do. It must not wait.
typedef bool (*exuvia_stop_fn)(void *data);

// Runs a whole cycle that begins after this call.
exuvia_status exuvia_reclaim(exuvia_cache *cache, exuvia_cycle *cycle);

// Works on a cycle for about `budget_ns`, going on where any thread left it. `cycle` is set only if it has finished.
exuvia_status exuvia_advance(exuvia_cache *cache, uint64_t budget_ns, bool *finished, exuvia_cycle *cycle);

// Starts a thread for the cycles that exuvia_reserve would otherwise run.
exuvia_status exuvia_background_new(exuvia_cache *cache, exuvia_background **background);

// Waits for that thread to end.
exuvia_status exuvia_background_free(exuvia_background *background);

// Offers the cache's cycles a pool of threads. `data` must last until the offer is freed and no cycle is running.
exuvia_status exuvia_helper_new(exuvia_cache *cache, exuvia_wake_fn wake, void *data, exuvia_helper **helper);

// Withdraws the offer.
exuvia_status exuvia_helper_free(exuvia_helper *helper);

// Marks for a cycle that has called for help, until nothing is left or `stop`, which may be null, gives true. With no
// such cycle it returns at once. Any thread may call it.
exuvia_status exuvia_help(exuvia_cache *cache, exuvia_stop_fn stop, void *data);

// Asks whether a compile that you could do without is worth beginning. While a cache is too small for its hot code,
// this mostly gives EXUVIA_FULL.
exuvia_status exuvia_admission_new(exuvia_cache *cache, exuvia_admission **admission);

// Says that the compile is over, published or not.
exuvia_status exuvia_admission_free(exuvia_admission *admission);

// ==== Patching: changing published code while other cores run it. docs/calls.md is the manual.

// How many spare bytes a call site needs for its veneer.
#define EXUVIA_VENEER_LENGTH 16

// Where a call site leads. Set one field, and leave the others zero; or set `body` and `host`, to lead into a body.
typedef struct {
    // One body, which lives as long as the site leads to it.
    exuvia_body body;
    // Wherever this entry's cell leads, from now on.
    exuvia_entry *entry;
    // Code outside the cache, which outlives every call of it. Beside `body`, it is an offset from that body's start.
    uintptr_t host;
} exuvia_target;

// A direct call or jump that has been declared. It keeps nothing alive.
typedef struct {
    exuvia_body body;
    size_t offset;
} exuvia_call_site;

// Eight bytes of a body that have been declared. It keeps nothing alive.
typedef struct {
    exuvia_body body;
    size_t offset;
} exuvia_data_word;

// A change to a call site.
typedef struct {
    exuvia_call_site site;
    exuvia_target target;
} exuvia_site_patch;

// A change to a data word.
typedef struct {
    exuvia_data_word word;
    uint64_t value;
} exuvia_word_patch;

// Declares that the call or jump which has been written at `offset` leads to `target`, and can be changed. The spare
// bytes at `veneer`, a multiple of 8, are the cache's.
// On x86-64 the instruction is a `call` or `jmp` with a 32-bit displacement, and `(offset + 1) % 8` is at most 4. On
// aarch64 it is a `bl` or a `b`.
exuvia_status exuvia_region_call_site(exuvia_region *region,
                                      size_t offset,
                                      size_t veneer,
                                      exuvia_target target,
                                      exuvia_call_site *site);

// Declares that the 8 bytes at `offset`, a multiple of 8, can be changed. The code loads them with one instruction.
exuvia_status exuvia_region_data_word(exuvia_region *region, size_t offset, exuvia_data_word *word);

// Makes the changes, for the price of one system call. Once it returns, every core has them all. Each site and word is
// as its declaration gave it, and one whose body has been freed is passed over.
exuvia_status exuvia_patch(exuvia_cache *cache,
                           const exuvia_site_patch *sites,
                           size_t site_count,
                           const exuvia_word_patch *words,
                           size_t word_count);

// ==== Invalidation: freeing a body under its frames, which go on at a landing of yours. It needs EXUVIA_WALKER_PRECISE and
// exuvia_region_write_exit. docs/deoptimising.md says what a landing does.

// A call from which a frame can land.
typedef struct {
    // Where the call ends, from the body's start.
    size_t return_offset;
    // A word of yours.
    uint64_t data;
} exuvia_landing_site;

// Where a frame that has landed came from.
typedef struct {
    // It may have been freed.
    exuvia_body body;
    uint64_t tag;
    exuvia_landing_site site;
} exuvia_landed;

// A frame that has reached its handler. Registers are indexed by the numbers that instructions encode them with, and are
// as the callee left them. The frame's caller gets them, so put the result there.
typedef struct {
    exuvia_landed landed;
    // The frame is intact until the handler returns.
    uintptr_t frame_pointer;
    uint64_t *integers;
    // Two words for each register, the low one first.
    uint64_t *vectors;
} exuvia_landed_frame;

// Finishes the work of a frame, which is anchored meanwhile. It may reach safepoints, park, call compiled code and throw.
typedef void (*exuvia_handler_fn)(void *data, const exuvia_landed_frame *frame);

// A register that a body's prologue saves, `offset` bytes from the frame pointer.
typedef struct {
    uint8_t number;
    bool is_vector;
    int32_t offset;
} exuvia_saved_register;

// A landing that needs no assembly. It calls `handler`, restores the saved registers, and returns to the body's caller
// through the frame record, which must be the first thing that the prologue pushes.
typedef struct {
    exuvia_handler_fn handler;
    void *data;
    // Unless it is null, it is given `data` once the body and its last frame have gone.
    exuvia_drop_fn drop;
    const exuvia_landing_site *sites;
    size_t site_count;
    const exuvia_saved_register *saved;
    size_t saved_count;
    // Hides the frame from walks and scans while the handler runs.
    bool replaces_frame;
} exuvia_landing;

// Says how this body's frames go on once it is invalidated. If this call fails, `drop` is not called.
exuvia_status exuvia_region_set_landing(exuvia_region *region, const exuvia_landing *landing);

// The same, with machine code of yours: frames in these `count` calls go on at `landing`. Unless it is null or this
// call fails, `drop(data)` is called once the body and its last frame have gone.
exuvia_status exuvia_region_land_at(exuvia_region *region,
                                    uintptr_t landing,
                                    const exuvia_landing_site *sites,
                                    size_t count,
                                    exuvia_drop_fn drop,
                                    void *data);

// Retires `body` and diverts its frames, and says whether it had not been before. That holds at once for the caller's
// stack, and for all others after exuvia_await_invalidations. It is a safepoint.
exuvia_status exuvia_invalidate(exuvia_cache *cache, exuvia_body body, bool *is_new);

// The same for `count` bodies, for the price of one, and says how many had not been invalidated before.
exuvia_status exuvia_invalidate_all(exuvia_cache *cache, const exuvia_body *bodies, size_t count, size_t *new_count);

// The same for every body of `entry`, current or retired, and says how many there were.
exuvia_status exuvia_entry_invalidate(exuvia_entry *entry, size_t *count);

// Waits until every earlier invalidation holds on every stack. It gives the number of invalidated bodies that can run
// all the same, and the first `capacity` of them.
// Such a body has a frame in a call that its landing does not list or that cannot be diverted, or else a pin, a hold
// or a direct caller has its address. It interrupts no thread.
exuvia_status exuvia_await_invalidations(exuvia_cache *cache, exuvia_body *runnable, size_t capacity, size_t *count);

// Tells a landing in machine code where its frame came from, given its own return address. Call it before the landing's first
// safepoint, or with an anchor for that address.
exuvia_status exuvia_find_landed(exuvia_cache *cache,
                                 uintptr_t return_address,
                                 exuvia_landed *landed);

// ==== Roots, for a garbage collector. docs/collectors.md is the manual.

// A collector's own record of which stacks have run.
typedef struct exuvia_collector exuvia_collector;

// An open walk. Cycles wait until it is freed, so no thread that it waits for may reserve, invalidate or reclaim.
typedef struct exuvia_scan exuvia_scan;

// Begin with exuvia_scan_options_init. The deadline is the cache's, and so for a conservative scan are the interrupts.
typedef struct {
    // Set by exuvia_scan_options_init.
    size_t size;
    // Only values in these ranges are reported. With none, any but 0 and UINTPTR_MAX are.
    const exuvia_range *heap;
    size_t heap_count;
    // With `precise`, any caches beside the collector's whose frames lie on the same stacks.
    exuvia_cache *const *other_caches;
    size_t other_cache_count;
    // Reports the slots of stack maps and exuvia_anchor_roots, and not every word.
    bool precise;
    // Visits every stack, and not only those that have run since this collector saw them.
    bool all;
    // Keeps the threads at their safepoints. One that is attached then begins and frees the scan inside exuvia_block.
    bool stop;
    // Leave it zero.
    uint8_t reserved[5];
} exuvia_scan_options;

// One reference on a stack, or one word that may be one. It can be copied.
typedef struct {
    uintptr_t value;
    // Whether it is known to be a reference, and so can be changed.
    bool precise;
    uint64_t opaque[5];
} exuvia_root;

// Sees the roots of one stack, and says whether the next scan should too, even if that stack does not run.
typedef bool (*exuvia_roots_fn)(void *data, uint64_t stack_id, const exuvia_root *roots, size_t count);

// Uses a scan, which it does not free.
typedef void (*exuvia_collect_fn)(void *data, exuvia_scan *scan);

// A place in a compiled frame that holds a reference.
typedef struct {
    // From the frame pointer.
    int32_t offset;
    // 8, or 4 for a compressed reference.
    uint32_t size;
} exuvia_map_slot;

// Sees a heap reference that a body embeds.
typedef void (*exuvia_heap_word_fn)(void *data, exuvia_data_word word, uint64_t value);

// Makes a collector that has seen none of the cache's stacks.
exuvia_status exuvia_collector_new(exuvia_cache *cache, exuvia_collector **collector);

// Frees it. A scan that is open may go on.
exuvia_status exuvia_collector_free(exuvia_collector *collector);

// Fills `options` for a conservative, concurrent scan of the stacks that have run. `size` is its sizeof.
exuvia_status exuvia_scan_options_init(exuvia_scan_options *options, size_t size);

// Opens a scan, once every thread has answered it or stopped. `options` may be null for the defaults.
exuvia_status exuvia_scan_new(exuvia_collector *collector, const exuvia_scan_options *options, exuvia_scan **scan);

// Calls `visit` for each stack that no call has visited yet. To split the work, call it from several threads.
exuvia_status exuvia_scan_visit(exuvia_scan *scan, exuvia_roots_fn visit, void *data);

// As exuvia_scan_visit, for only the stacks that threads have, or have mounted since the scan began. While the threads
// run, call it again once nothing else is left to trace. The result of `visit` is ignored.
exuvia_status exuvia_scan_visit_running(exuvia_scan *scan, exuvia_roots_fn visit, void *data);

// Calls `visit` for one parked stack, by its exuvia_stack_id, whether or not it has run. It does not if that stack has
// ended, or is among those of exuvia_scan_visit_running. The result of `visit` is ignored.
// A fiber that you have not visited must never run again, since its references were neither traced nor updated.
exuvia_status exuvia_scan_visit_parked(exuvia_scan *scan, uint64_t stack_id, exuvia_roots_fn visit, void *data);

// Has the next visits give each stack again that has been given so far, with its roots as they are now. The scan has
// the threads stopped, and no visit is under way.
exuvia_status exuvia_scan_rewind(exuvia_scan *scan);

// Stores `value` in the slot of a precise root, from any thread, while the scan has the threads stopped.
exuvia_status exuvia_scan_set(exuvia_scan *scan, const exuvia_root *root, uintptr_t value);

// Lets stopped threads go on. Each stack is still visited as it was at the stop.
exuvia_status exuvia_scan_resume_threads(exuvia_scan *scan);

// Ends the scan, on any thread, and lets stopped threads go on.
exuvia_status exuvia_scan_free(exuvia_scan *scan);

// Runs a cycle in the same walk as a scan, which it lends to `collect`. The caller counts as blocked.
exuvia_status exuvia_reclaim_during(exuvia_collector *collector,
                                    const exuvia_scan_options *options,
                                    exuvia_collect_fn collect,
                                    void *data,
                                    exuvia_cycle *cycle);

// Says where a frame keeps its references during the call that ends at `return_offset`.
exuvia_status exuvia_region_stack_map(exuvia_region *region,
                                      size_t return_offset,
                                      const exuvia_map_slot *slots,
                                      size_t count);

// Declares a data word that holds a heap reference. Write its value and publish it while running in the cache, with
// no safepoint in between.
exuvia_status exuvia_region_heap_word(exuvia_region *region, size_t offset, exuvia_data_word *word);

// Calls `visit` for each such word of a body that has not been freed. It may call exuvia_patch, during a scan too.
exuvia_status exuvia_heap_words(exuvia_cache *cache, exuvia_heap_word_fn visit, void *data);

// The same, for the words whose values lie in one of the ranges, such as a nursery's. It takes no time for the others.
exuvia_status exuvia_heap_words_in(exuvia_cache *cache,
                                   const exuvia_range *heap,
                                   size_t heap_count,
                                   exuvia_heap_word_fn visit,
                                   void *data);

// Says that `address` has just been stored where `code_roots` will find it. Call it before the next safepoint.
exuvia_status exuvia_note_stored(exuvia_cache *cache, uintptr_t address);

// ==== Looking inside a cache.

// What the code lies in.
typedef enum {
    EXUVIA_BACKING_OTHER = 0,
    EXUVIA_BACKING_MEMFD = 1,
    EXUVIA_BACKING_SHARED_MEMORY = 2,
    EXUVIA_BACKING_PRIVATE = 3,
    EXUVIA_BACKING_SECTION = 4,
} exuvia_backing;

// How new code is made visible to every core.
typedef enum {
    EXUVIA_COHERENCE_OTHER = 0,
    EXUVIA_COHERENCE_MEMBARRIER = 1,
    EXUVIA_COHERENCE_UNMAPPING = 2,
    EXUVIA_COHERENCE_REMAPPING = 3,
    EXUVIA_COHERENCE_FLUSHING = 4,
} exuvia_coherence;

// What keeps a retired body alive.
typedef enum {
    EXUVIA_HELD_OTHERWISE = 0,
    EXUVIA_HELD_BY_STACK = 1,
    EXUVIA_HELD_BY_PINS = 2,
    EXUVIA_HELD_BY_CALLER = 3,
    // `code_roots` reports it.
    EXUVIA_HELD_BY_HEAP = 4,
    // A thread that never attached. `stack_id` is the system's id of it.
    EXUVIA_HELD_BY_THREAD = 5,
    // A stack from exuvia_add_fiber_stack. `stack_id` is its lowest address.
    EXUVIA_HELD_BY_FIBER = 6,
    // A call that asks nothing, whose frames are never read, and which may have reached the body.
    EXUVIA_HELD_BY_CALL = 7,
} exuvia_holder_kind;

// The counters. A later version may add fields at the end.
typedef struct {
    // Bodies ever published.
    uint64_t installed;
    // Bodies ever retired, the evicted and the invalidated among them.
    uint64_t retired;
    uint64_t evicted;
    uint64_t invalidated;
    uint64_t freed;
    // Cycles that ran to their end.
    uint64_t cycles;
    // Cycles that gave up on a thread.
    uint64_t failed_cycles;
    uint64_t stacks_walked;
    // Parked stacks known to hold code, as of the last cycle.
    size_t summarised_stacks;
    // Bytes now reserved, current or retired.
    size_t used_bytes;
    size_t peak_bytes;
    // What invalidated bodies keep for their frames, outside the capacity.
    size_t pad_bytes;
    size_t resident_bytes;
    // Where the code can lie.
    exuvia_range code;
    exuvia_backing backing;
    exuvia_coherence coherence;
    // About how much the cache takes to keep track of its bodies and their entries, without symbols and attachments.
    size_t metadata_bytes;
} exuvia_stats;

// Sees a symbol, which is good until this returns; or null.
typedef void (*exuvia_symbol_fn)(void *data, const exuvia_symbol *symbol);

// The fields of other kinds are zero.
typedef struct {
    exuvia_holder_kind kind;
    // The stack, and where its youngest such frame or word points.
    uint64_t stack_id;
    uintptr_t address;
    size_t pins;
    exuvia_body caller;
} exuvia_holder;

// A retired body that has not been freed.
typedef struct {
    exuvia_location location;
    // If there are none, the next cycle frees it. At most 16 are stacks.
    const exuvia_holder *holders;
    size_t holder_count;
    // How many stacks hold it, listed or not.
    size_t stacks;
} exuvia_retained_body;

// Sees a body, which is good until this returns.
typedef void (*exuvia_retained_fn)(void *data, const exuvia_retained_body *body);

// Fills `stats`. `size` is its sizeof.
exuvia_status exuvia_cache_stats(exuvia_cache *cache, exuvia_stats *stats, size_t size);

// Finds the published body that `address` lies in, or just past. A signal handler may call it. It gives false, and
// no message, if there is none or the handle is bad.
bool exuvia_lookup(exuvia_cache *cache, uintptr_t address, exuvia_location *location);

// Calls `visit` once, with the symbol of `body`; or with null, if it has none or has been freed.
exuvia_status exuvia_find_symbol(exuvia_cache *cache, exuvia_body body, exuvia_symbol_fn visit, void *data);

// Walks all stacks afresh, and then calls `visit` for each retired body that has not been freed, oldest first.
exuvia_status exuvia_retained(exuvia_cache *cache, exuvia_retained_fn visit, void *data);

#ifdef __cplusplus
}
#endif

#include "exuvia_inline.h"

#ifdef __cplusplus
extern "C" {
#endif

// ==== The two halves of a call that asks nothing.

// Opens a call of the entry's current body. Call its address from this function, unless that is zero, and then end it.
#ifdef __GNUC__
__attribute__((always_inline)) static inline exuvia_call exuvia_call_begin(exuvia_entry *entry) {
#ifdef EXUVIA_INLINES
    return exuvia_inline_call_begin(entry, __builtin_frame_address(0));
#else
    return exuvia_call_begin_at(entry, __builtin_frame_address(0));
#endif
}
#else
static inline exuvia_call exuvia_call_begin(exuvia_entry *entry) { return exuvia_call_begin_at(entry, NULL); }
#endif

// Ends the call, on any thread. One that is never ended, as after a longjmp, keeps its code until the thread exits on whose
// own stack it began. It may still be ended after that.
static inline void exuvia_call_end(exuvia_call call) {
#if defined(__GNUC__) && !defined(EXUVIA_IS_SANITIZED)
    if (call.opaque) __atomic_store_n(call.opaque, 0, __ATOMIC_RELEASE);
#else
    exuvia_call_finish(call);
#endif
}

// Makes the compiler keep `pointer` in a register or on the stack until here, so that what it points into is not released
// before. Use it after the last access that reaches such memory by way of the heap.
static inline void exuvia_keep_alive(const void *pointer) {
#ifdef __GNUC__
    __asm__ __volatile__("" : : "r"(pointer) : "memory");
#else
    const void *volatile kept = pointer;
    (void)kept;
#endif
}

#ifdef __cplusplus
}
#endif

#endif
