//! Random programs behave alike however they are run.

#[path = "../generator/mod.rs"]
mod generator;

use std::ops::Range;

fn program(seed: u64) -> String {
    let mut choices = [0; 4096];
    fastrand::Rng::with_seed(seed).fill(&mut choices);
    generator::program(&choices)
}

const SEEDS: Range<u64> = 0..if cfg!(debug_assertions) { 40 } else { 400 };

#[test]
fn jit_recompilation_invalidation_and_yields_change_no_programs_behaviour() {
    let (mut freed, mut spawned, mut invalidated) = ([0; 4], 0, [0; 4]);
    for seed in SEEDS {
        println!("seed {seed}");
        for (mode, stats) in generator::assert_modes_agree(&program(seed)).iter().enumerate() {
            freed[mode] += stats.bodies_freed;
            invalidated[mode] += stats.bodies_invalidated;
            spawned += stats.tasks_spawned;
        }
    }
    assert!(!freed.contains(&0) && spawned > 0, "{freed:?} freed, {spawned} spawned");
    assert!(!invalidated[2..].contains(&0), "{invalidated:?} invalidated");
}

#[test]
fn seeds_cover_the_language() {
    let programs: Vec<_> = SEEDS.map(program).collect();
    for construct in [
        "yield();",
        "break;",
        "continue;",
        "else if",
        "while i",
        "for i",
        "spawn task",
        "spawn relay",
        "suspend(",
        "free(k",
        "redefine(",
        "reclaim(",
        "= twin",
        "p61",
        " / ",
        " << ",
        "-9223372036854775808",
    ] {
        assert!(programs.iter().any(|program| program.contains(construct)), "no {construct}");
    }
}

#[test]
#[should_panic = "the eager JIT differs from the interpreter"]
fn program_that_can_tell_the_modes_apart_is_caught() {
    generator::assert_modes_agree("fn main() { print(versions(main)); }");
}
