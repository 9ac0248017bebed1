//! Tools that translate code, or stand in for the kernel. Each runs a program whose code is replaced at the
//! same addresses.

use std::process::Command;

use crate::support::{Finished, Script};

/// The bodies differ, so one that is run in place of another spoils the sum.
const PROGRAM: &str = "
    fn one() { return 1; }
    fn thousand() { return 1000; }
    fn million() { return 1000000; }
    fn main() {
        let sum = 0;
        for i in 0..30 {
            recompile(one); reclaim(); sum = sum + one();
            recompile(thousand); reclaim(); sum = sum + thousand();
            recompile(million); reclaim(); sum = sum + million();
        }
        print(sum);
    }";

fn is_right_under(tool: &str) {
    let run = |script: Script, args| {
        let (command, mut words) = (script.command(args), tool.split(' '));
        let mut wrapped = Command::new(words.next().unwrap());
        wrapped.args(words).arg(command.get_program()).args(command.get_args());
        Finished::of(wrapped.current_dir(script.path("")))
    };
    run(Script::example("skynet"), "1000 --recompile-every 1ms --verify").printed("499500\n");
    run(Script::new(PROGRAM), "").printed("30030030\n");
}

#[test]
#[ignore = "needs qemu-user"]
fn qemu() {
    is_right_under(&format!("qemu-{}", std::env::consts::ARCH));
}

#[test]
#[ignore = "needs valgrind"]
fn valgrind() {
    is_right_under("valgrind --quiet --tool=none --fair-sched=yes");
}

#[test]
#[ignore = "needs runsc, and root"]
fn gvisor() {
    is_right_under("runsc --network=none --ignore-cgroups do");
}
