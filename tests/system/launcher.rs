//! What a launcher leaves to the process: blocked or ignored signals, and a limit on the size of files.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{mem, ptr, thread};

use exuvia::ProfileFormat;

use crate::live::{Live, dump_with, eventually, vm, while_running};
use crate::support::{Finished, Script, limited};

const SIGNALS: [i32; 5] = [libc::SIGURG, libc::SIGPROF, libc::SIGINT, libc::SIGTERM, libc::SIGQUIT];

fn block_signals() {
    // SAFETY: all zeros is an empty set, and it is valid for each call.
    unsafe {
        let mut set = mem::zeroed();
        for signal in SIGNALS {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, ptr::null_mut());
    }
}

fn ignore_signals() {
    for signal in SIGNALS {
        // SAFETY: ignoring a signal has no preconditions.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// The command with its signals blocked, and with them ignored.
fn deafened(script: &Script, args: &str) -> [Command; 2] {
    [block_signals, ignore_signals].map(|deafen| {
        let mut command = script.command(args);
        let prepare = move || {
            deafen();
            Ok(())
        };
        // SAFETY: both functions make only calls that may come between `fork` and `exec`.
        unsafe { command.pre_exec(prepare) };
        command
    })
}

#[test]
fn cycle_reaches_a_spinning_carrier_despite_blocked_or_ignored_signals() {
    let script = Script::new(
        "fn f() {} fn hog(out) { send(out, 0); spin(100000); }
         fn main() {
            let out = chan(1); spawn hog(out); recv(out); sleep(50);
            compile(f); recompile(f); print(reclaim());
         }",
    );
    for mut command in deafened(&script, "--carriers 2") {
        Live::of(&mut command).prints("1");
    }
}

#[test]
fn profile_has_samples_despite_blocked_or_ignored_signals() {
    let script = Script::new(
        "fn burn() { for i in 0..500000 { nanos(); } }
         fn task(out) { send(out, burn()); }
         fn main() { let out = chan(0); spawn task(out); recv(out); burn(); }",
    );
    for mut command in deafened(&script, "--profile out.folded --profile-rate 1000") {
        assert_eq!(Finished::of(&mut command).stderr, "");
        let profile = fs::read_to_string(script.path("out.folded")).unwrap();
        assert!(profile.contains("task:2;burn") && profile.contains("main:3;burn"), "{profile}");
    }
}

#[test]
fn dump_and_ctrl_c_work_despite_blocked_or_ignored_signals() {
    let script = Script::new("fn main() { print(1); sleep(100000); }");
    for signal in [libc::SIGINT, libc::SIGTERM] {
        for mut command in deafened(&script, "") {
            let mut run = Live::of(&mut command);
            run.prints("1");
            run.dump_with(&["main"]);
            run.signal(signal);
            assert_eq!(run.end().0, Some(128 + signal));
        }
    }
}

#[test]
fn vm_is_reached_and_sampled_when_run_from_a_thread_that_blocks_signals() {
    let vm =
        vm("fn main() { while 1 { spin(100000); } }", |options| options.profile_rate = Some(1000));
    let folded = || {
        let mut text = Vec::new();
        vm.profile().unwrap().write(ProfileFormat::Folded, &mut text).unwrap();
        String::from_utf8(text).unwrap()
    };
    let run = || {
        block_signals();
        while_running(&vm, || {
            eventually(folded, |profile| profile.contains("main:1"));
            dump_with(&vm, "main");
            vm.interrupt();
        })
    };
    thread::scope(|scope| scope.spawn(run).join().unwrap().unwrap_err());
}

#[test]
fn file_size_limit_is_named_for_each_file_that_outgrows_it() {
    let script = Script::new("fn main() { print(1); sleep(100000); }");
    for (args, file) in [
        ("--profile out.svg", "out.svg"),
        ("--trace trace.json", "trace.json"),
        ("--stats-json stats.json", "stats.json"),
    ] {
        let mut run = Live::start(&script, args);
        run.prints("1");
        let limit = libc::rlimit { rlim_cur: 10, rlim_max: 10 };
        // SAFETY: `limit` is valid for the read, and the process is our child.
        let set = unsafe { libc::prlimit(run.id(), libc::RLIMIT_FSIZE, &limit, ptr::null_mut()) };
        assert_eq!(set, 0);
        run.signal(libc::SIGINT);
        let (status, said) = run.end();
        assert_eq!(status, Some(130), "{said}");
        assert!(said.contains(file) && said.contains("limit is 10 bytes (ulimit -f)"), "{said}");
    }
}

#[test]
fn file_size_limit_is_named_when_the_jitdump_outgrows_it() {
    let script =
        Script::new("fn f() {} fn main() { compile(f); for i in 0..600 { recompile(f); } }");
    for (limit, status) in [(1 << 16, 1), (10, 2)] {
        let run = Finished::of(&mut limited(
            script.command("--code-cache 16KiB --jitdump"),
            libc::RLIMIT_FSIZE,
            limit,
        ));
        run.failed(status, ".dump failed: File too large");
        run.failed(status, &format!("limit is {limit} bytes (ulimit -f)"));
    }
}

#[test]
fn file_size_limit_is_named_when_the_output_outgrows_it() {
    let script = Script::new("fn main() { while 1 { print(1234567890123456789); } }");
    let mut command = limited(script.command("--code-cache 64KiB"), libc::RLIMIT_FSIZE, 1 << 17);
    command.stdout(File::create(script.path("out")).unwrap());
    Finished::of(&mut command).failed(1, "the file size limit is 131072 bytes (ulimit -f)");
}
