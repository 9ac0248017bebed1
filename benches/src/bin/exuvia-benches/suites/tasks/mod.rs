//! How fast programs and their tasks run, on the VM and on continuations.

mod switch;

use std::num::NonZero;

use anyhow::Result;

use super::workload::{BEAM, BYTES_PER_TASK, GO, HOTSPOT, STOP_THE_WORLD, Workload};
use super::{LINEAR, Listing};
use crate::job::Unit::{Count, Nanoseconds};
use crate::job::{Benchmark, Job, Program, STATS_FILE, row};
use crate::sources::Source;

pub(super) const BENCHMARKS: &[Listing] = &[
    Listing {
        name: "skynet",
        about: "A tree of a million tasks, while its code is recompiled and freed",
        build: |scale| skynet(scale.million()),
    },
    Listing {
        name: "parked",
        about: "Holding a million tasks at once",
        build: |scale| parked(scale.million()),
    },
    Listing {
        name: "mixed",
        about: "The same, on stacks that are not alike",
        build: |scale| mixed(scale.million()),
    },
    Listing {
        name: "growth",
        about: "Holding ten million, and a million twice over",
        build: |scale| growth(scale.million()),
    },
    Listing {
        name: "pingpong",
        about: "Two tasks passing a value back and forth",
        build: |scale| pingpong(2 * scale.million()),
    },
    Listing {
        name: "fib",
        about: "Calls, with their entries, safepoints and stack checks",
        build: |scale| fib(scale.pick(42, 25)),
    },
    Listing {
        name: "sampling",
        about: "The cost of the CPU sampler",
        build: |scale| sampling(scale.pick(42, 36), scale.million()),
    },
    Listing {
        name: "switch",
        about: "A tracked resume and suspend",
        build: |scale| switch(10 * scale.million()),
    },
    Listing {
        name: "compile",
        about: "Compile time and memory, against the size of the source",
        build: |scale| compile(scale.pick(1_000, 20)),
    },
];

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Resume a continuation that suspends at once
    TrackedSwitch { trips: NonZero<u64> },
    /// The same with a corosensei coroutine
    BareSwitch { trips: NonZero<u64> },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::TrackedSwitch { trips } => switch::tracked(trips.get()),
            Self::BareSwitch { trips } => {
                switch::bare(trips.get());
                Ok(())
            }
        }
    }
}

fn skynet(leaves: u64) -> Benchmark {
    let work = Workload::skynet(leaves);
    let ours = work.ours().with(format!("--recompile-every 10ms --stats-json {STATS_FILE}"));
    let never_freed = ours.with("--reclaim off").called("reclaimer off");
    let carriers = |n| ours.with(format!("--carriers {n}")).called(format!("{n} carrier"));
    let long = Workload::skynet(10 * leaves);
    let churning = long.ours().with(format!("--recompile-every 3ms --stats-json {STATS_FILE}"));
    let time = || row(work.title(), ours.time());
    let memory = || row(format!("{}, memory", work.title()), ours.memory());
    let rows = [
        time().speedup(work.on(GO).time(), 6.0),
        time().beside(work.on(HOTSPOT).time()),
        time().beside(work.on(BEAM).time()),
        time().cost(never_freed.time(), 1.03),
        memory().below(work.on(GO).memory()),
        row("skynet on 2 carriers", carriers(2).time()).beside(carriers(1).time()),
        row(format!("{}, recompiling every 3 ms", long.title()), churning.time())
            .beside(churning.with("--reclaim off").called("reclaimer off").time()),
        row("bodies freed during that", churning.reading("bodies_freed", Count)),
    ];
    Benchmark::new(5, rows).needing(leaves * BYTES_PER_TASK)
}

fn parked(tasks: u64) -> Benchmark {
    let work = Workload::parked(tasks);
    let [hotspot, beam] = [HOTSPOT, BEAM].map(|peer| work.on(peer).once_is_enough());
    let time = || row(work.title(), work.ours().time());
    let memory = || row(format!("{}, memory", work.title()), work.ours().memory());
    let rows = [
        time().beside(work.on(GO).time()),
        time().beside(hotspot.time()),
        time().beside(beam.time()),
        row("the same, on memory that has lain idle", work.ours().on_idle_memory().time())
            .beside(work.on(GO).on_idle_memory().time()),
        memory().beside(work.on(GO).memory()),
        memory().cost(hotspot.memory(), 0.5),
        memory().beside(beam.memory()),
    ];
    Benchmark::new(5, rows).needing(tasks * BYTES_PER_TASK)
}

