//! The soak: `cargo run --release --example soak`.
//!
//! One VM spawns, parks, recompiles and evicts for the whole time, and the process must not grow
//! after the first tenth of it. Meanwhile child processes run the stress programs at full size, and
//! the library's own rounds.
//!
//! Each pass over the stress programs changes the reclaimer, the homes or the number of carriers. After each program comes
//! a round of the library alone: 200 new random sequences, and then the same operations from up to 20 threads at once.
//! `--library` runs only those rounds. A failure names its round, and `--round N` repeats that one.
//!
//! The soak fails if a later tenth has more mappings or descriptors than the second, or over 2 MiB more memory, or passes
//! without a spawn, a free and an eviction. A smaller leak goes unseen, so a longer soak finds a slower leak.

mod census;
#[path = "../../codecache/tests/model/code/mod.rs"]
mod code;
mod library;
mod rounds;
#[path = "../../codecache/tests/model/sequences/mod.rs"]
mod sequences;
mod stress;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{io, thread};

use census::Census;
use clap::Parser;
use exuvia::{Error, Options, Program, Stats, Vm};
use indicatif::{ProgressBar, ProgressStyle};
use rounds::Round;
use testkit::Example;

/// The first is for warming up, and the second sets the level that the others must keep to.
const PERIODS: u32 = 10;
const SAMPLES_PER_PERIOD: u32 = 30;

const TASKS_PER_WAVE: i64 = 500;
/// Few, so that parked tasks are copied to the heap, and so that each home has soon been as deep as
/// it will go: a stack keeps some of the pages that a compile touched.
const HOMES: usize = 8;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs the stress programs and the library's rounds, and checks that a busy VM does not grow.
#[derive(Parser)]
struct Args {
    /// How long to go on, such as 90s or 8h; the round then under way is finished
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    time: Duration,

    /// Run only the library's rounds, with no VM
    #[arg(long)]
    library: bool,

    /// Run only this round of the stress programs, or with --library of the library
    #[arg(long, value_name = "N", conflicts_with = "time")]
    round: Option<usize>,
}

fn main() -> ExitCode {
    let Args { time, library, round } = Args::parse();
    let outcome = match (library, round) {
        (false, None) => soak(time),
        (false, Some(number)) => Round::of_program(number).run(),
        (true, None) => soak_the_library(time),
        (true, Some(number)) => Round::Library(number).run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("soak failed: {failure}");
            ExitCode::FAILURE
        }
    }
}

fn soak(time: Duration) -> Result<(), Failure> {
    let vm = evicting_vm()?;
    let progress = ProgressBar::new((PERIODS * SAMPLES_PER_PERIOD).into())
        .with_style(ProgressStyle::with_template("{elapsed_precise} {bar:20} {wide_msg}")?);

    // Whichever of the three ends first finishes the bar, and that stops the others.
    let rounds = thread::scope(|scope| {
        let endurance = scope.spawn(|| {
            let ended = vm.run(&[i64::MAX, TASKS_PER_WAVE], &mut io::sink());
            progress.finish_and_clear();
            ended
        });
        let rounds = scope.spawn(|| run_rounds(&progress));
        let watched = watch(&vm, time, &progress);
        vm.interrupt();
        match endurance.join().unwrap() {
            Ok(_) | Err(Error::Interrupted) => watched.and(rounds.join().unwrap()),
            Err(error) => Err(error.into()),
        }
    })?;
    println!(
        "{}\npassed, with {rounds} rounds each of the stress programs and the library",
        vm.stats()
    );
    Ok(())
}

fn soak_the_library(time: Duration) -> Result<(), Failure> {
    let began = Instant::now();
    for round in (0..).map(Round::Library).take_while(|_| began.elapsed() < time) {
        println!("{:>5} s  {}", began.elapsed().as_secs(), round.describe());
        round.run_in_child()?;
    }
    println!("passed");
    Ok(())
}

/// A VM for `endurance.exu`, whose cache is too small for its code.
fn evicting_vm() -> Result<Vm, Failure> {
    let Example { name, source, .. } = Example::named("endurance");
    let program = Program::parse(&name, source)?;
    let roomy = Vm::new(program.clone(), Options::default())?;
    roomy.run(&[12, TASKS_PER_WAVE], &mut io::sink())?;

    let mut options = rounds::churning();
    options.code_cache = roomy.stats().code_bytes_peak as usize * 7 / 8;
    options.homes = Some(HOMES);
    Ok(Vm::new(program, options)?)
}

/// Gives the number of rounds that were run.
fn run_rounds(progress: &ProgressBar) -> Result<usize, Failure> {
    let mut number = 0;
    while !progress.is_finished() {
        for round in [Round::of_program(number), Round::Library(number)] {
            progress.set_message(round.describe());
            round.run_in_child().inspect_err(|_| progress.finish_and_clear())?;
        }
        number += 1;
    }
    Ok(number)
}

/// Prints the census of each period, and fails if the process has grown or the VM has stalled.
fn watch(vm: &Vm, time: Duration, progress: &ProgressBar) -> Result<(), Failure> {
    let began = Instant::now();
    let mut level = None;
    for period in 1..=PERIODS {
        let before = vm.stats();
        let mut samples = Vec::new();
        for _ in 0..SAMPLES_PER_PERIOD {
            thread::sleep(time / PERIODS / SAMPLES_PER_PERIOD);
            if progress.is_finished() {
                return Ok(());
            }
            samples.push(Census::take());
            progress.inc(1);
        }
        let census = Census::typical(&samples);
        progress.suspend(|| println!("{:>5} s  {census}", began.elapsed().as_secs()));
        if period > 1 {
            check_progress(before, vm.stats())?;
            let level = *level.get_or_insert(census);
            if census.has_outgrown(level) {
                return Err(format!("the process grew from {level} to {census}").into());
            }
        }
    }
    Ok(())
}

/// A VM that does nothing would be flat too.
fn check_progress(before: Stats, after: Stats) -> Result<(), Failure> {
    let counts = |stats: Stats| [stats.tasks_spawned, stats.bodies_freed, stats.bodies_evicted];
    if counts(before).into_iter().zip(counts(after)).any(|(before, after)| before == after) {
        return Err(
            format!("a period passed without a spawn, a free or an eviction:\n{after}").into()
        );
    }
    Ok(())
}
