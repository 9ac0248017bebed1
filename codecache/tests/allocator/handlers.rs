//! Linux threads that are in a signal handler on an alternate stack, and so have live frames on two stacks.

use crate::support::*;

const SS_AUTODISARM: libc::c_int = 1 << 31;

#[derive(Clone, Copy)]
enum Memory {
    Heap,
    Local { flags: libc::c_int },
}

/// Runs `work` under `inner` in a handler, which has interrupted `outer`.
fn in_handler(place: Memory, [outer, inner]: [&Function; 2], work: &dyn Fn()) {
    type Errand<'a> = (&'a Function, &'a dyn Fn());
    static ERRAND: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: libc::c_int) {
        // SAFETY: the thread has just stored it, and raises the signal itself.
        let (function, work) = unsafe { &*(ERRAND.load(SeqCst) as *const Errand) };
        function.inside(work);
    }
    let mut heap = vec![0_u8; 256 << 10];
    let mut local = [0_u8; 128 << 10];
    let (memory, ss_flags) = match place {
        Memory::Heap => (&mut heap[..], 0),
        Memory::Local { flags } => (&mut local[..], flags),
    };
    let stack =
        libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags, ss_size: memory.len() };
    let errand: Errand = (inner, work);
    // SAFETY: the memory outlives the signal, and the handler has the right type.
    unsafe {
        let (mut former, mut action) = (stack, std::mem::zeroed::<libc::sigaction>());
        (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, libc::SA_ONSTACK);
        assert_eq!(libc::sigaltstack(&stack, &mut former), 0);
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        ERRAND.store((&raw const errand).expose_provenance(), SeqCst);
        outer.inside(|| _ = libc::raise(libc::SIGUSR1));
        libc::sigaltstack(&former, std::ptr::null_mut());
    }
}

fn waiting_handler_keeps_both(place: Memory, spins: bool, prepare: fn(&CodeCache)) {
    in_own_process(|| {
        let (cache, state) = (cache(), Arc::new(AtomicU8::new(0)));
        let all = [(); 3].map(|()| Function::calling_back(&cache));
        let ([outer, inner, _], shared, flag) = (all.clone(), cache.clone(), state.clone());
        let waiter = Waiter::new(move |wait| {
            prepare(&shared);
            in_handler(place, [&outer, &inner], &|| {
                wait();
                flag.fetch_add(1, SeqCst);
                while flag.load(SeqCst) == 1 {}
            });
        });
        let _ends_spinning = testkit::OnDrop(|| state.store(2, SeqCst));
        if spins {
            waiter.step();
            wait_until(|| state.load(SeqCst) == 1);
        }
        all.iter().for_each(|it| it.free(&cache));
        assert_eq!(all.map(|it| it.survives(&cache)), [true, true, false]);
    });
}

#[test]
fn sleeping_handler_keeps_the_frames_of_both_stacks() {
    waiting_handler_keeps_both(Memory::Heap, false, |_| ());
}

#[test]
fn sleeping_handler_of_an_idle_carrier_keeps_the_frames_of_both_stacks() {
    waiting_handler_keeps_both(Memory::Heap, false, |it| it.registry().attach_thread().unwrap());
}

#[test]
fn handler_that_sleeps_on_a_local_variable_keeps_the_frames_of_both_stacks() {
    waiting_handler_keeps_both(Memory::Local { flags: 0 }, false, |_| ());
}

#[test]
fn handler_that_runs_on_a_local_variable_keeps_the_frames_of_both_stacks() {
    waiting_handler_keeps_both(Memory::Local { flags: 0 }, true, |_| ());
}

#[test]
fn handler_that_runs_on_a_disarmed_local_variable_keeps_the_frames_of_both_stacks() {
    waiting_handler_keeps_both(Memory::Local { flags: SS_AUTODISARM }, true, |_| ());
}

#[test]
fn handler_that_reclaims_on_a_disarmed_local_variable_keeps_the_frames_of_both_stacks() {
    in_own_process(|| {
        let cache = cache();
        let all = [(); 2].map(|()| Function::calling_back(&cache));
        let reclaim = || {
            all.iter().for_each(|it| it.free(&cache));
            assert_eq!(cache.reclaim().unwrap().freed, 0);
        };
        on_clean_stack(|| {
            in_handler(Memory::Local { flags: SS_AUTODISARM }, all.each_ref(), &reclaim)
        });
    });
}
