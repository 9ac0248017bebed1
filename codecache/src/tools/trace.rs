//! A timeline in the Chrome trace-event format, which Perfetto opens.
//!
//! Observers only put events in a bounded queue. One thread polls it and writes, so a paused carrier
//! takes no lock and makes no system call, not even to wake that thread.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use stackwalk::{CarrierId, Pause};

use crate::{Body, Location, Observer, Phase, PhaseKind, Symbol};

const QUEUED_EVENTS: usize = 1 << 15;
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// Of the bodies that are freed together, this many are named.
const BODIES_NAMED: usize = 16;

/// Streams a timeline of one cache: cycles and their phases, each carrier's pauses, installs, frees
/// and occupancy. Open the result at <https://ui.perfetto.dev>.
///
/// Its memory is bounded. If the output falls 32,768 events behind, further ones are dropped, and the
/// timeline says where and how many.
#[derive(Debug)]
pub struct Trace {
    queue: SyncSender<Event>,
    /// This and the two counts below guard no data, so all accesses are Relaxed.
    lost: Arc<AtomicU64>,
    bodies: AtomicUsize,
    bytes: AtomicUsize,
    writer: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

#[derive(Debug)]
enum Event {
    CarrierName(CarrierId, String),
    Pause(Pause),
    Phase(Box<Phase>),
    Compile { name: String, began: Instant, duration: Duration },
    Install { at: Instant, body: Named },
    Free { at: Instant, bodies: usize, bytes: usize, first: Vec<Named> },
    Occupancy { at: Instant, bodies: usize, bytes: usize },
    End,
}

#[derive(Debug)]
struct Named(Location, Option<Arc<Symbol>>);

impl Named {
    fn of(body: &Body<'_>) -> Self {
        Self(body.location, body.symbol.clone())
    }

    fn name(&self) -> String {
        let Self(Location { body, .. }, symbol) = self;
        symbol.as_ref().map_or_else(|| body.to_string(), |it| format!("{} ({body})", it.name))
    }
}

impl Trace {
    /// Starts a thread that writes the timeline to `output`. Times count from this call.
    ///
    /// # Errors
    ///
    /// If the thread cannot be started.
    pub fn new(output: impl Write + Send + 'static) -> io::Result<Self> {
        let (queue, events) = sync_channel(QUEUED_EVENTS);
        let lost = Arc::<AtomicU64>::default();
        let timeline = Timeline {
            output: BufWriter::new(output),
            origin: Instant::now(),
            lost: lost.clone(),
            cycle: None,
        };
        let thread = thread::Builder::new().name("codecache-trace".to_owned());
        let writer = thread.spawn(move || timeline.write_all(&events))?;
        let (bodies, bytes) = Default::default();
        Ok(Self { queue, lost, bodies, bytes, writer: Mutex::new(Some(writer)) })
    }

    /// Names the track of a carrier's pauses.
    pub fn name_carrier(&self, carrier: CarrierId, name: impl Into<String>) {
        self.record(Event::CarrierName(carrier, name.into()));
    }

    /// Shows that the function `name` was being compiled from `began` until now. The cache itself
    /// sees only the install.
    pub fn compiled(&self, name: impl Into<String>, began: Instant) {
        self.record(Event::Compile { name: name.into(), began, duration: began.elapsed() });
    }

    /// Writes what is queued, closes the JSON and joins the thread. Later events are ignored, and so
    /// is a second call. Dropping does the same, but cannot report an error.
    ///
    /// # Errors
    ///
    /// The failed write after which the output was given up.
    pub fn finish(&self) -> io::Result<()> {
        let mut writer = self.writer.lock();
        let Some(writer) = writer.take() else { return Ok(()) };
        // This fails only if the thread has ended, which the join explains.
        _ = self.queue.send(Event::End);
        writer.thread().unpark();
        writer.join().unwrap_or_else(|_| Err(io::Error::other("the writer panicked")))
    }

