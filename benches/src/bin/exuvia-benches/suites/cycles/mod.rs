//! What it costs to find out which code is in use, and to free the rest.

mod latency;
mod roots;
mod slices;
mod threads;

use std::time::Duration;

use anyhow::Result;

use super::workload::{BEAM, BYTES_PER_TASK, HOTSPOT, STOP_THE_WORLD, Workload};
use super::{FLAT, LINEAR, Listing, powers_of_ten, sum_below};
use crate::format::grouped;
use crate::job::Unit::Nanoseconds;
use crate::job::{Benchmark, Curve, Figure, Job, Pen, Program, STATS_FILE, row};
use crate::peers::Peer;

pub(super) const BENCHMARKS: &[Listing] = &[
    Listing {
        name: "live",
        about: "Freeing one body while the program works, with a million tasks parked",
        build: |scale| live(scale.million(), scale.pick(101, 3)),
    },
    Listing {
        name: "unload",
        about: "Freeing one body, against the number of parked tasks",
        build: |scale| unload(scale.million()),
    },
    Listing {
        name: "evacuate",
        about: "Freeing a body that a million tasks are parked inside",
        build: |scale| evacuate(scale.million()),
    },
    Listing {
        name: "roots",
        about: "A collector's scans, with a million tasks parked",
        build: |scale| roots(scale.million()),
    },
    Listing {
        name: "pauses",
        about: "Pauses, with a million tasks parked and Skynet running beside them",
        build: |scale| pauses(scale.million(), scale.pick(50, 5)),
    },
    Listing {
        name: "ran",
        about: "Cycle time, against the number of stacks that ran",
        build: |scale| ran(scale.million()),
    },
    Listing {
        name: "held",
        about: "Cycle time, against the number of retired bodies still held",
        build: |scale| held(scale.million() / 10),
    },
    Listing {
        name: "slices",
        about: "How long the slices of an incremental cycle take",
        build: |scale| slices(scale.million() / 50),
    },
    Listing {
        name: "threads",
        about: "Cycle time beside many threads that sleep",
        build: |scale| threads(scale.pick(1_000, 20)),
    },
    Listing {
        name: "latency",
        about: "What busy threads lose to cycles that somebody waits for",
        build: |scale| latency(scale.pick(100, 5)),
    },
];

#[rustfmt::skip]
const BOEHM: &Peer = &Peer {
    name: "Boehm",
    checks: &[&["pkg-config", "--modversion", "bdw-gc"], &["cc", "--version"]],
    how_to_get: "install a C compiler and the library (Debian: gcc pkg-config libgc-dev)",
    build: &[&["cc", "-O2", "boehm_threads.c", "-lgc", "-pthread", "-o", "{out}/boehm_threads"]],
    run: &["{out}/boehm_threads"],
};

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    /// Advance cycles in slices, over stacks that have all run
    Slices { stacks: usize, budget_micros: u64 },
    /// Run cycles beside threads that sleep, as boehm_threads.c runs collections
    Threads { sleepers: threads::Sleepers, count: usize },
    /// Serve requests on attached threads, while another thread waits for a cycle every 5 ms
    Latency {
        workers: usize,
        cycles: u64,
        /// Have threads make way for a cycle that they answer later than this
        #[arg(long, value_name = "MICROSECONDS")]
        make_way_after: Option<u64>,
    },
    /// Scan parked tasks for a collector's roots
    Roots {
        tasks: usize,
        /// By stack maps, and not conservatively
        #[arg(long)]
        precise: bool,
    },
}

impl Probe {
    pub(super) fn run(&self) -> Result<()> {
        match *self {
            Self::Threads { sleepers, count } => threads::run(sleepers, count),
            Self::Latency { workers, cycles, make_way_after } => {
                latency::run(workers, cycles, make_way_after.map(Duration::from_micros))
            }
            Self::Roots { tasks, precise } => roots::run(tasks, precise),
            Self::Slices { stacks, budget_micros } => {
                slices::run(stacks, Duration::from_micros(budget_micros))
            }
        }
    }
}

