//! Runs one test in a session of its own, since a mutant may fork, allocate or loop without end.

use anyhow::Result;
use procfs::process::{Process, all_processes};
use procfs::{CurrentSI, KernelStats};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const MOST_MEMORY: u64 = 4 << 30;
const MOST_PROCESSES: usize = 500;

/// Seconds that a test has taken. Waiting for a core is no part of them, so they depend little on the machine's load.
#[derive(Clone, Copy, Default)]
pub(crate) struct Time {
    pub(crate) running: f64,
    /// With no thread that could run.
    pub(crate) asleep: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Passed,
    /// This includes taking too much memory, or starting too many processes.
    Failed,
    TimedOut {
        is_asleep: bool,
    },
}

pub(crate) fn run(mut command: Command, limit: Time) -> Result<(Ending, Time)> {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: `isolate` makes only system calls.
    let session = unsafe { command.pre_exec(isolate) }.spawn()?.id() as libc::pid_t;
    let (end, ended) = mpsc::channel();
    thread::spawn(move || end.send(wait_for(session)));
    let (mut time, mut last_look) = (Time::default(), Instant::now());
    let ending = loop {
        if let Ok((ending, running)) = ended.recv_timeout(BETWEEN_LOOKS) {
            time.running = running;
            break ending;
        }
        let usage = Usage::of(session)?;
        let elapsed = mem::replace(&mut last_look, Instant::now()).elapsed();
        time.running = usage.running;
        time.asleep += if usage.can_run { 0.0 } else { elapsed.as_secs_f64() };
        if usage.memory > MOST_MEMORY || usage.processes > MOST_PROCESSES {
            break Ending::Failed;
        } else if time.running > limit.running || time.asleep > limit.asleep {
            break Ending::TimedOut { is_asleep: time.running <= limit.running };
        }
    };
    // SAFETY: the group has only the test and what it has started.
    unsafe { libc::killpg(session, libc::SIGKILL) };
    Ok((ending, time))
}

fn isolate() -> io::Result<()> {
    let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: they change only this process.
    let results = unsafe {
        [
            libc::setsid(),
            libc::setrlimit(libc::RLIMIT_CORE, &no_core),
            // Ctrl-C does not reach another session.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL),
        ]
    };
    if results.contains(&-1) { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Gives how the child has ended, and the seconds for which it ran.
fn wait_for(child: libc::pid_t) -> (Ending, f64) {
    // SAFETY: it has only integers.
    let (mut status, mut usage) = (0, unsafe { mem::zeroed::<libc::rusage>() });
    // SAFETY: the child is ours, and both pointers are valid.
    assert_eq!(unsafe { libc::wait4(child, &mut status, 0, &mut usage) }, child);
    let seconds =
        [usage.ru_utime, usage.ru_stime].map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6);
    (if status == 0 { Ending::Passed } else { Ending::Failed }, seconds.iter().sum())
}

/// Of all the processes in a session.
#[derive(Default)]
struct Usage {
    processes: usize,
    memory: u64,
    running: f64,
    can_run: bool,
}

impl Usage {
    fn of(session: libc::pid_t) -> Result<Self> {
        let mut usage = Self::default();
        // SAFETY: it only asks.
        let is_member = |it: &Process| unsafe { libc::getsid(it.pid) } == session;
        // A process or a thread may end while it is being read, and is then left out.
        for process in all_processes()?.flatten().filter(is_member) {
            let (Ok(stat), Ok(threads)) = (process.stat(), process.tasks()) else { continue };
            let ticks = stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
            usage.processes += 1;
            usage.memory += stat.rss * procfs::page_size();
            usage.running += ticks as f64 / procfs::ticks_per_second() as f64;
            let mut states = threads.flatten().flat_map(|it| it.stat()).map(|it| it.state);
            usage.can_run = usage.can_run || states.any(|it| it == 'R');
        }
        Ok(usage)
    }
}

/// Whether the whole machine uses under a fifth of one core, over half a second.
pub(crate) fn cores_are_idle() -> Result<bool> {
    let busy = || {
        KernelStats::current()
            .map(|it| it.total.user_ms() + it.total.nice_ms() + it.total.system_ms())
    };
    let before = busy()?;
    thread::sleep(Duration::from_millis(500));
    Ok(busy()? - before < 100)
}