    fn record(&self, event: Event) {
        if self.queue.try_send(event).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

impl Observer for Trace {
    fn installed(&self, body: &Body<'_>) {
        let bodies = self.bodies.fetch_add(1, Relaxed) + 1;
        let bytes = self.bytes.fetch_add(body.code.len(), Relaxed) + body.code.len();
        let at = Instant::now();
        self.record(Event::Install { at, body: Named::of(body) });
        self.record(Event::Occupancy { at, bodies, bytes });
    }

    fn freeing(&self, freed: &[Body<'_>]) {
        let freed_bytes = freed.iter().map(|body| body.code.len()).sum();
        let bodies = self.bodies.fetch_sub(freed.len(), Relaxed) - freed.len();
        let bytes = self.bytes.fetch_sub(freed_bytes, Relaxed) - freed_bytes;
        let (at, first) =
            (Instant::now(), freed.iter().take(BODIES_NAMED).map(Named::of).collect());
        self.record(Event::Free { at, bodies: freed.len(), bytes: freed_bytes, first });
        self.record(Event::Occupancy { at, bodies, bytes });
    }

    fn closing(&self, _: &[Body<'_>]) {}

    fn phase(&self, phase: &Phase) {
        self.record(Event::Phase(Box::new(*phase)));
    }

    fn pause(&self, pause: Pause) {
        self.record(Event::Pause(pause));
    }
}

/// A row of the timeline. The format calls it a thread.
#[derive(Clone, Copy)]
enum Track {
    Cycles,
    Compiler,
    Carrier(CarrierId),
}

impl Track {
    fn id(self) -> u64 {
        match self {
            Self::Cycles => 1,
            Self::Compiler => 2,
            Self::Carrier(CarrierId(number)) => 3 + number,
        }
    }
}

/// The writer's side.
struct Timeline<W: Write> {
    output: BufWriter<W>,
    origin: Instant,
    lost: Arc<AtomicU64>,
    /// The first phase of the cycle under way.
    cycle: Option<Phase>,
}

impl<W: Write> Timeline<W> {
    fn write_all(mut self, events: &Receiver<Event>) -> io::Result<()> {
        let process =
            json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "code cache"}});
        write!(self.output, "{{\"traceEvents\":[\n{process}")?;
        self.name(Track::Cycles, "cycles")?;
        self.name(Track::Compiler, "compiler")?;
        loop {
            let event = events.try_recv();
            self.note_losses()?;
            match event {
                Ok(Event::End) => break,
                Ok(event) => self.write(event)?,
                Err(_) => {
                    self.output.flush()?;
                    thread::park_timeout(POLL_PERIOD);
                }
            }
        }
        self.output.write_all(b"\n]}\n")?;
        self.output.flush()
    }

    fn note_losses(&mut self) -> io::Result<()> {
        match self.lost.swap(0, Relaxed) {
            0 => Ok(()),
            events => self.instant(
                Track::Cycles,
                "events lost",
                Instant::now(),
                json!({"events": events}),
            ),
        }
    }

    fn write(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::CarrierName(carrier, name) => self.name(Track::Carrier(carrier), &name),
            Event::Pause(Pause { carrier, kind, began, duration }) => {
                let name = format!("{kind:?} pause").to_lowercase();
                self.slice(Track::Carrier(carrier), &name, began, duration, json!({}))
            }
            Event::Phase(phase) => self.phase(&phase),
            Event::Compile { name, began, duration } => {
                self.slice(Track::Compiler, &format!("compile {name}"), began, duration, json!({}))
            }
            Event::Install { at, body } => {
                let Location { start, len, .. } = body.0;
                let args = json!({"body": body.name(), "address": start.to_string(), "bytes": len});
                self.instant(Track::Compiler, "install", at, args)
            }
            Event::Free { at, bodies, bytes, first } => {
                let first: Vec<_> = first.iter().map(Named::name).collect();
                let args = json!({"bodies": bodies, "bytes": bytes, "first": first});
                self.instant(Track::Cycles, "free", at, args)
            }
            Event::Occupancy { at, bodies, bytes } => {
                self.counter("cache occupancy", at, json!({"bytes": bytes, "bodies": bodies}))
            }
            Event::End => Ok(()),
        }
    }

    /// The cache tells only of phases. A cycle spans those of its number, and the counters of the
    /// last one include it.
    fn phase(&mut self, phase: &Phase) -> io::Result<()> {
        let Phase { cycle, kind, began, duration, stats } = *phase;
        let name = format!("{kind:?}").to_lowercase();
        self.slice(Track::Cycles, &name, began, duration, json!({"cycle": cycle}))?;

        let first = self.cycle.take().filter(|first| first.cycle == cycle).unwrap_or(*phase);
        if kind != PhaseKind::Sweep || stats.cycles == first.stats.cycles {
            self.cycle = Some(first);
            return Ok(());
        }
        let args = json!({
            "cycle": cycle,
            "stacks walked": stats.stacks_walked - first.stats.stacks_walked,
            "bodies freed": stats.freed - first.stats.freed,
        });
        let end = began + duration;
        self.slice(Track::Cycles, "cycle", first.began, end - first.began, args)?;
        let retained = stats.retired.saturating_sub(stats.freed);
        self.counter("retired, not freed", end, json!({"bodies": retained}))
    }

    fn name(&mut self, track: Track, name: &str) -> io::Result<()> {
        self.emit(track, "thread_name", self.origin, json!({"ph": "M", "args": {"name": name}}))
    }

    fn slice(
        &mut self,
        track: Track,
        name: &str,
        began: Instant,
        duration: Duration,
        args: Value,
    ) -> io::Result<()> {
        let duration = self.micros(began + duration) - self.micros(began);
        self.emit(track, name, began, json!({"ph": "X", "dur": duration, "args": args}))
    }

    fn instant(&mut self, track: Track, name: &str, at: Instant, args: Value) -> io::Result<()> {
        self.emit(track, name, at, json!({"ph": "i", "s": "t", "args": args}))
    }

    fn counter(&mut self, name: &str, at: Instant, values: Value) -> io::Result<()> {
        self.emit(Track::Cycles, name, at, json!({"ph": "C", "args": values}))
    }

    fn emit(&mut self, track: Track, name: &str, at: Instant, mut event: Value) -> io::Result<()> {
        event["name"] = name.into();
        event["ts"] = self.micros(at).into();
        event["pid"] = 1.into();
        event["tid"] = track.id().into();
        write!(self.output, ",\n{event}")
    }

    /// In eighths, which a double holds exactly. A viewer drops a slice that overlaps its neighbour,
    /// even by a rounding error.
    fn micros(&self, at: Instant) -> f64 {
        ((at - self.origin).as_nanos() / 125) as f64 / 8.0
    }
}
