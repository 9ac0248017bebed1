//! System calls that fail, as under a container's seccomp profile or limits. The command ends with
//! an error that names the call, or goes on safely without it.

use std::os::unix::process::CommandExt;

use testkit::seccomp::{self, Compare, Denial};

use crate::support::{Finished, Script};

/// Needs a code cache, a compile, a cycle, a task's stack and a continuation's.
const PROGRAM: &str = "
    fn inner() { return 42; }
    fn task(out) { send(out, resume(cont inner(), 0)); }
    fn main() {
        let out = chan(0);
        compile(inner);
        recompile(inner);
        reclaim();
        spawn task(out);
        print(recv(out));
    }";

const STACK_BYTES: u64 = 16 << 20;

fn run_denying(denials: &[Denial<'_>], args: &str) -> Finished {
    let filter = seccomp::filter(denials);
    let script = Script::new(PROGRAM);
    let mut command = script.command(&format!("--carriers 2 {args}"));
    let confine =
        move || seccomp::apply_filter(&filter).map_err(|_| std::io::Error::last_os_error());
    // SAFETY: applying a filter makes two system calls, and neither locks nor allocates.
    unsafe { command.pre_exec(confine) };
    Finished::of(&mut command)
}

#[track_caller]
fn is_named(name: &str, denials: &[Denial<'_>], args: &str) {
    let run = run_denying(denials, args);
    run.failed(1, name);
    run.failed(1, "Operation not permitted");
    assert!(run.stderr.starts_with("error: ") && !run.stderr.contains("panicked"), "{run:#?}");
}

/// The loader maps too, so each case denies only one kind of mapping.
#[test]
fn mmap() {
    let has_flag = |flag: i32| (3, Compare::MaskedEq(flag as u64), flag as u64);
    let code = [has_flag(libc::MAP_SHARED)];
    is_named("mmap", &[(libc::SYS_mmap, &code)], "");
    let guest_stacks = [has_flag(libc::MAP_STACK | libc::MAP_NORESERVE)];
    is_named("mmap", &[(libc::SYS_mmap, &guest_stacks)], "");
    let thread_of_main = [has_flag(libc::MAP_STACK), (1, Compare::Ge, STACK_BYTES)];
    run_denying(&[(libc::SYS_mmap, &thread_of_main)], "").failed(1, " failed: ");
}

#[test]
fn second_view_of_anonymous_memory_has_a_substitute() {
    let second_view: Denial<'_> = (libc::SYS_mremap, &[(1, Compare::Eq, 0)]);
    let memfd: Denial<'_> = (libc::SYS_memfd_create, &[]);
    let run = run_denying(&[second_view], "--stats");
    run.printed("42\n");
    assert!(run.stderr.contains("a memfd"), "{run:#?}");
    is_named("memfd_create", &[second_view, memfd], "");
    run_denying(&[second_view, memfd], "--debug-info").printed("42\n");
}

#[test]
fn membarrier_has_a_substitute() {
    let sync_core = [(0, Compare::Eq, libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE as u64)];
    for conditions in [&[][..], &sync_core] {
        let run = run_denying(&[(libc::SYS_membarrier, conditions)], "--stats");
        run.printed("42\n");
        assert!(run.stderr.contains("unmapping"), "{run:#?}");
    }
}

#[test]
fn timer_create_matters_only_to_a_profile() {
    is_named("timer_create", &[(libc::SYS_timer_create, &[])], "--profile cpu.folded");
    run_denying(&[(libc::SYS_timer_create, &[])], "").printed("42\n");
}

#[test]
fn thread_creation() {
    // With no reclaimer, the first thread is the scheduler's.
    for args in ["", "--reclaim off"] {
        is_named("pthread_create", &[(libc::SYS_clone, &[]), (libc::SYS_clone3, &[])], args);
    }
}

/// Stacks then get their guards from `mprotect`, and no other advice is essential.
#[test]
fn madvise() {
    const MADV_GUARD_INSTALL: u64 = 102;
    let guards = [(2, Compare::Eq, MADV_GUARD_INSTALL)];
    run_denying(&[(libc::SYS_madvise, &guards)], "").printed("42\n");
    run_denying(&[(libc::SYS_madvise, &[])], "").printed("42\n");
}
