//! Every benchmark, with its targets.

use crate::format::grouped;
use crate::job::Unit::{Bytes, Count, Nanoseconds};
use crate::job::{Benchmark, Curve, Figure, Job, Pen, Program, STATS_FILE, row};
use crate::peers::Peer::{self, AsmJit, Beam, CraneliftJit, Go, HotSpot};
use crate::probes::churn;
use crate::sources::Source;

/// The most that ten times the work may cost, and still count as linear.
const LINEAR: f64 = 12.0;
/// The most that far more of something may cost, and still count as flat.
const FLAT: f64 = 2.0;

const STOP_THE_WORLD: &str = "--reclaim stop-the-world";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Name {
    /// Freeing one body while the program works, with a million tasks parked
    Live,
    /// A tree of a million tasks, while its code is recompiled and freed
    Skynet,
    /// Holding a million tasks at once
    Parked,
    /// The same, on stacks that are not alike
    Mixed,
    /// Holding ten million, and a million twice over
    Growth,
    /// Two tasks passing a value back and forth
    Pingpong,
    /// Calls, with their entries, safepoints and stack checks
    Fib,
    /// Freeing one body, against the number of parked tasks
    Unload,
    /// Freeing a body that a million tasks are parked inside
    Evacuate,
    /// A collector's scans, with a million tasks parked
    Roots,
    /// Pauses, with a million tasks parked and Skynet running beside them
    Pauses,
    /// Cycle time, against the number of stacks that ran
    Ran,
    /// Cycle time, against the number of retired bodies still held
    Held,
    /// The cost of the CPU sampler
    Sampling,
    /// Installing, retiring and freeing bodies
    Churn,
    /// Memory while one Cranelift function is redefined
    Redefine,
    /// A tracked resume and suspend
    Switch,
    /// Calls, mounts and installs from C, against the same from Rust
    C,
    /// How long the slices of an incremental cycle take
    Slices,
    /// Compile time and memory, against the size of the source
    Compile,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    Full,
    Smoke,
}

impl Scale {
    fn pick(self, full: u64, smoke: u64) -> u64 {
        if self == Self::Full { full } else { smoke }
    }

    fn million(self) -> u64 {
        self.pick(1_000_000, 10_000)
    }
}

impl Name {
    pub(crate) fn benchmark(self, scale: Scale) -> Benchmark {
        let million = scale.million();
        match self {
            Self::Live => live(million, scale.pick(101, 3)),
            Self::Mixed => mixed(million),
            Self::Skynet => skynet(million),
            Self::Parked => parked(million),
            Self::Growth => growth(million),
            Self::Pingpong => pingpong(2 * million),
            Self::Fib => fib(scale.pick(42, 25)),
            Self::Unload => unload(million),
            Self::Evacuate => evacuate(million),
            Self::Roots => roots(million),
            Self::Pauses => pauses(million, scale.pick(50, 5)),
            Self::Ran => ran(million),
            Self::Held => held(million / 10),
            Self::Sampling => sampling(scale.pick(42, 36), million),
            Self::Churn => churn(scale.pick(1_000_000, 20_000)),
            Self::Redefine => redefine(million / 10),
            Self::Switch => switch(10 * million),
            Self::C => from_c(million),
            Self::Slices => slices(million / 50),
            Self::Compile => compile(scale.pick(1_000, 20)),
        }
    }
}

/// A job that the guest language and the peers both have, and the answer that all must give.
struct Workload {
    name: &'static str,
    file: &'static str,
    size: u64,
    answer: u64,
}

impl Workload {
    fn skynet(size: u64) -> Self {
        Self { name: "skynet", file: "examples/skynet.exu", size, answer: sum_below(size) }
    }

    fn parked(size: u64) -> Self {
        let answer = sum_below(size) + 3 * size;
        Self { name: "parked", file: "examples/parked.exu", size, answer }
    }

    fn fib(size: u64) -> Self {
        let (answer, _) = (0..size).fold((0, 1), |(this, next), _| (next, this + next));
        Self { name: "fib", file: "examples/fib.exu", size, answer }
    }

    fn ours(&self) -> Job {
        Job::new(Program::Guest(self.file), self.size, Some(self.answer))
    }

    fn on(&self, peer: Peer) -> Job {
        Job::new(Program::Peer(peer), self.name, Some(self.answer)).with(self.size)
    }

    fn title(&self) -> String {
        format!("{} {}", self.name, grouped(self.size))
    }
}

fn sum_below(n: u64) -> u64 {
    n * (n - 1) / 2
}

fn powers_of_ten(from: u64, to: u64) -> Vec<u64> {
    std::iter::successors(Some(from), |n| Some(n * 10)).take_while(|&n| n <= to).collect()
}

