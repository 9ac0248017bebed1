// A thread ends, jumps and fails its system calls when its host pleases, whatever scopes it is in.

#include "support.h"
#include <errno.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <unistd.h>

static exuvia_cache *cache, *other;
static exuvia_entry *entry;
static atomic_int is_inside, is_over;
static bool is_precise;

static size_t stacks_of(exuvia_cache *of) {
    exuvia_cycle cycle;
    OK(exuvia_reclaim(of, &cycle));
    return cycle.stacks_walked;
}

static pthread_t start(void *(*run)(void *), void *data) {
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, run, data) == 0);
    return thread;
}

static void join(pthread_t thread) { EXPECT(pthread_join(thread, NULL) == 0); }

static void in_a_body(void *work) { call_through(entry, ((job *)work)->run, ((job *)work)->data, 0); }

// ==== Ending.

static void exit_running(void *unused) { pthread_exit(unused); }

static void wait_blocked(void *unused) {
    exuvia_scope blocked;
    (void)unused;
    OK(exuvia_block(&blocked));
    for (is_inside = 1;;) pause();
}

static void in_another_cache(void *unused) {
    exuvia_scope attached;
    OK(exuvia_enter(other, &attached));
    wait_blocked(unused);
}

static fiber *abandoned;

static void on_a_fiber(void *unused) { mount(abandoned = fiber_new(cache, wait_blocked, unused)); }

static void *in_a_scope(void *work) {
    exuvia_scope attached;
    OK(exuvia_enter(cache, &attached));
    in_a_body(work);
    abort();
}

static void *in_a_callback(void *work) {
    OK(exuvia_attach(cache, in_a_body, work));
    abort();
}

// With no compiled frame in the way, the cancellation unwinds the library's frames.
static void *in_a_bare_callback(void *work) {
    OK(exuvia_attach(cache, ((job *)work)->run, NULL));
    abort();
}

static void thread_that_ends_leaves_nothing(void *(*attach)(void *), void (*end)(void *)) {
    job work = {end, NULL};
    is_inside = 0;
    define_host(cache, entry);
    pthread_t thread = start(attach, &work);
    if (end != exit_running) {
        while (!is_inside) usleep(100);
        EXPECT(pthread_cancel(thread) == 0);
    }
    join(thread);
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 1 && stacks_of(cache) == 0 && stacks_of(other) == 0);
    if (abandoned) fiber_free(abandoned);
    abandoned = NULL;
}

static void cache_goes_with_the_last_thread_that_ended_in_it(void) {
    exuvia_cache *const lasting = cache;
    exuvia_entry *const lasting_entry = entry;
    job work = {wait_blocked, NULL};
    int drops = 0;
    is_inside = 0;
    cache = cache_of(defaults(EXUVIA_WALKER_CONSERVATIVE));
    exuvia_region *region = region_with(cache, host, host_end);
    OK(exuvia_region_attach(region, count, &drops));
    publish(cache, entry = entry_of(cache), region);
    pthread_t thread = start(in_a_scope, &work);
    while (!is_inside) usleep(100);
    OK(exuvia_entry_free(entry));
    OK(exuvia_cache_free(cache));
    EXPECT(drops == 0 && pthread_cancel(thread) == 0);
    join(thread);
    EXPECT(drops == 1);
    cache = lasting, entry = lasting_entry;
}

static pthread_key_t key;

static void attach_to_stay(void *unused) {
    exuvia_scope attached;
    (void)unused;
    OK(exuvia_attach_thread(cache));
    OK(exuvia_enter(cache, &attached));
    OK(exuvia_leave(&attached));
}

static void *set_key(void *attaches_first) {
    if (attaches_first) attach_to_stay(NULL);
    EXPECT(pthread_setspecific(key, &key) == 0);
    return NULL;
}

