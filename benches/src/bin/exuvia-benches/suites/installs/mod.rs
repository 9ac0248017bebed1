//! What it costs to install code, and to keep it.

mod bodies;
mod churn;
mod redefine;

use std::num::NonZero;

use anyhow::Result;

use super::{Listing, sum_below};
use crate::format::grouped;
use crate::job::Unit::{Bytes, Count, Nanoseconds};
use crate::job::{Benchmark, Figure, Job, Program, row};
use crate::peers::Peer;

pub(super) const BENCHMARKS: &[Listing] = &[
    Listing {
        name: "churn",
        about: "Installing, retiring and freeing bodies",
        build: |scale| churn(scale.pick(300_000, 20_000)),
    },
    Listing {
        name: "bodies",
        about: "The memory that small bodies take beside their code",
        build: |scale| bodies(scale.million() / 2),
    },
    Listing {
        name: "pcre2",
        about: "PCRE2's JIT in the cache, against its own allocators and a reference count",
        build: |scale| pcre2(scale.million()),
    },
    Listing {
        name: "redefine",
        about: "Memory while one Cranelift function is redefined",
        build: |scale| redefine(scale.million() / 10),
    },
];

#[rustfmt::skip]
const ASMJIT: &Peer = &Peer {
    name: "AsmJit",
    checks: &[&["c++", "--version"], &["c++", "-std=c++17", "-M", "asmjit_churn.cpp"]],
    how_to_get: "install a C++ compiler and the library (Debian: g++ libasmjit-dev)",
    build: &[&[
        "c++", "-O2", "-std=c++17", "asmjit_churn.cpp", "-lasmjit", "-pthread", "-o", "{out}/asmjit_churn",
    ]],
    run: &["{out}/asmjit_churn"],
};

/// A job's first argument names one of the programs that the script builds.
#[rustfmt::skip]
const PCRE2: &Peer = &Peer {
    name: "PCRE2",
    checks: &[&["bash", "pcre2", "download", "{out}/pcre2"], &["c++", "-std=c++20", "--version"]],
    how_to_get: "install a C++20 compiler, and let `apt-get` fetch Debian's source of pcre2",
    build: &[
        &["cargo", "build", "--release", "--package", "exuvia-capi", "--target-dir", "{out}/.."],
        &["bash", "pcre2", "build", "{out}/pcre2", "{out}/../release/libexuvia_capi.a"],
    ],
    run: &["sh", "-c", r#"exec "$0/$@""#, "{out}/pcre2"],
};

#[rustfmt::skip]
const CRANELIFT_JIT: &Peer = &Peer {
    name: "cranelift-jit",
    checks: &[&[
        "cargo", "tree", "--locked", "--manifest-path", "cranelift_jit/Cargo.toml",
        "--package", "cranelift-jit", "--depth", "0",
    ]],
    how_to_get: "let `cargo` fetch the dependencies of benches/peers/cranelift_jit",
    build: &[&[
        "cargo", "build", "--release", "--locked",
        "--manifest-path", "cranelift_jit/Cargo.toml", "--target-dir", "{out}",
    ]],
    run: &["{out}/release/cranelift-jit-peer"],
};

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Install, retire and reclaim bodies, on the workload of asmjit_churn.cpp
    Churn(churn::Options),
    /// Install so many small bodies, and free them all
    Bodies {
        bodies: NonZero<usize>,
        /// Give each an entry
        #[arg(long)]
        entries: bool,
    },
    /// Redefine and call one Cranelift function
    Redefine { times: u32 },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::Churn(ref options) => churn::run(options),
            Self::Bodies { bodies, entries } => bodies::run(bodies.get(), entries),
            Self::Redefine { times } => redefine::run(times),
        }
    }
}

