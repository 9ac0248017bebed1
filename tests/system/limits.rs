//! At a limit a program runs; past it, the refusal names the limit.

use exuvia::limits;

use crate::support::{Finished, Script, limited, repeated};

/// Asserts that the program for `limit` prints `expected`, and that the one for one more is refused.
#[track_caller]
fn holds_at(limit: usize, program: impl Fn(usize) -> String, expected: &str) {
    for mode in ["--jit off", "--jit eager"] {
        Script::new(program(limit)).run(mode).printed(expected);
    }
    Script::new(program(limit + 1)).run("").failed(2, &format!("limit of {limit}"));
}

#[test]
fn nesting() {
    let nest =
        |open: &'static str, middle: &'static str, close: &'static str, end: &'static str| {
            move |depth| {
                let nest = format!("{}{middle}{}{end}", open.repeat(depth), close.repeat(depth));
                format!("fn id(x) {{ return x; }} fn main() {{ {nest} print(1); }}")
            }
        };
    holds_at(limits::NESTING, nest("(", "1", ")", ";"), "1\n");
    holds_at(limits::NESTING, nest("-", "1", "", ";"), "1\n");
    holds_at(limits::NESTING, nest("id(", "1", ")", ";"), "1\n");
    holds_at(limits::NESTING, nest("for i in 0..1 {", "", "}", ""), "1\n");
    holds_at(
        limits::NESTING,
        nest("1 || 1 && 1 == 1 | 1 ^ 1 & 1 << 1 + 1 * (", "1", ")", ";"),
        "1\n",
    );
    Script::new(nest("(", "", "", "")(1_000_000)).run("").failed(2, "nested deeper");
}

#[test]
fn parameters() {
    let program =
        |count| format!("fn f({}) {{}} fn main() {{}}", repeated(count, |i| format!("p{i},")));
    holds_at(limits::PARAMETERS, program, "");
}

#[test]
fn locals() {
    let program =
        |count| format!("fn main() {{ {} }}", repeated(count, |i| format!("let v{i} = 1;")));
    holds_at(limits::LOCALS, program, "");
}

#[test]
fn source_size() {
    let script = Script::new("");
    let file = std::fs::File::create(script.path("test.exu")).unwrap();
    file.set_len(100 * limits::SOURCE_BYTES as u64).unwrap();
    script.run("").failed(2, "larger than the limit of 64 MiB");
}

#[test]
fn long_expressions_and_else_if_chains_are_not_nesting() {
    let terms = " + x".repeat(5000);
    let chain = repeated(1000, |i| format!("if x == {i} {{ print({i}); }} else "));
    let script = Script::new(format!("fn main(x) {{ print(0{terms}); {chain} {{}} }}"));
    for mode in ["--jit off", "--jit eager"] {
        script.run(&format!("999 {mode}")).printed("4995000\n999\n");
    }
}

#[test]
fn function_too_long_to_compile_is_interpreted() {
    let terms = " + x".repeat(limits::COMPILED_OPERATIONS);
    Script::new(format!("fn main(x) {{ print(0{terms}, compile(main)); }}"))
        .run("1 --jit eager")
        .printed(&format!("{} 0\n", limits::COMPILED_OPERATIONS));
}

#[test]
fn function_can_be_redefined_between_long_and_short() {
    let terms = " + x".repeat(3000);
    Script::new(format!(
        "fn f(x) {{ return x; }} fn long(x) {{ return 0{terms}; }}
         fn main() {{
            print(f(1), redefine(f, long), f(1), redefine(f, f), f(1), reclaim(), versions(f));
         }}"
    ))
    .run("--jit eager --verify")
    .printed("1 1 3000 1 1 2 1\n");
}

#[test]
fn continuation_depth() {
    let script = Script::new(
        "fn deeper(n) { if n { return 1 + resume(cont deeper(n - 1), 0); } }
         fn main(n) { compile(deeper); print(deeper(n)); }",
    );
    let limit = limits::CONTINUATION_DEPTH;
    script.run(&limit.to_string()).printed(&format!("{limit}\n"));
    script.run(&(limit + 1).to_string()).failed(1, &format!("limit is {limit} nested"));
}

