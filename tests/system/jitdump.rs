//! `--jitdump`, and the real perf on it.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::{EXUVIA, Script};

/// `early` and `late` run in turn at one address, each in a loop of its own.
const TENANTS: &str = r#"fn early(n) {
    let x = 1;
    while n > 0 { x = x * x * x * x + n; n -= 1; }
    return x;
}
fn late(n) {
    let x = 2;
    while n > 0 { x = x * x * x * x + n; n -= 1; }
    return x;
}
fn nothing(n) {}
fn main(n) {
    early(n);
    redefine(early, nothing);
    reclaim();
    late(n);
}
"#;

#[test]
#[ignore = "needs perf"]
fn perf_credits_a_reused_address_to_each_tenant_and_line() {
    let script = Script::new(TENANTS);
    let perf = |args: &str| script.run_tool("perf", args.split(' '));
    let record = "record -k mono -e cpu-clock:u -o raw.data --".split(' ');
    let run = "run test.exu 100000000 --jitdump".split(' ');
    script.run_tool("perf", record.chain([EXUVIA]).chain(run));
    perf("inject --jit -i raw.data -o perf.data");

    // The samples come in order of time.
    let samples = perf("script -F ip,sym");
    let mut addresses = BTreeMap::<_, BTreeSet<_>>::new();
    let mut tenants = Vec::new();
    for (address, name) in samples.lines().filter_map(|line| line.trim().split_once(' ')) {
        if let "early" | "late" = name {
            addresses.entry(name).or_default().insert(address);
            tenants.push(name);
        }
    }
    tenants.dedup();
    assert_eq!(tenants, ["early", "late"], "{addresses:?}");
    assert!(!addresses["early"].is_disjoint(&addresses["late"]), "no reuse: {addresses:?}");

    let report = perf("report --stdio --symbols early,late --sort symbol,srcline");
    for (name, line) in [("early", "test.exu:3"), ("late", "test.exu:8")] {
        let hottest = report.lines().find(|row| row.contains(&format!("[.] {name} ")));
        assert!(hottest.is_some_and(|row| row.split(' ').any(|word| word == line)), "{report}");
    }
}

#[test]
fn jitdump_goes_to_the_directory_given_or_stops_the_run() {
    let script =
        Script::new("fn middle() {} fn main() { for i in 0..4 { recompile(middle); } print(1); }");
    let refused = script.run("--jitdump=dumps");
    refused.failed(2, "open of dumps/jit-");
    assert_eq!(refused.stdout, "");

    std::fs::create_dir(script.path("dumps")).unwrap();
    script.run("--jit eager --jitdump=dumps").success();
    let file = std::fs::read_dir(script.path("dumps")).unwrap().next().unwrap().unwrap();
    let dump = std::fs::read(file.path()).unwrap();
    assert_eq!(dump.windows(7).filter(|name| name == b"middle\0").count(), 4);
}
