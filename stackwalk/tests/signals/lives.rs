//! Threads that are ending, and processes that fork.

use super::*;
use stackwalk::signal::{Error, Interrupter};
use std::ffi::c_void;

#[test]
fn thread_among_its_last_destructors_can_be_suspended() {
    type Errand = (mpsc::Sender<Thread>, mpsc::Receiver<()>);
    unsafe extern "C" fn last(errand: *mut c_void) {
        // SAFETY: it is the box below.
        let (introduce, finish) = *unsafe { Box::from_raw(errand.cast::<Errand>()) };
        introduce.send(Thread::current().unwrap()).unwrap();
        while finish.try_recv().is_err() {}
    }
    let ((introduce, introduced), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    // SAFETY: the destructor takes the box.
    let ending = thread::spawn(move || unsafe {
        let mut key = 0;
        assert_eq!(libc::pthread_key_create(&mut key, Some(last)), 0);
        libc::pthread_setspecific(
            key,
            Box::into_raw(Box::<Errand>::new((introduce, finished))).cast(),
        );
    });
    let outcome = introduced.recv().unwrap().suspend(shared_signal(), patiently()).map(drop);
    finish.send(()).unwrap();
    ending.join().unwrap();
    outcome.unwrap();
}

#[test]
fn two_handles_of_one_thread_nest() {
    let (introduce, introduced) = mpsc::channel();
    let mut introduce = Some(introduce);
    let worker =
        Worker::spawn(move || _ = introduce.take().map(|it| it.send(Thread::current().unwrap())));
    let (first, second) = (&worker.thread, introduced.recv().unwrap());
    let outer = first.suspend(shared_signal(), patiently()).unwrap();
    let pcs = second.suspend(shared_signal(), patiently()).map(|it| it.context().pc());
    let pc = outer.context().pc();
    drop(outer);
    assert_eq!(pcs.unwrap(), pc);
}

#[test]
fn suspending_leaves_errno_alone() {
    let worker = Worker::spawn(|| thread::sleep(MILLISECOND));
    for _ in 0..100 {
        // SAFETY: the address of `errno` is always valid.
        unsafe { *libc::__errno_location() = libc::EDOM };
        drop(worker.thread.suspend(Signal::deferred(), patiently()).unwrap());
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EDOM));
    }
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "the emulator's child cannot start a thread")]
fn child_of_a_fork_suspends_its_threads_whatever_the_parents_held() {
    let (held, own) = (Worker::spawn(|| thread::sleep(MILLISECOND)), Thread::current().unwrap());
    let target = held.thread.clone();
    let _suspender = Worker::spawn(move || drop(target.suspend(shared_signal(), patiently())));
    let mut interrupter = Some(Interrupter::start(shared_signal(), MILLISECOND).unwrap());
    for _ in 0..20 {
        testkit::fork::join(testkit::fork::fork(), || {
            let inherited = interrupter.take().unwrap();
            assert!(matches!(inherited.set_period(MILLISECOND), Err(Error::Forked)));
            drop(inherited);
            let lost = held.thread.suspend(shared_signal(), patiently()).map(drop);
            assert!(matches!(lost, Err(Error::Exited)), "{lost:?}");
            thread::scope(|scope| {
                scope.spawn(|| drop(own.suspend(shared_signal(), patiently()).unwrap()));
            });
        });
    }
}