#[test]
fn largest_channel_costs_nothing_until_it_is_filled() {
    let script =
        Script::new("fn main(n) { let c = chan(n); send(c, 1); sleep(50); print(recv(c)); }");
    script.run(&format!("{} --max-memory 100MiB", limits::CHANNEL_CAPACITY)).printed("1\n");
    script.run(&format!("{}", limits::CHANNEL_CAPACITY + 1)).failed(1, "outside the limits");
}

const RUNAWAYS: [&str; 4] = [
    "fn stuck(c) { recv(c); } fn main() { let c = chan(0); while 1 { spawn stuck(c); } }",
    "fn bomb() { while 1 { spawn bomb(); } } fn main() { bomb(); }",
    "fn main() { while 1 { chan(0); } }",
    "fn main() { resume(cont main(), 0); }",
];

#[test]
fn runaway_program_ends_at_the_memory_limit() {
    for source in RUNAWAYS {
        Script::new(source).run("--max-memory 64MiB").failed(1, "limit");
    }
}

#[test]
fn page_tables_count_as_memory() {
    // Each has a page and a page table, so the pages alone would fit.
    let script = Script::new(
        "fn nothing() {} fn main() { for i in 0..25000 { cont nothing(); } sleep(500); }",
    );
    script.run("--max-memory 180MB").failed(1, "reached the memory limit");
    script.run("--max-memory 400MB").printed("");
}

#[test]
fn dump_of_stacks_that_all_differ_fits_beside_them() {
    let script = Script::new(
        "fn descend(path, depth, ready) {
            if depth == 0 { send(ready, 0); return recv(chan(0)); }
            if path & 1 { return descend(path >> 1, depth - 1, ready); }
            return descend(path >> 1, depth - 1, ready);
         }
         fn main() {
            let ready = chan(0);
            for i in 0..10000 { spawn descend(i, 200, ready); recv(ready); }
            recv(ready);
         }",
    );
    // A debug build takes 85 MB, and two million frames decoded would take 64 more.
    script.run("--jit eager --max-memory 110MB").failed(1, "with 9997 other stacks");
}

fn with_address_space(script: &Script, args: &str, bytes: u64) -> Finished {
    let command = script.command(&format!("{args} --carriers 2"));
    Finished::of(&mut limited(command, libc::RLIMIT_AS, bytes))
}

#[test]
fn small_address_space_runs_programs_and_refuses_runaways() {
    with_address_space(&Script::example("skynet"), "10000", 512 << 20).printed("49995000\n");
    for source in RUNAWAYS {
        with_address_space(&Script::new(source), "", 512 << 20).failed(1, "error: ");
    }
    with_address_space(&Script::example("fib"), "10", 100 << 20).failed(1, "error: ");
}

#[test]
fn data_limit_runs_programs_or_is_named() {
    let under = |script: &Script, args: &str, mebibytes: u64| {
        let command = script.command(&format!("{args} --carriers 2"));
        Finished::of(&mut limited(command, libc::RLIMIT_DATA, mebibytes << 20))
    };
    let is_named = |run: Finished| {
        run.failed(1, "ulimit -d");
        assert!(!run.stderr.contains("ulimit -v"), "{run:#?}");
    };
    under(&Script::example("skynet"), "10000", 256).printed("49995000\n");
    under(&Script::example("parked"), "1000", 256).printed("502500\n");
    let sleeper = Script::new("fn main() { sleep(50); }");
    under(&sleeper, "", 48).printed("");
    // Under a lower limit, the kernel cannot load a static debug build at all.
    for mebibytes in [3, 5, 8, 12, 20] {
        is_named(under(&sleeper, "--code-cache 64KiB", mebibytes));
    }
    for source in RUNAWAYS {
        is_named(under(&Script::new(source), "", 128));
    }
}
