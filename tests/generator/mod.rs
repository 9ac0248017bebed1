//! Random guest programs, and the check that the way a program is run does not change what it does.
//! The property tests and the fuzzer share this.
//!
//! Each program must give the interpreter's output, value and runtime error with the eager JIT, with its yields removed,
//! under constant recompilation, and under constant invalidation. `cargo test` tries 40 seeds, or 400 in a release build.
//! All those modes share the front end, so a mistake there is left to the language's own tests. Coverage guides the fuzzer
//! through the VM and Cranelift, but not through compiled guest code.

mod choices;
mod writer;

use std::time::Duration;

use exuvia::{Error, Jit, Options, Program, Reclaim, Stats, Vm};
pub(crate) use writer::program;

/// What a program can be seen to do: its output, then the value of `main` or its runtime error.
type Behaviour = (String, Result<i64, String>);

/// Asserts that `source` behaves in every mode as it does in the interpreter. Gives the counters of
/// the runs that recompile or invalidate constantly.
pub(crate) fn assert_modes_agree(source: &str) -> [Stats; 4] {
    let (expected, _) = run(source, |options| options.jit = Jit::Off);
    let agrees = |mode: &str, source: &str, configure: fn(&mut Options)| {
        let (behaviour, stats) = run(source, configure);
        assert_eq!(behaviour, expected, "{mode} differs from the interpreter on\n{source}");
        stats
    };
    agrees("the eager JIT", source, |options| options.jit = Jit::Eager);
    agrees("the run without yields", &source.replace(writer::YIELD, ""), |_| ());
    [
        agrees("constant recompilation", source, |options| {
            churn(options);
            (options.jit, options.homes) = (Jit::Eager, Some(2));
        }),
        agrees("constant recompilation in a small cache", source, |options| {
            churn(options);
            (options.reclaim, options.code_cache) = (Reclaim::StopTheWorld, 4 << 10);
        }),
        agrees("constant invalidation", source, |options| {
            (options.invalidate_every, options.verify) = (Some(Duration::ZERO), true);
            (options.jit, options.homes) = (Jit::Eager, Some(2));
        }),
        agrees("invalidation at each yield", &invalidating_at_each_yield(source), |options| {
            (options.jit, options.code_cache, options.evict_parked) = (Jit::Eager, 16 << 10, true);
        }),
    ]
}

/// Every frame then goes on in the interpreter, wherever it is. Handles of functions are consecutive.
fn invalidating_at_each_yield(source: &str) -> String {
    let functions = source.lines().filter_map(|line| line.strip_prefix("fn ")?.split('(').next());
    let names = Vec::from_iter(functions);
    let (first, last) = (names[0], names[names.len() - 1]);
    source.replace(writer::YIELD, "everything();")
        + &format!(
            "fn everything() {{ for f in {first}..{last} + 1 {{ invalidate(f); }} yield(); }}"
        )
}

fn churn(options: &mut Options) {
    options.recompile_every = Some(Duration::ZERO);
    options.verify = true;
}

fn run(source: &str, configure: fn(&mut Options)) -> (Behaviour, Stats) {
    let program = Program::parse("generated.exu", source)
        .unwrap_or_else(|error| panic!("{error}\nin\n{source}"));
    let mut options = Options::default();
    options.carriers = 2;
    configure(&mut options);
    let vm = Vm::new(program, options).unwrap();
    let mut output = Vec::new();
    let ending = vm.run(&[], &mut output).map_err(|error| match error {
        Error::Runtime(error) if error.message == "division by zero" => error.to_string(),
        _ => panic!("{error}\nin\n{source}"),
    });
    ((String::from_utf8(output).unwrap(), ending), vm.stats())
}