static void destructor_of_a_key_may_attach(void) {
    EXPECT(pthread_key_create(&key, attach_to_stay) == 0);
    join(start(set_key, NULL));
    join(start(set_key, &key));
    EXPECT(stacks_of(cache) == 0);
}

// ==== Jumping.

static jmp_buf handler;

static void jump(void *unused) {
    (void)unused;
    longjmp(handler, 1);
}

static void jump_blocked(void *unused) {
    exuvia_scope blocked;
    OK(exuvia_block(&blocked));
    jump(unused);
}

static void jump_from_an_upcall(void *unused) {
    exuvia_scope blocked, upcall;
    OK(exuvia_block(&blocked));
    OK(exuvia_enter(cache, &upcall));
    call_through(entry, jump, unused, 0);
}

static void jump_from_another_cache(void *unused) {
    exuvia_scope attached;
    OK(exuvia_enter(other, &attached));
    jump_blocked(unused);
}

static void jump_from_both_caches(void *unused) {
    exuvia_scope attached, again;
    OK(exuvia_enter(other, &attached));
    OK(exuvia_enter(cache, &again));
    jump(unused);
}

static void jump_from_a_callback(void *unused) { OK(exuvia_attach(cache, jump_blocked, unused)); }

// The body that is older than the scope stays, and the thread goes on as a running one.
static void catch_a_jump(void *work) {
    exuvia_scope scope;
    OK(exuvia_enter(cache, &scope));
    if (!setjmp(handler)) in_a_body(work);
    OK(exuvia_leave(&scope));
    OK(exuvia_entry_load(entry, NULL));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) == 0 && stacks_of(other) == 0);
}

static void leaving_a_scope_ends_those_that_a_jump_skipped(void (*raise_error)(void *)) {
    exuvia_scope scope;
    job work = {raise_error, NULL};
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    call_through(entry, catch_a_jump, &work, 0);
    OK(exuvia_leave(&scope));
    EXPECT(freed(cache) == 1 && stacks_of(cache) == 0);
}

// The jump lands in the other cache. This one is then blocked as it was, and keeps only the body that is older.
static void catch_a_jump_in_another_cache(void *work) {
    exuvia_scope outer, scope, upcall;
    OK(exuvia_enter(other, &outer));
    OK(exuvia_enter(other, &scope));
    if (!setjmp(handler)) {
        OK(exuvia_enter(cache, &upcall));
        define_host(cache, entry);
        in_a_body(work);
    }
    OK(exuvia_leave(&scope));
    OK(exuvia_entry_retire(entry, NULL));
    EXPECT(freed(cache) >= is_precise && stats_of(cache).retired > stats_of(cache).freed);
    OK(exuvia_leave(&outer));
    OK(exuvia_entry_load(entry, NULL));
}

static void leaving_a_scope_ends_a_skipped_upcall_into_an_older_cache(void (*raise_error)(void *)) {
    exuvia_scope scope;
    job work = {raise_error, NULL};
    define_host(cache, entry);
    OK(exuvia_enter(cache, &scope));
    call_through(entry, catch_a_jump_in_another_cache, &work, 0);
    OK(exuvia_leave(&scope));
    EXPECT(freed(cache) >= 1 && stats_of(cache).retired == stats_of(cache).freed);
    EXPECT(stacks_of(cache) == 0 && stacks_of(other) == 0);
}

NOINLINE static void serve(bool fails) {
    exuvia_scope scope;
    OK(exuvia_enter(cache, &scope));
    if (fails) jump(NULL);
    OK(exuvia_leave(&scope));
}

static void scope_that_was_jumped_out_of_can_be_opened_again(void) {
    serve(!setjmp(handler));
    EXPECT(stacks_of(cache) == 0);
}

static void attach_and_return(void *unused) { OK(exuvia_attach(cache, count, &(int){0})), (void)unused; }