fn live(tasks: u64, rounds: u64) -> Benchmark {
    const WAKES: u64 = 1_000;
    let program = Program::Guest("benches/programs/live.exu");
    let ours = |busy, rounds| Job::new(program, format!("{tasks} {WAKES} {busy} {rounds}"), None);
    let stopping = |busy| ours(busy, rounds).with(STOP_THE_WORLD).called("stop-the-world");
    let on = |peer, busy| {
        Workload { name: "live", ..Workload::parked(tasks) }.on(peer).with(WAKES).with(busy)
    };
    let p50 = |job: Job| job.reading("unload_ns", Nanoseconds);
    let p99 = |job: Job| job.p99("unload_ns", Nanoseconds);
    let one = || row("free one body, 1,000 woken and 1 busy, p50", p50(ours(1, rounds)));
    let one_p99 = || row("the same, p99", p99(ours(1, rounds)));
    let rows = [
        one().speedup(p50(stopping(1)), 600.0),
        one().speedup(p50(on(HotSpot, 1)), 10_000.0),
        one().speedup(p50(on(Beam, 1)), 10_000.0),
        one_p99().beside(p99(stopping(1))),
        one_p99().beside(p99(on(HotSpot, 1))),
        one_p99().beside(p99(on(Beam, 1))),
        row("2 busy, p50", p50(ours(2, rounds))).beside(p50(stopping(2))),
        row("2 busy, p99", p99(ours(2, rounds))).speedup(p99(stopping(2)), 100.0),
        row("64 busy carriers, p50", p50(ours(64, rounds / 5 + 1).with("--carriers 64")))
            .cost(p50(stopping(0).called("a quiet stop-the-world")), 0.1),
    ];
    Benchmark::new(8, rows)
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
    Benchmark::new(6, rows)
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
        time().speedup(work.on(Go).time(), 6.0),
        time().beside(work.on(HotSpot).time()),
        time().beside(work.on(Beam).time()),
        time().cost(never_freed.time(), 1.03),
        memory().below(work.on(Go).memory()),
        row("skynet on 2 carriers", carriers(2).time()).speedup(carriers(1).time(), 1.6),
        row(format!("{}, recompiling every 3 ms", long.title()), churning.time())
            .cost(churning.with("--reclaim off").called("reclaimer off").time(), 1.03),
        row("bodies freed during that", churning.reading("bodies_freed", Count)),
    ];
    Benchmark::new(10, rows)
}

fn parked(tasks: u64) -> Benchmark {
    let work = Workload::parked(tasks);
    let time = || row(work.title(), work.ours().time());
    let memory = || row(format!("{}, memory", work.title()), work.ours().memory());
    let rows = [
        time().speedup(work.on(Go).time(), 5.0),
        time().beside(work.on(HotSpot).time()),
        time().beside(work.on(Beam).time()),
        memory().cost(Figure::fixed("the limit", 450_000_000, Bytes), 1.0),
        memory().beside(work.on(Go).memory()),
        memory().cost(work.on(HotSpot).memory(), 0.5),
        memory().beside(work.on(Beam).memory()),
    ];
    Benchmark::new(7, rows)
}

fn growth(tasks: u64) -> Benchmark {
    let (few, many) = (Workload::parked(tasks), Workload::parked(10 * tasks));
    let (title, few_job) = (many.title(), few.ours().called(few.title()));
    let rounds = |n| {
        let program = Program::Guest("benches/programs/rounds.exu");
        Job::new(program, tasks, Some(n * few.answer)).with(n).called(format!("{n} round"))
    };
    let rows = [
        row(&title, many.ours().time()).cost(few_job.time(), LINEAR),
        row(format!("{title}, memory"), many.ours().memory()).cost(few_job.memory(), LINEAR),
        // Two rounds cannot peak below their first, so a bound of exactly 1 would test only noise.
        row(format!("{} twice, memory", few.title()), rounds(2).memory())
            .cost(rounds(1).memory(), 1.01),
    ];
    Benchmark::new(8, rows)
}

fn pingpong(size: u64) -> Benchmark {
    let work = Workload { name: "pingpong", file: "examples/pingpong.exu", size, answer: size };
    let time = || row(work.title(), work.ours().time());
    let (go, hotspot) = (work.on(Go).time(), work.on(HotSpot).time());
    Benchmark::new(8, [time().speedup(go, 2.0), time().beside(hotspot)])
}

fn fib(n: u64) -> Benchmark {
    let work = Workload::fib(n);
    let time = || row(work.title(), work.ours().time());
    let (go, hotspot) = (work.on(Go).time(), work.on(HotSpot).time());
    Benchmark::new(15, [time().speedup(go, 0.8), time().speedup(hotspot, 0.8)])
}

