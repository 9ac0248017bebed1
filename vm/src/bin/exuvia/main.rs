//! The `exuvia` command.

mod args;
mod failure;
mod signals;
mod sys;
mod watch;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use args::{Command, Run};
use clap::Parser;
use exuvia::{Error, JitDump, Program, Trace, Vm, limits};
use failure::{Failure, explained};
use signals::{dump_on_signal, interrupt_on_signal};

fn main() -> ExitCode {
    sys::fit_address_space();
    sys::survive_file_size_limit();
    sys::trim_core_dumps();
    let result = match Command::parse() {
        Command::Run(args) => run(&args),
        Command::Check { file } => load(&file).map(drop),
    };
    sys::await_crash();
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn load(path: &Path) -> Result<(Program, Vec<u8>), Failure> {
    let source = read_source(path)
        .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))?;
    Ok((Program::parse(&path.to_string_lossy(), &source)?, source))
}

fn read_source(path: &Path) -> io::Result<Vec<u8>> {
    // One byte past the limit is enough to be refused, however long the file is.
    let mut source = Vec::new();
    File::open(path)?.take(limits::SOURCE_BYTES as u64 + 1).read_to_end(&mut source)?;
    Ok(source)
}

/// A file for results. It is created before the run, so that a bad path costs no run.
struct Report<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Report<'a> {
    fn create(path: &'a Path) -> Result<Self, Failure> {
        let file = File::create(path).map_err(|error| Failure::usage(unwritable(path, &error)))?;
        Ok(Self { path, file })
    }

    fn write(mut self, contents: &[u8]) -> Result<(), Failure> {
        self.file.write_all(contents).map_err(|error| Failure::run(unwritable(self.path, &error)))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {}", path.display(), explained(error))
}

fn run(args: &Run) -> Result<(), Failure> {
    if args.watch {
        watch::check(&args.file)?;
    }
    let (program, source) = load(&args.file)?;
    program.check_arguments(&args.args)?;
    let watched = args.watch.then_some(source);
    let Some(path) = &args.trace else { return execute(args, program, watched, None) };

    let trace = Trace::new(Report::create(path)?.file)
        .map_err(|error| Failure::run(format!("cannot start tracing: {}", explained(&error))))?;
    let trace = Arc::new(trace);
    let ran = execute(args, program, watched, Some(trace.clone()));
    Failure::all([ran, trace.finish().map_err(|error| Failure::run(unwritable(path, &error)))])
}

/// `watched` is the program's source, if its file is to be watched.
fn execute(
    args: &Run,
    program: Program,
    watched: Option<Vec<u8>>,
    trace: Option<Arc<Trace>>,
) -> Result<(), Failure> {
    let jitdump = args.jitdump.as_ref().map(JitDump::create).transpose();
    let jitdump = jitdump.map_err(|error| Failure::usage(explained(&error)))?.map(Arc::new);
    let mut options = args.options();
    options.jitdump = jitdump.clone();
    options.trace = trace;
    // Exiting is quicker than dropping a million parked tasks one by one.
    let vm: &Vm = Box::leak(Box::new(Vm::new(program, options)?));
    let stats_json = args.stats_json.as_deref().map(Report::create).transpose()?;
    let profile_file = args.profile.as_ref().map(|(path, _)| Report::create(path)).transpose()?;
    let signal = dump_on_signal(vm).and_then(|()| interrupt_on_signal(vm)).map_err(|error| {
        Failure::run(format!("cannot listen for signals: {}", explained(&error)))
    })?;
    watched
        .map_or(Ok(()), |source| watch::start(vm, args.file.clone(), source))
        .map_err(|error| Failure::run(format!("cannot start watching: {}", explained(&error))))?;

    let ran = match vm.run(&args.args, &mut io::stdout()) {
        Ok(_) => Ok(()),
        Err(Error::Interrupted) => Err(Failure::signal(*signal.wait())),
        Err(error) => Err(error.into()),
    };

    let dumped = jitdump.map_or(Ok(()), |dump| dump.status());
    let dumped = dumped.map_err(|error| Failure::run(explained(&error)));
    let mut profiled = Ok(());
    if let (Some(file), Some(profile), Some((_, format))) =
        (profile_file, vm.profile(), &args.profile)
    {
        // A failure may be the cause, and speaks for itself.
        if profile.is_empty() && ran.is_ok() {
            say("warning: the profile is empty: no carrier ran long enough to be sampled");
        }
        let mut bytes = Vec::new();
        profile.write(*format, &mut bytes).expect("writing to memory cannot fail");
        profiled = file.write(&bytes);
    }

    let stats = vm.stats();
    if args.stats {
        _ = writeln!(io::stderr(), "{stats}");
    }
    let json = serde_json::to_string_pretty(&stats).expect("integers always serialise") + "\n";
    let reported = stats_json.map_or(Ok(()), |report| report.write(json.as_bytes()));
    Failure::all([ran, dumped, profiled, reported])
}

/// Tells the user something while the program runs. One write keeps it whole beside other output.
fn say(text: &str) {
    // With standard error closed there is nobody to tell, and the program should go on.
    _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}
