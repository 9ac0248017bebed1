//! Observers. The cache calls those that its settings name, on any thread. None may start a cycle.

use super::prelude::*;
use codecache::{Body, Observer, Phase, PhaseKind};
use stackwalk::internal::undisturbed;
use stackwalk::{Pause, PauseKind};

/// Hears of a body. `symbol` is null if it was not described. Both are good until this returns.
pub type exuvia_body_fn = Option<
    extern "C-unwind" fn(
        data: *mut c_void,
        location: &exuvia_location,
        symbol: *const exuvia_symbol,
    ),
>;

/// What a cycle has been doing.
#[repr(C)]
pub enum exuvia_phase {
    EXUVIA_PHASE_OTHER = 0,
    EXUVIA_PHASE_HANDSHAKE = 1,
    EXUVIA_PHASE_MARK = 2,
    EXUVIA_PHASE_SWEEP = 3,
}

/// Hears that a phase of a cycle, or a slice of one, has just ended.
pub type exuvia_phase_fn = Option<
    extern "C-unwind" fn(data: *mut c_void, cycle: u64, phase: exuvia_phase, nanoseconds: u64),
>;

/// What has kept a thread from its work.
#[repr(C)]
pub enum exuvia_pause {
    EXUVIA_PAUSE_OTHER = 0,
    /// It reported its own stacks.
    EXUVIA_PAUSE_HANDSHAKE = 1,
    /// The world was stopped.
    EXUVIA_PAUSE_STOP = 2,
    /// It reported a stack before mounting it.
    EXUVIA_PAUSE_BARRIER = 3,
    /// It waited while one of its stacks was read.
    EXUVIA_PAUSE_CLAIM = 4,
    /// It was interrupted.
    EXUVIA_PAUSE_INTERRUPT = 5,
    /// It waited for room for new code.
    EXUVIA_PAUSE_SPACE = 6,
    /// It left its core to a cycle that somebody was waiting for.
    EXUVIA_PAUSE_COURTESY = 7,
}

/// Hears that a pause has just ended, usually on the thread that it kept. It must be brief, and not reserve.
pub type exuvia_pause_fn = Option<
    extern "C-unwind" fn(data: *mut c_void, thread: u64, pause: exuvia_pause, nanoseconds: u64),
>;

pub(super) struct Callbacks {
    pub(super) data: Data,
    pub(super) on_install: exuvia_body_fn,
    pub(super) on_free: exuvia_body_fn,
    pub(super) on_phase: exuvia_phase_fn,
    pub(super) on_pause: exuvia_pause_fn,
}

impl Callbacks {
    pub(super) fn has_any(&self) -> bool {
        self.on_install.or(self.on_free).is_some()
            || self.on_phase.is_some()
            || self.on_pause.is_some()
    }

    fn tell(&self, callback: exuvia_body_fn, body: &Body<'_>) {
        if let Some(callback) = callback {
            let tell =
                |symbol| in_host(|| callback(self.data.get(), &body.location.into(), symbol));
            exuvia_symbol::lend(body.symbol.as_deref(), tell);
        }
    }
}

impl Observer for Callbacks {
    fn installed(&self, body: &Body<'_>) {
        self.tell(self.on_install, body);
    }

    fn freeing(&self, bodies: &[Body<'_>]) {
        bodies.iter().for_each(|body| self.tell(self.on_free, body));
    }

    fn phase(&self, phase: &Phase) {
        use exuvia_phase::*;
        let kind = match phase.kind {
            PhaseKind::Handshake => EXUVIA_PHASE_HANDSHAKE,
            PhaseKind::Mark => EXUVIA_PHASE_MARK,
            PhaseKind::Sweep => EXUVIA_PHASE_SWEEP,
            _ => EXUVIA_PHASE_OTHER,
        };
        if let Some(callback) = self.on_phase {
            in_host(|| {
                callback(self.data.get(), phase.cycle, kind, phase.duration.as_nanos() as u64)
            });
        }
    }

    fn pause(&self, pause: Pause) {
        use exuvia_pause::*;
        let kind = match pause.kind {
            PauseKind::Handshake => EXUVIA_PAUSE_HANDSHAKE,
            PauseKind::Stop => EXUVIA_PAUSE_STOP,
            PauseKind::Barrier => EXUVIA_PAUSE_BARRIER,
            PauseKind::Claim => EXUVIA_PAUSE_CLAIM,
            PauseKind::Interrupt => EXUVIA_PAUSE_INTERRUPT,
            PauseKind::Space => EXUVIA_PAUSE_SPACE,
            PauseKind::Courtesy => EXUVIA_PAUSE_COURTESY,
            _ => EXUVIA_PAUSE_OTHER,
        };
        if let Some(callback) = self.on_pause {
            // A safepoint gets here with neither `errno` kept nor cancellation held off.
            let (thread, nanoseconds) = (pause.carrier.0, pause.duration.as_nanos() as u64);
            undisturbed(|| in_host(|| callback(self.data.get(), thread, kind, nanoseconds)));
        }
    }
}
