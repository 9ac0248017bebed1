//! From signals on the carriers to a [`Profile`].
//!
//! A carrier's handler turns each address into a body and an offset, while the frame still keeps
//! that body alive, and leaves them in the carrier's ring. The VM's supervisor empties the rings and
//! looks the lines up. By then the body may be gone, so its symbol is kept until the rings have been
//! emptied once more.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use codecache::{Body, BodyId, CodeCache, Observer, Symbol};
use parking_lot::Mutex;
use rtrb::{Consumer, Producer, RingBuffer};
use stackwalk::Frame;
use stackwalk::signal::{self, Interrupt, Registration, Sampler, Signal};

use super::samples::{Profile, Site, Tier};
use crate::program::Marker;
use crate::report::Error;
use crate::runtime::{Ending, Machine};
use crate::sys::unblock_signal;

/// Of a deeper stack, only this many of the youngest frames are kept.
const MAX_FRAMES: usize = 128;
/// Room for 64 of the deepest samples, between two visits of the supervisor.
const RING_RECORDS: usize = 64 * (MAX_FRAMES + 2);

/// A sample is its frames, youngest first, and then `End`.
enum Record {
    Compiled { body: BodyId, offset: usize },
    Interpreted { marker: u64 },
    OlderFrames,
    End { periods: u64 },
}

pub(crate) struct Recorder {
    signal: Signal,
    sampler: Sampler,
    /// Periods whose sample found its ring full. The count publishes nothing.
    lost: Arc<AtomicU64>,
    /// Taken before `symbols`.
    collected: Mutex<Collected>,
    symbols: Mutex<Symbols>,
}

struct Collected {
    profile: Profile,
    /// Each carrier's ring, and the frames of a sample that has been read only in part.
    rings: Vec<(Consumer<Record>, Vec<Site>)>,
}

#[derive(Default)]
struct Symbols {
    by_body: HashMap<BodyId, Arc<Symbol>>,
    freed: Vec<BodyId>,
}

impl Recorder {
    pub(crate) fn new(file: &str, samples_per_second: usize) -> Result<Arc<Self>, Error> {
        let period = Duration::from_secs(1) / samples_per_second as u32;
        let signal = Signal::for_sampling().map_err(Error::system)?;
        let profile = Profile::new(file.into(), period);
        Ok(Arc::new(Self {
            signal,
            sampler: Sampler::new(signal, period).map_err(Error::system)?,
            lost: Arc::default(),
            collected: Mutex::new(Collected { profile, rings: Vec::new() }),
            symbols: Mutex::default(),
        }))
    }

    /// Samples the calling carrier until the result is dropped. A failure ends the program.
    pub(crate) fn sample(&self, cache: &CodeCache, ending: &Ending) -> Option<Registration> {
        let (mut ring, reader) = RingBuffer::new(RING_RECORDS);
        self.collected.lock().rings.push((reader, Vec::new()));
        let (cache, lost) = (cache.clone(), self.lost.clone());
        let callback = move |at: &Interrupt<'_>| {
            if ring.slots() >= MAX_FRAMES + 2 {
                record(at, &cache, &mut ring);
            } else {
                lost.fetch_add(at.periods, Relaxed);
            }
        };
        unblock_signal(self.signal.number());
        // SAFETY: the walk, the lookup and the ring neither lock nor allocate.
        let registration = unsafe { self.sampler.register(callback) };
        registration.map_err(|error| ending.declare(Err(timer_refused(error)))).ok()
    }

    /// Moves the samples taken so far into the profile.
    pub(crate) fn collect(&self, machine: &Machine) {
        let Collected { profile, rings } = &mut *self.collected.lock();
        // Taken first: any sample of these bodies is in a ring already.
        let freed = mem::take(&mut self.symbols.lock().freed);
        for (ring, frames) in rings {
            while let Ok(record) = ring.pop() {
                match record {
                    Record::Compiled { body, offset } => frames.extend(self.compiled(body, offset)),
                    Record::Interpreted { marker } => frames.push(interpreted(machine, marker)),
                    Record::OlderFrames => frames.push(Site::runtime("older frames")),
                    Record::End { periods } if frames.is_empty() => {
                        profile.add([Site::runtime("runtime")], periods);
                    }
                    Record::End { periods } => profile.add(frames.drain(..).rev(), periods),
                }
            }
        }
        if let lost @ 1.. = self.lost.swap(0, Relaxed) {
            profile.add([Site::runtime("lost")], lost);
        }
        if !machine.ending.has_ended() || profile.duration.is_zero() {
            profile.duration = machine.started.elapsed();
        }
        let symbols = &mut self.symbols.lock().by_body;
        freed.iter().for_each(|body| drop(symbols.remove(body)));
    }

    pub(crate) fn profile(&self, machine: &Machine) -> Profile {
        self.collect(machine);
        self.collected.lock().profile.clone()
    }

    fn compiled(&self, body: BodyId, offset: usize) -> Option<Site> {
        let symbol = self.symbols.lock().by_body.get(&body)?.clone();
        let (function, line) = (symbol.name.clone(), symbol.line_at(offset));
        Some(Site { function, tier: Tier::Compiled, line })
    }
}

fn timer_refused(error: signal::Error) -> Error {
    match &error {
        signal::Error::Os { cause, .. } if cause.kind() == ErrorKind::WouldBlock => Error::system(
            format!("{error}; each carrier's timer counts as a pending signal (ulimit -i)"),
        ),
        _ => Error::system(error),
    }
}

fn interpreted(machine: &Machine, marker: u64) -> Site {
    let (function, _, line) = Marker::decode(marker);
    let function = machine.code.functions.get(function).name.to_string();
    Site { function, tier: Tier::Interpreted, line: Some(line) }
}

/// Runs in the handler. The ring has room for the deepest sample.
fn record(at: &Interrupt<'_>, cache: &CodeCache, ring: &mut Producer<Record>) {
    let mut frames = 0;
    at.walk_frames(&cache.code_range(), |frame| {
        frames += 1;
        if frames > MAX_FRAMES {
            _ = ring.push(Record::OlderFrames);
            return ControlFlow::Break(());
        }
        if let Frame::Marker(marker) = frame {
            _ = ring.push(Record::Interpreted { marker });
        } else if let Some(pc) = frame.code()
            && let Some(found) = cache.lookup(pc)
        {
            _ = ring.push(Record::Compiled { body: found.body, offset: pc.0 - found.start.0 });
        }
        ControlFlow::Continue(())
    });
    _ = ring.push(Record::End { periods: at.periods });
}

impl Observer for Recorder {
    fn installed(&self, body: &Body<'_>) {
        if let Some(symbol) = &body.symbol {
            self.symbols.lock().by_body.insert(body.location.body, symbol.clone());
        }
    }

    fn freeing(&self, bodies: &[Body<'_>]) {
        self.symbols.lock().freed.extend(bodies.iter().map(|body| body.location.body));
    }
}
