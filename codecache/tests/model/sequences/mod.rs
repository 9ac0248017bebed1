//! The search for a sequence of operations on which the library and the reference differ.

mod calls;
mod changes;
mod drawing;
mod outsider;
mod player;
mod reference;
mod scans;
#[cfg(test)]
mod scenes;
mod script;
mod world;

use codecache::{Reclaimer, Walker};
use proptest::test_runner::{
    Config, RngSeed, TestCaseError, TestError, TestRunner, contextualize_config,
};
use std::cell::RefCell;
use std::collections::BTreeSet;
use world::World;

/// What has happened in a sequence, by which a search shows that it has tested anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Freed,
    KeptByFrame,
    KeptByCaller,
    KeptForOutsider,
    Cooled,
    Evicted,
    RangeKept,
    RangeReleased,
    Landed,
    /// A body was freed under its frames.
    Evacuated,
    RootMoved,
    /// A scan passed over a stack that had not run.
    StackSkipped,
}

impl Event {
    #[cfg(unix)]
    const ALL: [Self; 12] = [
        Self::Freed,
        Self::KeptByFrame,
        Self::KeptByCaller,
        Self::KeptForOutsider,
        Self::Cooled,
        Self::Evicted,
        Self::RangeKept,
        Self::RangeReleased,
        Self::Landed,
        Self::Evacuated,
        Self::RootMoved,
        Self::StackSkipped,
    ];
}

/// Plays `cases` sequences. The error has the shortest failing one that could be found. No other thread may be busy.
/// Proptest's variables, such as `PROPTEST_CASES` and `PROPTEST_RNG_SEED`, take precedence.
pub(crate) fn search(
    reclaimer: Reclaimer,
    walker: Walker,
    seed: u64,
    cases: u32,
) -> Result<BTreeSet<Event>, String> {
    let mut runner = TestRunner::new(contextualize_config(Config {
        cases,
        // Each kind of cache gets sequences of its own.
        rng_seed: RngSeed::Fixed(seed << 4 | (reclaimer as u64) << 2 | walker as u64),
        failure_persistence: None,
        max_shrink_iters: 4000,
        max_shrink_time: 60_000,
        ..Config::default()
    }));
    let seen = RefCell::new(BTreeSet::new());
    let outcome = runner.run(&drawing::case(), |(setup, script)| {
        let play = || player::play(World::new(reclaimer, walker, setup), script.clone());
        seen.borrow_mut().extend(apart(play).map_err(TestCaseError::fail)?);
        Ok(())
    });
    match outcome {
        Ok(()) => Ok(seen.into_inner()),
        Err(TestError::Abort(reason)) => Err(reason.to_string()),
        Err(TestError::Fail(reason, (setup, script))) => {
            let script = String::from_iter(script.iter().map(|op| format!("\n    {op:?}")));
            Err(format!("{reason}\n{reclaimer:?}, {walker:?}, {setup:?}{script}"))
        }
    }
}

/// Plays in a child process, so that a crash or a hang is a failure that can be shrunk like any other, and so that no
/// sequence meets the stale words of the last.
#[cfg(unix)]
fn apart(play: impl FnOnce() -> BTreeSet<Event>) -> Result<BTreeSet<Event>, String> {
    use std::io::{Read, Write};
    use std::os::unix::process::ExitStatusExt;

    let (mut reader, writer) = std::io::pipe().unwrap();
    let Some(child) = testkit::fork::fork() else {
        let (mut events, no_core) =
            (writer.try_clone().unwrap(), libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        // SAFETY: the limit is valid for the call.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core) };
        // A panic could not pass the frames of most bodies.
        std::panic::set_hook(Box::new(move |panic| {
            let _ = writeln!(&writer, "{panic}");
            end_process(1);
        }));
        events.write_all(&Vec::from_iter(play().into_iter().map(|it| it as u8))).unwrap();
        end_process(0);
    };
    let (mut said, mut status) = (Vec::new(), -1);
    drop(writer);
    reader.read_to_end(&mut said).unwrap();
    // SAFETY: the child is ours.
    while unsafe { libc::waitpid(child, &mut status, 0) } != child {}
    match std::process::ExitStatus::from_raw(status) {
        status if status.success() => {
            Ok(said.into_iter().map(|it| Event::ALL[usize::from(it)]).collect())
        }
        status => Err(format!("{}{status}", String::from_utf8_lossy(&said))),
    }
}

/// With no `fork`, the first failure ends the process, and is not shrunk.
#[cfg(windows)]
fn apart(play: impl FnOnce() -> BTreeSet<Event>) -> Result<BTreeSet<Event>, String> {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        end_process(1);
    }));
    Ok(play())
}

fn end_process(status: i32) -> ! {
    // SAFETY: it only ends the process.
    #[cfg(unix)]
    unsafe {
        libc::_exit(status)
    };
    #[cfg(windows)]
    std::process::exit(status)
}
