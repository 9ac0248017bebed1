//! Running one child process, and what the kernel says that it cost.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

#[derive(Debug)]
pub(crate) struct Finished {
    pub(crate) wall_time: Duration,
    pub(crate) peak_bytes: u64,
    pub(crate) stdout: String,
}

/// Runs `command` to a successful end, or kills it after `timeout`.
pub(crate) fn measure(command: &mut Command, timeout: Duration) -> Result<Finished> {
    // Files, since a reader of pipes would compete with the child for a core.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);

    let began = Instant::now();
    let mut child = command.spawn().with_context(|| cannot_start(command))?;
    let ended = ends_within(&child, timeout);
    let wall_time = began.elapsed();
    if !matches!(ended, Ok(true)) {
        child.kill().context("kill")?;
    }
    let (status, usage) = reap(child)?;

    ensure!(ended?, "still running after {timeout:?}");
    ensure!(status.success(), "{status}\n{}", text_of(stderr)?.trim_end());
    Ok(Finished { wall_time, peak_bytes: usage.ru_maxrss as u64 * 1024, stdout: text_of(stdout)? })
}

/// The standard output of a command that is not being measured.
pub(crate) fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| cannot_start(command))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    ensure!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Ok(stdout.into_owned())
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn ends_within(child: &Child, timeout: Duration) -> Result<bool> {
    // SAFETY: the call takes no pointer.
    let fd = check("pidfd_open", unsafe { libc::syscall(libc::SYS_pidfd_open, child.id(), 0) })?;
    // SAFETY: the descriptor is new, and ours alone.
    let fd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    let mut watched = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let millis = timeout.as_millis().try_into().unwrap_or(i32::MAX);
    // SAFETY: the array has the one element that we say it has.
    Ok(check("poll", unsafe { libc::poll(&mut watched, 1, millis) }.into())? == 1)
}

fn reap(child: Child) -> Result<(ExitStatus, libc::rusage)> {
    let mut status = 0;
    // SAFETY: it is made of integers.
    let mut usage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to our locals.
    check("wait4", unsafe { libc::wait4(child.id() as i32, &mut status, 0, &mut usage) }.into())?;
    Ok((ExitStatus::from_raw(status), usage))
}

pub(crate) fn check(call: &'static str, result: i64) -> Result<i64> {
    match result {
        -1 => Err(io::Error::last_os_error()).context(call),
        _ => Ok(result),
    }
}

fn text_of(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, timeout: Duration) -> Result<Finished> {
        measure(Command::new("sh").args(["-c", script]), timeout)
    }

    #[test]
    fn peak_memory_is_that_of_each_child_alone() {
        let large = shell("dd if=/dev/zero of=/dev/null bs=64M count=1", Duration::MAX).unwrap();
        let small = shell("echo 7", Duration::MAX).unwrap();
        assert!(large.peak_bytes >= 64 << 20 && small.peak_bytes < 64 << 20, "{large:?} {small:?}");
        assert_eq!(small.stdout, "7\n");
    }

    #[test]
    fn failure_gives_the_status_and_the_childs_message() {
        let error = shell("echo broken >&2; exit 3", Duration::MAX).unwrap_err();
        assert_eq!(error.to_string(), "exit status: 3\nbroken");
    }

    #[test]
    fn child_that_hangs_is_killed() {
        let error = shell("exec sleep 1000", Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.to_string(), "still running after 10ms");
    }
}