fn churn(bodies: u64) -> Benchmark {
    let live_bytes = churn::live_bytes_after(bodies);
    let ours = Job::new(Program::Probe, format!("churn {bodies}"), Some(live_bytes));
    let (single, batched) = (ours.with("--batch 1"), ours.with("--batch 256 --reclaim"));
    let asmjit = Job::new(Program::Peer(ASMJIT), bodies, Some(live_bytes));
    let time = |job: &Job| job.reading("body_ns", Nanoseconds);
    let busy = |job: &Job| time(&job.with("--busy"));
    let resident = |job: &Job| job.reading("resident_bytes", Bytes);
    let rows = [
        row("allocate and free, one at a time", time(&ours)).cost(time(&asmjit), 1.0),
        row("the same, while another thread is busy", busy(&ours)).cost(busy(&asmjit), 1.0),
        row("publish and retire, one at a time", time(&single)).cost(time(&asmjit), 1.0),
        row("the same, while another thread is busy", busy(&single)).cost(busy(&asmjit), 1.0),
        row("in batches of 256, with a cycle for each", time(&batched)).cost(time(&asmjit), 1.0),
        row("one at a time, with a cycle for each", time(&single.with("--reclaim")))
            .beside(time(&asmjit)),
        row("resident code under churn", resident(&batched))
            .cost(Figure::fixed("live bytes", live_bytes, Bytes), 1.4),
        row("resident code under churn", resident(&batched)).beside(resident(&asmjit)),
    ];
    Benchmark::new(2, rows)
}

fn bodies(count: u64) -> Benchmark {
    let kinds = [("", "with no entry", 100), ("--entries", "with its entry", 200)];
    let rows = kinds.map(|(flag, kind, limit)| {
        let job = Job::new(Program::Probe, format!("bodies {count} {flag}"), Some(count));
        let bytes = |name| job.reading(name, Bytes);
        let what = format!("memory beyond the code, for each of {} bodies {kind}", grouped(count));
        [
            row(what, bytes("body_bytes")).cost(Figure::fixed("the limit", limit, Bytes), 1.0),
            row("what `Stats` reports of it", bytes("reported_body_bytes"))
                .beside(bytes("body_bytes").called("the kernel's count")),
            row("what stays once all are freed", bytes("left_bytes"))
                .cost(bytes("full_bytes").called("before"), 0.1),
        ]
    });
    Benchmark::new(1, Vec::from_iter(rows.into_iter().flatten()))
}

fn pcre2(million: u64) -> Benchmark {
    let job = |label, work, times: u64| {
        Job::new(Program::Peer(PCRE2), format!("{work} {times}"), Some(times)).called(label)
    };
    let time = |job: &Job| job.reading("step_ns", Nanoseconds);
    // Enough for cycles to come due.
    let patterns = million / 125;
    let replacing = job("Exuvia", "exuvia replace", patterns);
    let leaking = job("PCRE2 that never frees", "stock leak", patterns);
    let counting = job("PCRE2 with `shared_ptr`", "stock count", patterns);
    let compiling = |label, work| time(&job(label, work, million / 50));
    let what = "a short match on each of two threads, while a third replaces the pattern";
    let matched = || row(what, time(&replacing));
    let compiled = || row("compile, match once and free", compiling("Exuvia", "exuvia compile"));
    let rows = [
        matched().speedup(time(&leaking), 0.97),
        matched().speedup(time(&counting), 1.5),
        row("bodies freed during that", replacing.reading("bodies_freed", Count)),
        compiled().cost(compiling("sljit's W^X allocator", "wx compile"), 1.0),
        compiled().beside(compiling("sljit's allocator with two views", "prot compile")),
        compiled().beside(compiling("sljit's writable code", "stock compile")),
    ];
    Benchmark::new(3, rows)
}

fn redefine(times: u64) -> Benchmark {
    let ours = Job::new(Program::Probe, format!("redefine {times}"), Some(sum_below(times)));
    let theirs = Job::new(Program::Peer(CRANELIFT_JIT), times, Some(sum_below(times)));
    let title = format!("{} redefinitions", grouped(times));
    let rows = [
        row(&title, ours.time()).beside(theirs.time()),
        row(format!("{title}, memory"), ours.memory()).beside(theirs.memory()),
    ];
    Benchmark::new(4, rows)
}
