//! OpenJ9's two bugs, planted in the real VM, are caught by `--verify` under Skynet.

use std::process::Command;

use stackwalk::planted::{Bug, VARIABLE};

use crate::support::{Finished, Script};

/// The options of the commands in `docs/verification.md`.
const CHURN: &str = "--carriers 2 --recompile-every 1ms --verify";

fn assert_verify_catches(bug: Bug, leaves: u32) {
    let skynet = Script::example("skynet");
    let run = Finished::of(skynet.command(&format!("{leaves} {CHURN}")).env(VARIABLE, bug.name()));
    assert_eq!((run.status, run.stdout.as_str()), (None, ""), "it should abort: {run:#?}");
    let names =
        ["verify failed: return address 0x", " is in body ", "about to be freed, on stack "];
    assert!(names.iter().all(|name| run.stderr.contains(name)), "{run:#?}");
}

#[test]
fn verify_catches_skipping_unmounted_continuations() {
    assert_verify_catches(Bug::SkipUnmounted, 1_000_000);
}

#[test]
fn verify_catches_missing_a_mount_in_progress() {
    assert_verify_catches(Bug::MissMountInProgress, 100);
}

#[test]
fn same_build_is_exact_with_nothing_planted() {
    Script::example("skynet").run(&format!("10000 {CHURN}")).printed("49995000\n");
}

#[test]
fn unknown_bug_is_refused_with_the_known_ones() {
    let skynet = Script::example("skynet");
    Finished::of(skynet.command("10").env(VARIABLE, "typo")).failed(2, "none of: skip-unmounted");
}

#[test]
fn halting_at_each_step_catches_both_bugs() {
    for (bug, schedule) in [
        (Bug::SkipUnmounted, "opened at Before"),
        (Bug::MissMountInProgress, "opened at At(MountBegun)"),
    ] {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.arg("switch_steps::walk_at_any_step").env(VARIABLE, bug.name());
        let run = Finished::of(&mut test);
        let caught = run.stdout.contains("was not seen once") && run.stdout.contains(schedule);
        assert!(run.status == Some(101) && caught, "{run:#?}");
    }
}
