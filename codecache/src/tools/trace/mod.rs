//! A timeline in the Chrome trace-event format, which Perfetto opens.
//!
//! Observers only put events in a bounded queue. One thread polls it and writes, so a paused carrier
//! takes no lock and makes no system call, not even to wake that thread.

mod timeline;

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use stackwalk::{CarrierId, Pause};

use self::timeline::Timeline;
use crate::body::Location;
use crate::observer::{Body, Observer, Phase};
use crate::symbol::Symbol;
use crate::sys::Worker;

const QUEUED_EVENTS: usize = 1 << 15;
/// Of the bodies that are freed together, this many are named.
const BODIES_NAMED: usize = 16;

/// Streams a timeline of one cache: cycles and their phases, each carrier's pauses, installs, frees
/// and occupancy. Open the result at <https://ui.perfetto.dev>.
///
/// Its memory is bounded. If the output falls 32,768 events behind, further ones are dropped, and the
/// timeline says where and how many. A forked child adds nothing to it.
/// If the process dies before the output is closed, append `]}` to it.
#[derive(Debug)]
pub struct Trace {
    queue: SyncSender<Event>,
    /// This and the two counts below guard no data, so all accesses are Relaxed.
    lost: Arc<AtomicU64>,
    bodies: AtomicUsize,
    bytes: AtomicUsize,
    has_ended: Arc<AtomicBool>,
    writer: Worker<io::Result<()>>,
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
        let timeline = Timeline::new(output, lost.clone());
        let has_ended = Arc::<AtomicBool>::default();
        let end = has_ended.clone();
        let writer = Worker::spawn("codecache-trace", move || {
            let write = AssertUnwindSafe(|| timeline.write_all(&events, &end));
            catch_unwind(write).unwrap_or_else(|_| Err(io::Error::other("the writer panicked")))
        })?;
        let (bodies, bytes) = Default::default();
        Ok(Self { queue, lost, bodies, bytes, has_ended, writer })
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
        // Pairs with the Acquire in `write_all`, which then finds every earlier event.
        self.has_ended.store(true, Release);
        self.writer.join().unwrap_or(Ok(()))
    }

    fn record(&self, event: Event) {
        // A lost thread may have left the queue half changed.
        if !self.writer.is_lost()
            && !self.has_ended.load(Relaxed)
            && self.queue.try_send(event).is_err()
        {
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
