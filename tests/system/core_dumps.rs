//! What a core dump of the command holds.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use crate::live::Live;
use crate::support::{Finished, Script, limited};

/// Each task computes a number that is nowhere in the source, and parks. Some go 2,000 calls deep first.
const PARKED: &str = "\
fn down(n, seed, ready, gate) {
    if n { return 1 + down(n - 1, seed, ready, gate); }
    let mark = seed * 1000003 + 81985529216486895;
    send(ready, 0);
    return mark + recv(gate);
}
fn main(tasks) {
    let ready = chan(0);
    let gate = chan(0);
    for i in 0..tasks { spawn down(2000 * (i % 50 == 0), i, ready, gate); recv(ready); }
    print(1);
    sleep(100000);
}";

fn dump(script: &Script, args: &str, signal: i32) -> PathBuf {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    assert!(pattern.starts_with("core"), "kernel.core_pattern is {pattern}");
    let mut run = Live::of(&mut limited(script.command(args), libc::RLIMIT_CORE, 1 << 30));
    run.prints("1");
    run.signal(signal);
    assert_eq!(run.killer(), Some(signal));
    let files = fs::read_dir(script.path("")).unwrap().map(|entry| entry.unwrap());
    let mut cores = files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"core"));
    cores.next().expect("no core was written").path()
}

#[test]
#[ignore = "needs a kernel.core_pattern that names a file in the working directory"]
fn core_holds_every_live_stack_and_not_the_reserved_space() {
    const TASKS: u64 = 300;
    for signal in [libc::SIGABRT, libc::SIGSEGV] {
        let script = Script::new(PARKED);
        let core =
            dump(&script, &format!("{TASKS} --carriers 2 --jit off --code-cache 1MiB"), signal);
        // Its length is what a pipe would carry. The homes alone reserve 4 GiB.
        let length = fs::metadata(&core).unwrap().len();
        assert!(length < 64 << 20, "{length} bytes");
        let mut missing: BTreeSet<u64> =
            (0..TASKS).map(|task| task * 1000003 + 81985529216486895).collect();
        for &word in fs::read(core).unwrap().as_chunks().0.iter().filter(|word| word[7] == 1) {
            missing.remove(&u64::from_ne_bytes(word));
        }
        assert_eq!(missing, BTreeSet::new());
    }
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "Rust reports no overflow of the main thread there")]
fn fault_is_still_reported_when_cores_are_on() {
    let script = Script::new(format!("fn main() {{ {}1{}; }}", "(".repeat(250), ")".repeat(250)));
    // One byte turns the handler on, and is too little for a core.
    let command = limited(script.exuvia("check test.exu"), libc::RLIMIT_CORE, 1);
    let run = Finished::of(&mut limited(command, libc::RLIMIT_STACK, 64 << 10));
    assert!(run.status.is_none() && run.stderr.contains("has overflowed its stack"), "{run:#?}");
}