fn live(tasks: u64, rounds: u64) -> Benchmark {
    const WAKES: u64 = 1_000;
    let program = Program::Guest("benches/programs/live.exu");
    let ours = |busy, rounds| Job::new(program, format!("{tasks} {WAKES} {busy} {rounds}"), None);
    let stopping =
        |busy| ours(busy, rounds).with(STOP_THE_WORLD).called("stop-the-world").once_is_enough();
    let on = |peer, busy| {
        Workload { name: "live", ..Workload::parked(tasks) }
            .on(peer)
            .with(WAKES)
            .with(busy)
            .once_is_enough()
    };
    let p50 = |job: Job| job.reading("unload_ns", Nanoseconds);
    let p99 = |job: Job| job.p99("unload_ns", Nanoseconds);
    let one = || row("free one body, 1,000 woken and 1 busy, p50", p50(ours(1, rounds)));
    let one_p99 = || row("the same, p99", p99(ours(1, rounds)));
    let rows = [
        one().beside(p50(stopping(1))),
        one().beside(p50(on(HOTSPOT, 1))),
        one().speedup(p50(on(BEAM, 1)), 10_000.0),
        one_p99().beside(p99(stopping(1))),
        one_p99().beside(p99(on(HOTSPOT, 1))),
        one_p99().beside(p99(on(BEAM, 1))),
        row("2 busy, p50", p50(ours(2, rounds))).beside(p50(stopping(2))),
        row("2 busy, p99", p99(ours(2, rounds))).beside(p99(stopping(2))),
        row("64 busy carriers, p50", p50(ours(64, rounds / 5 + 1).with("--carriers 64")))
            .cost(p50(stopping(0).called("a quiet stop-the-world")), 0.1),
    ];
    Benchmark::new(7, rows).needing(tasks * BYTES_PER_TASK)
}

fn unload(most: u64) -> Benchmark {
    let fewest = 1_000;
    let ours = |tasks| Job::new(Program::Guest("examples/unload.exu"), tasks, None);
    let cycle = |job: Job| job.reading("unload_ns", Nanoseconds);
    let concurrent = |tasks| cycle(ours(tasks));
    let first = |tasks| ours(tasks).first_reading("unload_ns", Nanoseconds);
    let stopping =
        |tasks| cycle(ours(tasks).with(STOP_THE_WORLD).called("stop-the-world").once_is_enough());
    let on = |peer, tasks| {
        cycle(Workload { name: "unload", ..Workload::parked(tasks) }.on(peer).once_is_enough())
    };

    let title = format!("free one body, {} parked", grouped(most));
    let free = || row(&title, concurrent(most));
    let rows = [
        free().speedup(on(HOTSPOT, most), 10_000.0),
        free().speedup(on(BEAM, most), 10_000.0),
        free().speedup(stopping(most), 200.0),
        free().cost(concurrent(fewest).called(format!("{} parked", grouped(fewest))), FLAT),
        row("the first cycle after they park", first(most)).beside(stopping(most)),
    ];
    let curve = Curve::new("Time to free one body", "parked tasks", &powers_of_ten(fewest, most))
        .line("HotSpot", Pen::FirstPeer, |tasks| on(HOTSPOT, tasks))
        .line("BEAM", Pen::SecondPeer, |tasks| on(BEAM, tasks))
        .line("Exuvia, stop-the-world", Pen::Baseline, stopping)
        .line("Exuvia, first cycle", Pen::OursDashed, first)
        .line("Exuvia, concurrent", Pen::Ours, concurrent);
    Benchmark::new(2, rows).with(curve).needing(most * BYTES_PER_TASK)
}

fn evacuate(tasks: u64) -> Benchmark {
    let program = Program::Guest("benches/programs/evacuate.exu");
    let job = Job::new(program, tasks, Some(Workload::parked(tasks).answer));
    let (ours, interpreted) = (job.with(1), job.with("0 --jit off").called("no JIT"));
    let stopping = ours.with(STOP_THE_WORLD).called("stop-the-world");
    let free = |job: &Job| job.reading("evacuate_ns", Nanoseconds);
    let finish = |job: &Job| job.reading("finish_ns", Nanoseconds);
    let title = format!("invalidate and free a body under {} tasks", grouped(tasks));
    let rows = [
        row(title, free(&ours)).speedup(free(&stopping), 100.0),
        row("those tasks then finish", finish(&ours)).cost(finish(&interpreted), 1.5),
    ];
    Benchmark::new(4, rows)
}

fn roots(tasks: u64) -> Benchmark {
    let rows =
        [("conservative", ""), ("precise", "--precise")].into_iter().flat_map(|(kind, flag)| {
            let time = |tasks, reading| {
                Job::new(Program::Probe, format!("roots {tasks} {flag}"), Some(tasks))
                    .reading(reading, Nanoseconds)
            };
            let few = || {
                row(
                    format!("{kind} scan after 1,000 of {} ran", grouped(tasks)),
                    time(tasks, "few_ns"),
                )
            };
            [
                few().speedup(time(tasks, "all_ns").called("a scan of all"), 100.0),
                few().cost(time(10_000, "few_ns").called("10,000 parked"), FLAT),
                row(format!("{kind} scan of all"), time(tasks, "all_ns"))
                    .cost(time(tasks, "cycle_ns").called("a stop-the-world cycle"), 1.5),
            ]
        });
    Benchmark::new(3, rows.collect::<Vec<_>>())
}