static void jump_once_a_foreign_fiber_has_attached(void *unused) {
    exuvia_scope blocked;
    fiber *foreign = fiber_new(NULL, attach_and_return, NULL);
    OK(exuvia_block(&blocked));
    EXPECT(switch_to(foreign, NULL));
    fiber_free(foreign);
    jump(unused);
}

static void next_call_after_a_jump_wakes_the_thread(void (*volatile callout)(void *)) {
    exuvia_scope scope;
    OK(exuvia_enter(cache, &scope));
    if (!setjmp(handler)) callout(NULL);
    OK(exuvia_entry_load(entry, NULL));
    OK(exuvia_leave(&scope));
}

// ==== Beside cycles and stops.

static void *fail_calls(void *unused) {
    exuvia_scope attached, blocked;
    while (!is_over) {
        errno = EDOM;
        OK(exuvia_enter(cache, &attached));
        OK(exuvia_safepoint());
        OK(exuvia_block(&blocked));
        EXPECT(errno == EDOM && close(-1) == -1);
        OK(exuvia_leave(&blocked));
        OK(exuvia_leave(&attached));
        EXPECT(errno == EBADF);
    }
    return unused;
}

static void scopes_keep_errno(void) {
    pthread_t threads[3];
    for (size_t index = 0; index < COUNT(threads); index++) threads[index] = start(fail_calls, NULL);
    for (int cycle = 0; cycle < 500; cycle++) freed(cache);
    is_over = 1;
    for (size_t index = 0; index < COUNT(threads); index++) join(threads[index]);
}

static void *attach_thread(void *unused) {
    OK(exuvia_attach_thread(cache));
    return unused;
}

static void threads_and_the_process_end_during_a_stop(void) {
    static exuvia_collector *collector;
    static exuvia_scan *scan;
    exuvia_scan_options options;
    attach_thread(NULL);
    OK(exuvia_collector_new(cache, &collector));
    OK(exuvia_scan_options_init(&options, sizeof options));
    options.stop = true;
    OK(exuvia_scan_new(collector, &options, &scan));
    join(start(attach_thread, NULL));
    exit(0);
}

int main(void) {
    void *(*const ways_in[])(void *) = {in_a_scope, in_a_callback, in_a_bare_callback};
    void (*const endings[])(void *) = {exit_running, wait_blocked, in_another_cache, on_a_fiber};
    void (*const jumps[])(void *) = {
        jump, jump_blocked, jump_from_an_upcall, jump_from_another_cache, jump_from_both_caches, jump_from_a_callback};
    const uint32_t walkers[] = {EXUVIA_WALKER_PRECISE, EXUVIA_WALKER_CONSERVATIVE};
    alarm(600);
    for (size_t walker = 0; walker < COUNT(walkers); walker++) {
        OK(exuvia_entry_free(entry));
        OK(exuvia_cache_free(cache));
        OK(exuvia_cache_free(other));
        cache = cache_of(defaults(walkers[walker])), other = cache_of(defaults(walkers[walker]));
        entry = entry_of(cache), is_precise = walkers[walker] == EXUVIA_WALKER_PRECISE;
        for (size_t way = 0; way < COUNT(ways_in); way++)
            for (size_t end = 0; end < COUNT(endings); end++) thread_that_ends_leaves_nothing(ways_in[way], endings[end]);
        for (size_t way = 0; way < COUNT(jumps); way++) {
            leaving_a_scope_ends_those_that_a_jump_skipped(jumps[way]);
            leaving_a_scope_ends_a_skipped_upcall_into_an_older_cache(jumps[way]);
        }
    }
    cache_goes_with_the_last_thread_that_ended_in_it();
    destructor_of_a_key_may_attach();
    scope_that_was_jumped_out_of_can_be_opened_again();
    next_call_after_a_jump_wakes_the_thread(jump_blocked);
    next_call_after_a_jump_wakes_the_thread(jump_once_a_foreign_fiber_has_attached);
    scopes_keep_errno();
    threads_and_the_process_end_during_a_stop();
}
