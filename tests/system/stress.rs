//! The programs in `examples/stress`, under constant recompilation with every free verified.
//!
//! Each runs under both reclaimers, with the default number of homes and with two. A run must print what its `// expect:`
//! lines say, and must have freed code. A debug build runs some of them at smaller sizes.

use exuvia::{Error, Options, Program, Vm};
use testkit::Example;

use crate::support::Script;

const MODES: [&str; 4] = [
    "--reclaim concurrent",
    "--reclaim concurrent --homes 2 --invalidate-every 3ms",
    "--reclaim stop-the-world --invalidate-every 3ms",
    "--reclaim stop-the-world --homes 2",
];

/// Smaller arguments and their output, for the runs that would take a debug build too long.
fn smaller(name: &str, mode: &str) -> Option<(&'static str, &'static str)> {
    match (name, mode.contains("--homes")) {
        _ if !cfg!(debug_assertions) => None,
        ("endurance", _) => Some(("12 100", "12 exact waves\n")),
        ("pingpongs", true) => Some(("60000", "60000 round trips\n")),
        ("skynet_rounds", false) => Some(("10 10000", "10 exact rounds\n")),
        ("skynet_rounds", true) => Some(("10 1000", "10 exact rounds\n")),
        ("sleeps", true) => Some(("100 20", "2000 sleeps, none cut short\n")),
        ("walks", _) => Some(("8 15", "45 walks, and every task ran\n")),
        _ => None,
    }
}

fn survives_churn(name: &str) {
    let program = Example::named(name);
    let script = Script::new(&program.source);
    for mode in MODES {
        // Those two assert that parked frames keep their body.
        let mode = match name.ends_with("_window") {
            true => mode.trim_end_matches(" --invalidate-every 3ms"),
            false => mode,
        };
        let (args, expected) = smaller(name, mode).unwrap_or((&program.args, &program.expected));
        let (run, stats) = script
            .run_with_stats(&format!("{args} {mode} --carriers 2 --recompile-every 1ms --verify"));
        run.printed(expected);
        assert!(stats["bodies_freed"] > 0, "{mode}: {stats:?}");
    }
}

macro_rules! stress_programs {
    ($($name:ident)*) => {
        mod survives_churn {
            $(#[test] fn $name() { super::survives_churn(stringify!($name)); })*
        }

        #[test]
        fn every_program_has_a_test() {
            let names: Vec<_> = Example::stress().into_iter().map(|found| found.name).collect();
            assert_eq!(names, [$(stringify!($name)),*]);
        }
    };
}

stress_programs! {
    compiled_window deep_yield endurance interpreted_window nested pingpongs pinned_blocks
    skynet_rounds sleeps walks yields
}

/// The stack of a window program at `position`, oldest frame first: `C` compiled, `i` interpreted.
fn tiers(name: &str, position: usize) -> String {
    let mut options = Options::default();
    options.carriers = 1;
    let program = Program::parse(name, Example::named(name).source).unwrap();
    let ended = Vm::new(program, options).unwrap().run(&[position as i64], &mut std::io::sink());
    let Err(Error::Runtime(error)) = ended else { panic!("{ended:?}") };
    let [_park, levels @ .., _climber] = error.backtrace.frames() else { panic!("{error}") };
    levels.iter().rev().map(|frame| if frame.version.is_some() { 'C' } else { 'i' }).collect()
}

#[test]
fn windows_slide_along_a_stack_of_the_other_tier() {
    for (name, inside, outside) in [("compiled_window", "C", "i"), ("interpreted_window", "i", "C")]
    {
        for position in 0..=16 {
            let expected =
                outside.repeat(position) + &inside.repeat(4) + &outside.repeat(16 - position);
            assert_eq!(tiers(name, position), expected);
        }
    }
}
