//! The programs in `examples/`.

use testkit::Example;

use crate::support::Script;

/// Programs that are too big for a debug build as they stand, with a smaller argument and its
/// answer. A release build runs them at full size.
const SMALLER: [(&str, &str, &str); 4] = [
    ("fib", "25", "75025\n"),
    ("parked", "20000", "200050000\n"),
    ("pingpong", "20000", "20000\n"),
    ("skynet", "10000", "49995000\n"),
];

fn every_example_meets_its_expectations(options: &str) {
    let mut examples = Example::plain();
    // It prints timings, and has a test of its own.
    examples.retain(|example| example.name != "unload");
    assert!(examples.len() >= 6, "only {} examples were found", examples.len());
    for Example { name, source, args, expected } in &examples {
        let (args, expected) = match SMALLER.iter().find(|smaller| smaller.0 == name) {
            Some(&(_, args, expected)) if cfg!(debug_assertions) => (args, expected),
            _ => (args.as_str(), expected.as_str()),
        };
        Script::new(source).run(&format!("{args} {options}")).printed(expected);
    }
}

#[test]
fn examples_print_what_they_expect() {
    every_example_meets_its_expectations("");
}

#[test]
fn examples_print_what_they_expect_with_two_homes() {
    every_example_meets_its_expectations("--homes 2");
}

#[test]
fn examples_print_what_they_expect_under_stop_the_world() {
    every_example_meets_its_expectations("--reclaim stop-the-world");
}

#[test]
fn unload_walks_the_parked_tasks_once_and_not_in_every_cycle() {
    for options in ["", "--homes 2"] {
        let (run, stats) = Script::example("unload").run_with_stats(&format!("20000 {options}"));
        assert_eq!(
            run.success().lines().filter(|line| line.starts_with("unload_ns ")).count(),
            101
        );
        assert_eq!(stats["bodies_freed"], 101);
        assert!((20_000..60_000).contains(&stats["stacks_walked"]), "{stats:?}");
    }
}

fn skynet_is_exact_under_churn(reclaim: &str) {
    let leaves: u64 = if cfg!(debug_assertions) { 100_000 } else { 1_000_000 };
    for carriers in [1, 2, 112] {
        let (run, stats) = Script::example("skynet").run_with_stats(&format!(
            "{leaves} --recompile-every 1ms --verify --reclaim {reclaim} --carriers {carriers}"
        ));
        run.printed(&format!("{}\n", leaves * (leaves - 1) / 2));
        assert_eq!(stats["tasks_spawned"], (10 * leaves - 1) / 9);
        assert!(stats["bodies_retired"] > 0, "{stats:?}");
    }
}

#[test]
fn skynet_is_exact_under_churn_with_the_concurrent_reclaimer() {
    skynet_is_exact_under_churn("concurrent");
}

#[test]
fn skynet_is_exact_under_churn_with_stop_the_world() {
    skynet_is_exact_under_churn("stop-the-world");
}
