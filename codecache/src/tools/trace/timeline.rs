//! The writer's side: from queued events to JSON.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use stackwalk::{CarrierId, Pause};

use super::{Event, Named};
use crate::body::Location;
use crate::observer::{Phase, PhaseKind};

const POLL_PERIOD: Duration = Duration::from_millis(10);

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

pub(super) struct Timeline<W: Write> {
    output: BufWriter<W>,
    origin: Instant,
    lost: Arc<AtomicU64>,
    /// The first phase of the cycle under way.
    cycle: Option<Phase>,
}

impl<W: Write> Timeline<W> {
    /// Times count from now. `lost` counts the events that found the queue full.
    pub(super) fn new(output: W, lost: Arc<AtomicU64>) -> Self {
        Self { output: BufWriter::new(output), origin: Instant::now(), lost, cycle: None }
    }

    pub(super) fn write_all(
        mut self,
        events: &Receiver<Event>,
        end: &AtomicBool,
    ) -> io::Result<()> {
        let process =
            json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "code cache"}});
        write!(self.output, "{{\"traceEvents\":[\n{process}")?;
        self.name(Track::Cycles, "cycles")?;
        self.name(Track::Compiler, "compiler")?;
        loop {
            // Pairs with the Release in `finish`.
            let (has_ended, event) = (end.load(Acquire), events.try_recv());
            self.note_losses()?;
            match event {
                Ok(event) => self.write(event)?,
                Err(_) if has_ended => break,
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
            Event::Pause(Pause { carrier, kind, began, duration, .. }) => {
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
