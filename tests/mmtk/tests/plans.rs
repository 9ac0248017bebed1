//! Every list survives, and all old code is freed, under each plan. MMTk can start only once in a process.

use std::process::Command;

/// Says whether the plan has moved roots, and whether it has collected only a nursery.
fn run(plan: &str) -> (bool, bool) {
    let output = Command::new(env!("CARGO_BIN_EXE_exuvia-mmtk")).arg(plan).output().unwrap();
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    let report = String::from_utf8(output.stdout).unwrap();
    let count = |name: &str| -> usize {
        report.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    };
    assert!(count("collections") >= 8, "{report}");
    assert_eq!(count("stack_roots_moved") > 0, count("code_roots_moved") > 0, "{report}");
    (count("stack_roots_moved") > 0, count("nursery_collections") > 0)
}

#[test]
fn mark_compact_updates_the_roots_in_a_second_visit() {
    assert_eq!(run("MarkCompact"), (true, false));
}

#[test]
fn compressor_updates_the_roots_in_a_second_visit() {
    assert_eq!(run("Compressor"), (true, false));
}

#[test]
fn semi_space_moves_the_roots() {
    assert_eq!(run("SemiSpace"), (true, false));
}

#[test]
fn gen_immix_collects_its_nursery_from_the_stacks_that_have_run() {
    assert_eq!(run("GenImmix"), (true, true));
}

#[test]
fn mark_sweep_keeps_the_roots_in_place() {
    assert_eq!(run("MarkSweep"), (false, false));
}