fn unload(most: u64) -> Benchmark {
    let fewest = 1_000;
    let ours = |tasks| Job::new(Program::Guest("examples/unload.exu"), tasks, None);
    let cycle = |job: Job| job.reading("unload_ns", Nanoseconds);
    let concurrent = |tasks| cycle(ours(tasks));
    let first = |tasks| ours(tasks).first_reading("unload_ns", Nanoseconds);
    let stopping = |tasks| cycle(ours(tasks).with(STOP_THE_WORLD).called("stop-the-world"));
    let on = |peer, tasks| cycle(Workload { name: "unload", ..Workload::parked(tasks) }.on(peer));

    let title = format!("free one body, {} parked", grouped(most));
    let free = || row(&title, concurrent(most));
    let rows = [
        free().speedup(on(HotSpot, most), 10_000.0),
        free().speedup(on(Beam, most), 10_000.0),
        free().speedup(stopping(most), 200.0),
        free().cost(concurrent(fewest).called(format!("{} parked", grouped(fewest))), FLAT),
        row("the first cycle after they park", first(most)).cost(stopping(most), 0.6),
    ];
    let curve = Curve::new("Time to free one body", "parked tasks", &powers_of_ten(fewest, most))
        .line("HotSpot", Pen::FirstPeer, |tasks| on(HotSpot, tasks))
        .line("BEAM", Pen::SecondPeer, |tasks| on(Beam, tasks))
        .line("Exuvia, stop-the-world", Pen::Baseline, stopping)
        .line("Exuvia, first cycle", Pen::OursDashed, first)
        .line("Exuvia, concurrent", Pen::Ours, concurrent);
    Benchmark::new(2, rows).with(curve)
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
    Benchmark::new(5, rows)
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

fn sampling(n: u64, leaves: u64) -> Benchmark {
    const PROFILE: &str = "profile.folded";
    let sampled = |work: &Workload| work.ours().with(format!("--profile {PROFILE}"));
    let compare = |work: &Workload, sampled: Job| {
        row(format!("{}, sampled at 100 Hz", work.title()), sampled.time())
            .cost(work.ours().called("not sampled").time(), 1.02)
    };
    let (fib, skynet) = (Workload::fib(n), Workload::skynet(leaves));
    // A small Skynet can end before its first sample.
    let rows = [compare(&fib, sampled(&fib).writing(PROFILE)), compare(&skynet, sampled(&skynet))];
    Benchmark::new(20, rows)
}

fn churn(bodies: u64) -> Benchmark {
    let live_bytes = churn::live_bytes_after(bodies);
    let ours =
        |batch| Job::new(Program::Probe, format!("churn {bodies} {batch}"), Some(live_bytes));
    let asmjit = Job::new(Program::Peer(AsmJit), bodies, Some(live_bytes));
    let time = |job: &Job| job.reading("body_ns", Nanoseconds);
    let resident = |job: &Job| job.reading("resident_bytes", Bytes);
    let rows = [
        row("install and free, in batches of 256", time(&ours(256))).cost(time(&asmjit), 1.0),
        row("install and free, one at a time", time(&ours(1).with("--when-due")))
            .cost(time(&asmjit), 1.0),
        row("the same, with a cycle for each", time(&ours(1))).beside(time(&asmjit)),
        row("resident code under churn", resident(&ours(256)))
            .cost(Figure::fixed("live bytes", live_bytes, Bytes), 1.4),
        row("resident code under churn", resident(&ours(256))).beside(resident(&asmjit)),
    ];
    Benchmark::new(5, rows)
}

fn redefine(times: u64) -> Benchmark {
    let ours = Job::new(Program::Probe, format!("redefine {times}"), Some(sum_below(times)));
    let theirs = Job::new(Program::Peer(CraneliftJit), times, Some(sum_below(times)));
    let title = format!("{} redefinitions", grouped(times));
    let rows = [
        row(&title, ours.time()).beside(theirs.time()),
        row(format!("{title}, memory"), ours.memory()).beside(theirs.memory()),
    ];
    Benchmark::new(4, rows)
}

fn switch(trips: u64) -> Benchmark {
    let probe = |kind| Job::new(Program::Probe, format!("{kind} {trips}"), Some(trips));
    let trip = |job: Job| job.reading("trip_ns", Nanoseconds);
    let bare = trip(probe("bare-switch").called("bare corosensei"));
    Benchmark::new(4, [row("resume and suspend", trip(probe("tracked-switch"))).cost(bare, 3.0)])
}

fn from_c(million: u64) -> Benchmark {
    let steps = [
        ("a call through an entry", "call", "call", 20 * million),
        ("the same, reading its cell", "cell", "call", 20 * million),
        ("a mount and unmount", "mount", "mount", 10 * million),
        ("an install, in batches of 256", "install", "install", million / 10_000 * 2_560),
    ];
    let rows = steps.map(|(what, in_c, in_rust, times)| {
        let c = Job::new(Program::Peer(Peer::C), format!("{in_c} {times}"), Some(times));
        let rust = Job::new(Program::Probe, format!("step {in_rust} {times}"), Some(times));
        let time = |job: Job| job.reading("step_ns", Nanoseconds);
        row(format!("from C, {what}"), time(c)).cost(time(rust.called("Rust")), 1.3)
    });
    Benchmark::new(3, rows)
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

fn compile(usual: u64) -> Benchmark {
    let rows = [Source::Functions, Source::Branches].into_iter().flat_map(|source| {
        let [usual, large] = [source(usual), source(10 * usual)].map(|source: Source| {
            let job = Job::new(Program::Generated(source), "--jit eager", Some(source.answer()));
            job.called(source.title())
        });
        let title = format!("compile {}", large.label);
        [
            row(&title, large.time()).cost(usual.time(), LINEAR),
            row(format!("{title}, memory"), large.memory()).cost(usual.memory(), LINEAR),
        ]
    });
    Benchmark::new(2, rows.collect::<Vec<_>>())
}
