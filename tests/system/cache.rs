//! Programs with more code than the cache holds.

use crate::support::{Script, repeated};

#[test]
fn ten_thousand_functions_run_in_a_tenth_of_their_size_and_hot_ones_stay() {
    const FUNCTIONS: usize = 10_000;
    let functions = repeated(FUNCTIONS, |i| format!("fn f{i}(x) {{ return x * 3 + {i}; }}\n"));
    // Handles of functions are consecutive, which spares the test ten thousand call sites.
    let script = Script::new(format!(
        "{functions}
         fn hot(x) {{ return x + 1; }}
         fn visit(f) {{ return hot(f(1)); }}
         fn main(count) {{
            let sum = 0;
            for i in 0..count {{ sum += visit(f0 + i); }}
            print(sum);
         }}"
    ));

    let size = |count| script.run_with_stats(&format!("{count} --jit eager")).1["code_bytes_peak"];
    let tenth = 10 * (size(1 + FUNCTIONS / 100) - size(1));
    let (run, stats) =
        script.run_with_stats(&format!("{FUNCTIONS} --jit eager --code-cache {tenth}"));
    run.printed(&format!("{}\n", (0..FUNCTIONS).map(|i| i + 4).sum::<usize>()));
    assert!(stats["code_bytes_peak"] <= tenth, "{stats:?}");
    assert!(stats["bodies_freed"] > FUNCTIONS as u64 * 3 / 4, "{stats:?}");
    // With `main`, `visit` and `hot`, once each: the last two were never evicted.
    assert_eq!(stats["bodies_compiled"], FUNCTIONS as u64 + 3, "{stats:?}");
}

#[test]
fn full_cache_interprets_until_there_is_room_again() {
    let padding = repeated(100, |i| format!("if x == {} {{ print(x); }}", i + 1));
    Script::new(format!(
        "fn work(x) {{ {padding} return suspend(0) + 1; }}
         fn main() {{
            let held = chan(1000);
            let count = 0;
            while recompile(work) {{
                let k = cont work(0);
                resume(k, 0);
                send(held, k);
                count += 1;
            }}
            let k = cont work(0);
            resume(k, 0);
            print(count > 1, versions(work) == count, resume(k, 1));
            for i in 0..count {{ assert(resume(recv(held), i) == i + 1); }}
            print(compile(work));
         }}"
    ))
    .run("--code-cache 64KiB --verify")
    .printed("1 1 2\n1\n");
}

#[test]
fn function_larger_than_the_cache_is_interpreted() {
    let body = repeated(2500, |i| format!("if x == {i} {{ print(x); }}"));
    let (run, stats) = Script::new(format!(
        "fn huge(x) {{ {body} }} fn main() {{ for i in -20..1 {{ huge(i); }} print(versions(huge)); }}"
    ))
    .run_with_stats("--code-cache 64KiB --jit eager");
    run.printed("0\n0\n");
    assert_eq!(stats["bodies_compiled"], 1);
}

#[test]
fn retired_code_is_freed_in_the_background() {
    let padding = repeated(100, |i| format!("if x == {i} {{ print(x); }}"));
    let (run, stats) = Script::new(format!(
        "fn work(x) {{ {padding} }}
         fn main() {{
            for i in 0..25 {{ recompile(work); }}
            while versions(work) == 25 {{ sleep(1); }}
         }}"
    ))
    .run_with_stats("--code-cache 256KiB");
    run.printed("");
    assert!(stats["code_bytes_peak"] < 200 << 10, "the cache was never full: {stats:?}");
}

#[test]
fn hot_code_that_does_not_fit_is_mostly_interpreted_and_not_compiled_at_each_call() {
    let functions = repeated(200, |i| {
        format!("fn f{i}(x) {{ for n in 0..3 {{ x = x * 3 + {i}; }} return x; }}\n")
    });
    let script = Script::new(format!(
        "{functions} fn main() {{ let x = 1; for r in 0..50 {{ for i in 0..200 {{ let f = f0 + i; x = f(x); }} }} print(x); }}"
    ));
    let (interpreted, (run, stats)) =
        (script.run("--jit off"), script.run_with_stats("--code-cache 4KiB"));
    run.printed(interpreted.success());
    assert!(stats["bodies_evicted"] > 0 && stats["bodies_compiled"] < 5000, "{stats:?}");
}
