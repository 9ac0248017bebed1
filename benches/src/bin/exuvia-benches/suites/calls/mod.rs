//! What it costs to call compiled code.

mod guards;
mod steps;

use std::num::NonZero;

use anyhow::Result;

use super::Listing;
use crate::job::Unit::Nanoseconds;
use crate::job::{Benchmark, Job, Program, row};
use crate::peers::Peer;

pub(super) const BENCHMARKS: &[Listing] = &[
    Listing {
        name: "guards",
        about: "A call that asks nothing, against liburcu, crossbeam-epoch and an atomic count",
        build: |scale| guards(scale.million()),
    },
    Listing {
        name: "c",
        about: "Calls, mounts and installs from C, against the same from Rust",
        build: |scale| from_c(scale.million()),
    },
];

const BUILD_THE_C_API: &[&str] =
    &["cargo", "build", "--release", "--package", "exuvia-capi", "--target-dir", "{out}/.."];

/// Our own C API.
#[rustfmt::skip]
const C: &Peer = &Peer {
    name: "C",
    checks: &[&["cc", "--version"]],
    how_to_get: "put a C compiler on PATH as `cc`",
    build: &[
        BUILD_THE_C_API,
        &[
            "cc", "-O2", "-I../../codecache/capi/include", "c_api.c", "{out}/../release/libexuvia_capi.a",
            "-pthread", "-ldl", "-o", "{out}/c_api",
        ],
    ],
    run: &["{out}/c_api"],
};

#[rustfmt::skip]
const GUARDS_IN_C: &Peer = &Peer {
    build: &[
        BUILD_THE_C_API,
        &[
            "cc", "-O2", "-I../../codecache/capi/include", "guards.c", "{out}/../release/libexuvia_capi.a",
            "-pthread", "-ldl", "-o", "{out}/guards",
        ],
    ],
    run: &["{out}/guards"],
    ..*C
};

#[rustfmt::skip]
const LIBURCU: &Peer = &Peer {
    name: "liburcu",
    checks: &[&["pkg-config", "--modversion", "liburcu-memb"], &["cc", "--version"]],
    how_to_get: "install a C compiler, pkg-config and the library (Debian: gcc pkgconf liburcu-dev)",
    build: &[&["cc", "-O2", "urcu.c", "-lurcu-memb", "-pthread", "-o", "{out}/urcu"]],
    run: &["{out}/urcu"],
};

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Repeat a guarded call, as guards.c does from C
    Guard { guard: guards::Guard, place: guards::Place, times: NonZero<u64> },
    /// Repeat one step, as c_api.c does from C
    Step { step: steps::Step, times: NonZero<u64> },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::Guard { guard, place, times } => guard.run(place, times.get()),
            Self::Step { step, times } => step.run(times.get()),
        }
    }
}

fn guards(million: u64) -> Benchmark {
    let time = |program, guard: &str, place: &str, label: &str| {
        let (times, threads) = (10 * million, if place == "two-threads" { 2 } else { 1 });
        let job = Job::new(program, format!("{guard} {place} {times}"), Some(times * threads));
        job.reading("step_ns", Nanoseconds).called(label)
    };
    let rust = |guard, place, label| time(Program::Probe, &format!("guard {guard}"), place, label);
    let c = |guard, place, label| time(Program::Peer(GUARDS_IN_C), guard, place, label);
    let epoch = rust("epoch", "thread", "crossbeam-epoch");
    let liburcu = time(Program::Peer(LIBURCU), "", "thread", "liburcu");
    let [count, shared_count] =
        ["thread", "two-threads"].map(|place| rust("count", place, "an atomic count"));

    let mut rows = Vec::new();
    for language in ["Rust", "C"] {
        let ours = |guard, place| match language {
            "C" => c(guard, place, "Exuvia"),
            _ => rust(guard, place, "Exuvia"),
        };
        let row = |what, guard, place| row(format!("from {language}, {what}"), ours(guard, place));
        let one_thread = ours("invoke", "thread").called("one thread");
        rows.extend([
            row("a call that asks nothing", "invoke", "thread").cost(epoch.clone(), 1.0),
            row("the same", "invoke", "thread").cost(liburcu.clone(), 3.0),
            row("on two threads", "invoke", "two-threads").cost(one_thread, 1.5),
            row("the same", "invoke", "two-threads").beside(shared_count.clone()),
            row("on an unregistered fiber", "invoke", "fiber").cost(count.clone(), 3.0),
            row("entering and leaving `blocking`", "blocking", "thread").cost(count.clone(), 3.0),
        ]);
    }
    rows.extend([
        row("from C, the same in a large frame", c("blocking-far", "thread", "Exuvia"))
            .cost(count, 3.0),
        row("from C, a call that is not inlined", c("library", "thread", "Exuvia")).beside(epoch),
        row("from C, a safepoint", c("safepoint", "thread", "Exuvia"))
            .cost(rust("safepoint", "thread", "Rust"), 1.3),
    ]);
    Benchmark::new(3, rows)
}

fn from_c(million: u64) -> Benchmark {
    let steps = [
        ("a call through an entry", "call", "call", 20 * million),
        ("the same, reading its cell", "cell", "call", 20 * million),
        ("a mount and unmount", "mount", "mount", 10 * million),
        ("an install, in batches of 256", "install", "install", million / 10_000 * 2_560),
    ];
    let rows = steps.map(|(what, in_c, in_rust, times)| {
        let c = Job::new(Program::Peer(C), format!("{in_c} {times}"), Some(times));
        let rust = Job::new(Program::Probe, format!("step {in_rust} {times}"), Some(times));
        let time = |job: Job| job.reading("step_ns", Nanoseconds);
        let (row, rust) = (row(format!("from C, {what}"), time(c)), time(rust.called("Rust")));
        // Those two are calls of the library, which checks the handle and the thread.
        if matches!(in_c, "call" | "mount") { row.beside(rust) } else { row.cost(rust, 1.3) }
    });
    Benchmark::new(3, rows)
}
