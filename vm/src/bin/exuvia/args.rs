//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use exuvia::{Jit, Options, ProfileFormat, Reclaim};

/// Runs programs whose machine code is recompiled and freed under their green threads.
#[derive(clap::Parser)]
#[command(name = "exuvia", version)]
pub(crate) enum Command {
    /// Run a program
    Run(Box<Run>),
    /// Report the first error in a program, without running it
    Check {
        /// The program's source
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The program's source
    pub(crate) file: PathBuf,

    /// The arguments of `main`
    #[arg(value_name = "INT", allow_negative_numbers = true)]
    pub(crate) args: Vec<i64>,

    /// Threads that run tasks [default: the CPU count]
    #[arg(long, value_name = "N")]
    carriers: Option<usize>,

    /// When functions are compiled
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    jit: JitMode,

    /// How retired code is freed
    #[arg(long, value_name = "MODE", value_enum, default_value_t)]
    reclaim: ReclaimMode,

    /// The size of the code cache, such as 64KiB [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    code_cache: Option<usize>,

    /// Recompile one function this often, such as every 1ms, and run a cycle after each
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    recompile_every: Option<Duration>,

    /// Invalidate one function this often, so that its frames go on in the interpreter
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    invalidate_every: Option<Duration>,

    /// Let a full cache also evict the bodies that only parked frames hold
    #[arg(long)]
    evict_parked: bool,

    /// Before each batch of frees, stop the world and check it against every stack
    #[arg(long)]
    verify: bool,

    /// Stacks that the tasks share; parked tasks beyond this many are copied to the heap
    #[arg(long, value_name = "N")]
    homes: Option<usize>,

    /// End with an error on reaching this much memory [default: 3/4 of what is available]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<usize>,

    /// Let gdb and lldb see guest functions, which are then compiled at once and not optimized
    #[arg(long)]
    debug_info: bool,

    /// Write jit-PID.dump for `perf inject --jit`, here or in DIR
    #[arg(long, value_name = "DIR", num_args = 0..=1, require_equals = true, default_missing_value = ".")]
    pub(crate) jitdump: Option<PathBuf>,

    /// Write a CPU profile: pprof (.pb.gz), folded stacks (.folded) or a flame graph (.svg)
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(profile))]
    pub(crate) profile: Option<(PathBuf, ProfileFormat)>,

    /// Samples per second of each carrier's CPU time
    #[arg(long, value_name = "HZ", default_value_t = 100, requires = "profile")]
    profile_rate: usize,

    /// Write a timeline of cycles, pauses, compiles and frees, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,

    /// Whenever the source is saved, redefine its changed functions and add its new ones
    #[arg(long)]
    pub(crate) watch: bool,

    /// Print a summary on standard error
    #[arg(long)]
    pub(crate) stats: bool,

    /// Write the summary to a file as JSON
    #[arg(long, value_name = "FILE")]
    pub(crate) stats_json: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum JitMode {
    /// When they are hot, or at the first call if they have a loop
    #[default]
    Auto,
    /// At the first call
    Eager,
    /// Never
    Off,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum ReclaimMode {
    /// While the program runs, walking only the stacks that have run since they were last walked
    #[default]
    Concurrent,
    /// With every carrier stopped, walking every stack
    StopTheWorld,
    /// Not at all
    Off,
}

fn size(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::parse_size(text).map(|bytes| bytes as usize)
}

fn profile(path: PathBuf) -> Result<(PathBuf, ProfileFormat), &'static str> {
    let format = ProfileFormat::of(&path).ok_or("the name must end in .pb.gz, .folded or .svg")?;
    Ok((path, format))
}

impl Run {
    pub(crate) fn options(&self) -> Options {
        let mut options = Options::default();
        options.carriers = self.carriers.unwrap_or(options.carriers);
        options.jit = match self.jit {
            JitMode::Auto => Jit::Auto,
            JitMode::Eager => Jit::Eager,
            JitMode::Off => Jit::Off,
        };
        options.reclaim = match self.reclaim {
            ReclaimMode::Concurrent => Reclaim::Concurrent,
            ReclaimMode::StopTheWorld => Reclaim::StopTheWorld,
            ReclaimMode::Off => Reclaim::Off,
        };
        options.code_cache = self.code_cache.unwrap_or(options.code_cache);
        options.recompile_every = self.recompile_every;
        options.invalidate_every = self.invalidate_every;
        options.evict_parked = self.evict_parked;
        options.verify = self.verify;
        options.debug_info = self.debug_info;
        options.profile_rate = self.profile.is_some().then_some(self.profile_rate);
        options.homes = self.homes;
        options.max_memory = self.max_memory.or_else(|| Some(exuvia::available_memory() / 4 * 3));
        options
    }
}