fn mixed(tasks: u64) -> Benchmark {
    let source = Source::Paths(tasks);
    let ours = Job::new(Program::Generated(source), "", Some(source.answer()));
    let stopping = ours.with(STOP_THE_WORLD).called("stop-the-world");
    let cycle = |job: &Job| job.reading("cycle_ns", Nanoseconds);
    let rows = [
        row(source.title(), ours.time()).beside(stopping.time()),
        row("mixed paths, memory", ours.memory()).beside(stopping.memory()),
        row("mixed paths, the first cycle", cycle(&ours)).beside(cycle(&stopping)),
    ];
    Benchmark::new(6, rows).needing(tasks * BYTES_PER_TASK / 3)
}

fn growth(tasks: u64) -> Benchmark {
    let (few, many) = (Workload::parked(tasks), Workload::parked(10 * tasks));
    let (title, few_job) = (many.title(), few.ours().called(few.title()));
    let rounds = |n| {
        let program = Program::Guest("benches/programs/rounds.exu");
        Job::new(program, tasks, Some(n * few.answer)).with(n).called(format!("{n} round"))
    };
    let rows = [
        row(&title, many.ours().time()).beside(few_job.time()),
        row(format!("{title}, memory"), many.ours().memory()).cost(few_job.memory(), LINEAR),
        // Two rounds cannot peak below their first, so a bound of exactly 1 would test only noise.
        row(format!("{} twice, memory", few.title()), rounds(2).memory())
            .cost(rounds(1).memory(), 1.01),
    ];
    Benchmark::new(4, rows).needing(2 * tasks * BYTES_PER_TASK)
}

fn pingpong(size: u64) -> Benchmark {
    let work = Workload { name: "pingpong", file: "examples/pingpong.exu", size, answer: size };
    let time = || row(work.title(), work.ours().time());
    let (go, hotspot) = (work.on(GO).time(), work.on(HOTSPOT).time());
    Benchmark::new(4, [time().speedup(go, 2.0), time().beside(hotspot)])
}

fn fib(n: u64) -> Benchmark {
    let work = Workload::fib(n);
    let time = || row(work.title(), work.ours().time());
    let (go, hotspot) = (work.on(GO).time(), work.on(HOTSPOT).time());
    Benchmark::new(6, [time().speedup(go, 0.8), time().beside(hotspot)])
}

fn sampling(n: u64, leaves: u64) -> Benchmark {
    const PROFILE: &str = "profile.folded";
    let sampled = |work: &Workload| work.ours().with(format!("--profile {PROFILE}"));
    let compare = |work: &Workload, sampled: Job| {
        row(format!("{}, sampled at 100 Hz", work.title()), sampled.time())
            .beside(work.ours().called("not sampled").time())
    };
    let (fib, skynet) = (Workload::fib(n), Workload::skynet(leaves));
    // A small Skynet can end before its first sample.
    let rows = [compare(&fib, sampled(&fib).writing(PROFILE)), compare(&skynet, sampled(&skynet))];
    Benchmark::new(5, rows)
}

fn switch(trips: u64) -> Benchmark {
    let probe = |kind| Job::new(Program::Probe, format!("{kind} {trips}"), Some(trips));
    let trip = |job: Job| job.reading("trip_ns", Nanoseconds);
    let bare = trip(probe("bare-switch").called("bare corosensei"));
    Benchmark::new(4, [row("resume and suspend", trip(probe("tracked-switch"))).beside(bare)])
}

fn compile(usual: u64) -> Benchmark {
    let rows = [Source::Functions, Source::Branches].into_iter().flat_map(|source| {
        let [usual, large] = [source(usual), source(10 * usual)].map(|source: Source| {
            let job = Job::new(Program::Generated(source), "--jit eager", Some(source.answer()));
            job.called(source.title())
        });
        let title = format!("compile {}", large.label);
        [
            row(&title, large.time()).beside(usual.time()),
            row(format!("{title}, memory"), large.memory()).cost(usual.memory(), LINEAR),
        ]
    });
    Benchmark::new(2, rows.collect::<Vec<_>>())
}