fn pauses(tasks: u64, cycles: u64) -> Benchmark {
    let program = Program::Guest("benches/programs/pauses.exu");
    let args = format!("{tasks} {tasks} {cycles} --stats-json {STATS_FILE}");
    let ours = Job::new(program, args, Some(sum_below(tasks)));
    let stopping = ours.with(STOP_THE_WORLD).called("stop-the-world");
    let p99 = |job: &Job| job.reading("pause_p99_ns", Nanoseconds);
    let longest = |job: &Job| job.reading("pause_max_ns", Nanoseconds);
    let setting = format!("skynet beside {} parked", grouped(tasks));
    let rows = [
        row(format!("p99 pause, {setting}"), p99(&ours)).cost(p99(&stopping), 0.01),
        row(format!("longest pause, {setting}"), longest(&ours)).beside(longest(&stopping)),
    ];
    Benchmark::new(4, rows)
}

fn ran(tasks: u64) -> Benchmark {
    let job = Job::new(Program::Guest("benches/programs/ran.exu"), tasks, None);
    let cycle = |ran| job.reading(format!("cycle_ns {ran}"), Nanoseconds);
    let tenth = cycle(tasks / 10).called(format!("{} ran", grouped(tasks / 10)));
    let all = row(format!("cycle after {} stacks ran", grouped(tasks)), cycle(tasks));
    let counts = [vec![0], powers_of_ten(1, tasks)].concat();
    let curve = Curve::new("Time of a cycle", "stacks that ran since the last cycle", &counts);
    Benchmark::new(3, [all.cost(tenth, LINEAR)]).with(curve.line("Exuvia", Pen::Ours, cycle))
}

fn held(bodies: u64) -> Benchmark {
    let program = Program::Guest("benches/programs/held.exu");
    let job = Job::new(program, bodies, None).with("--code-cache 256MiB");
    let cycle = |held| job.reading(format!("cycle_ns {held}"), Nanoseconds);
    let all = row(format!("cycle with {} retired bodies held", grouped(bodies)), cycle(bodies));
    let curve = Curve::new("Time of a cycle", "retired bodies held", &powers_of_ten(1, bodies));
    let rows = [all.cost(cycle(1).called("1 held"), FLAT)];
    Benchmark::new(3, rows).with(curve.line("Exuvia", Pen::Ours, cycle))
}

fn slices(stacks: u64) -> Benchmark {
    let rows = [100, 1_000].into_iter().flat_map(|micros| {
        let job = Job::new(Program::Probe, format!("slices {stacks} {micros}"), None);
        [("median", "median_ns"), ("p99", "p99_ns"), ("longest", "max_ns")].map(|(which, name)| {
            row(format!("{which} slice"), job.reading(name, Nanoseconds)).beside(Figure::fixed(
                "its budget",
                micros * 1_000,
                Nanoseconds,
            ))
        })
    });
    Benchmark::new(2, rows.collect::<Vec<_>>())
}

fn threads(count: u64) -> Benchmark {
    let ours =
        |kind, count| Job::new(Program::Probe, format!("threads {kind} {count}"), Some(count));
    let few = ours("attached", 20);
    let (attached, found) = (ours("attached", 2 * count), ours("found", count));
    let boehm = Job::new(Program::Peer(BOEHM), count, Some(count));
    let asleep = |job: &Job| job.reading("asleep_ns", Nanoseconds);
    let after_running = |job: &Job| job.reading("after_running_ns", Nanoseconds);
    let slice = |job: &Job| {
        let budget = Figure::fixed("its budget", threads::SLICE.as_nanos() as u64, Nanoseconds);
        row("the longest slice of such a cycle", job.reading("longest_slice_ns", Nanoseconds))
            .beside(budget)
    };
    let rows = [
        row(
            format!("a cycle beside {} attached threads that have not run", grouped(2 * count)),
            asleep(&attached),
        )
        .cost(asleep(&few.called("20 threads")), 3.0),
        row("the same, once they have all run", after_running(&attached)),
        slice(&attached),
        row(
            format!("a cycle that finds {} sleeping threads by itself", grouped(count)),
            asleep(&found),
        )
        .cost(asleep(&boehm), 1.0),
        row("the same, once they have all run", after_running(&found))
            .beside(after_running(&boehm)),
        slice(&found),
    ];
    Benchmark::new(3, rows)
}

fn latency(cycles: u64) -> Benchmark {
    let rows = [1, 2, 8].into_iter().flat_map(|workers| {
        let plain = Job::new(Program::Probe, format!("latency {workers} {cycles}"), None);
        let making_way = plain.with("--make-way-after 20").called("making way");
        let figures = [
            ("a cycle", "cycle_ns"),
            ("a request, p99", "p99_ns"),
            ("a request, p99.9", "p999_ns"),
            ("time between requests", "request_ns"),
        ];
        figures.map(|(what, name)| {
            row(format!("{workers} busy: {what}"), plain.reading(name, Nanoseconds))
                .beside(making_way.reading(name, Nanoseconds))
        })
    });
    Benchmark::new(2, rows.collect::<Vec<_>>())
}
