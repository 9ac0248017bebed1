//! `attach` and `blocking`, each as two calls with no frame of ours between them.
//!
//! The frames that hold the caller's registers return while it is blocked. So a copy of them lies in the
//! caller's own frame, where walkers find it as they do any other word (rule 15):
//!
//! ```text
//!   older   | the caller                |
//!           |   Paired: state, the copy |
//!           | its wrappers              |  \
//!   younger | our frame, with registers |  /  copied, and then reused by the caller's next calls
//! ```

use super::Spilled;
use super::checked::IN_USE;
use crate::addr::{StackAddr, WORD};
use crate::arch;
use crate::error::Error;
use crate::registry::Registry;
use crate::registry::{Activity, CarrierRecord, current_record};
use crate::stack::{Anchor, Anchors};
use crate::thread::attach::{Entered, RETURNING_FRAMES, RaisedFloor, Span};
use crate::thread::blocking::Blocked;

const COPIED_WORDS: usize = RETURNING_FRAMES / WORD;

/// What the second call of a pair must undo. It lies in the caller's frame, and is read only through pointers.
#[repr(C)]
pub struct Paired {
    /// It holds nothing, and marks the place of this pair among the stack's others.
    anchor: Anchor,
    /// While it is open, the complement of its address.
    seal: usize,
    steps: Steps,
    copy: [usize; COPIED_WORDS],
}

/// In the order in which they are undone.
#[derive(Default)]
struct Steps {
    entered: Option<Entered>,
    _floor: Option<RaisedFloor>,
    blocked: Option<Blocked>,
}

impl Paired {
    /// The first half of [`Registry::attach`].
    ///
    /// # Safety
    /// `this` can be written. It stays where it is until it is left, or its stack's frames are discarded. The
    /// frames that return meanwhile take at most 1 KiB.
    pub unsafe fn enter(this: *mut Self, registry: &Registry, at: Spilled) -> Result<(), Error> {
        let mut steps = Steps::default();
        if let Some(other) = current_record().filter(|it| it.registry != *registry) {
            if other.is_running_here() {
                other.check_place(this).map_err(Error::Misuse)?;
                // SAFETY: it lies on the stack that we run on.
                steps.blocked =
                    Some(Blocked::new(other, unsafe { Self::copy_frames(this, other, at) }));
            }
            steps._floor = RaisedFloor::if_on_this_stack();
        }
        steps.entered = Some(Entered::new(registry, arch::stack_pointer(), Span::Caller)?);
        let record = current_record().expect("it has just entered");
        record.check_place(this).map_err(Error::Misuse)?;
        // SAFETY: it lies on the stack that we run on.
        unsafe {
            Self::mark(this, record);
            Self::seal(this, steps);
        }
        Ok(())
    }

    /// The first half of [`blocking`](crate::blocking).
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    pub unsafe fn block(this: *mut Self, at: Spilled) -> Result<(), Error> {
        let mut steps = Steps::default();
        if current_record().is_some_and(|it| it.top().anchor().0 == this.addr()) {
            return Err(Error::Misuse(IN_USE));
        } else if let Some(record) = current_record().filter(|it| it.is_running_here()) {
            record.check_place(this).map_err(Error::Misuse)?;
            // SAFETY: it lies on the stack that we run on.
            steps.blocked = Some(Blocked::new(record, unsafe {
                Self::mark(this, record);
                Self::copy_frames(this, record, at)
            }));
        }
        // SAFETY: it can be written, and a walker reads it only as bare words.
        unsafe { Self::seal(this, steps) };
        Ok(())
    }

    /// The second half of either.
    ///
    /// # Safety
    /// `this` can be read and written.
    pub unsafe fn leave(this: *mut Self) -> Result<(), Error> {
        // SAFETY: until it has been opened it may be uninitialised, so the machine reads it.
        if unsafe { arch::read_word((&raw const (*this).seal).addr()) } != !this.addr() {
            return Err(Error::Misuse("the scope is not open, or has been moved"));
        }
        // SAFETY: the seal shows that they have been written.
        let (steps, anchor) = unsafe { (&(*this).steps, &(*this).anchor) };
        steps.check_innermost(StackAddr(this.addr()))?;

        // SAFETY: with the seal broken, nothing reads them again.
        let steps = unsafe {
            (*this).seal = 0;
            (&raw const (*this).steps).read()
        };
        let pop = || {
            let anchors = Anchors::of(current_record().expect("it runs").top());
            // SAFETY: we run on the stack whose youngest anchor it is.
            unsafe { anchors.pop(anchor) };
        };
        let has_blocked = steps.blocked.is_some();
        if steps.entered.is_some() {
            pop();
            drop(steps);
        } else if has_blocked {
            drop(steps);
            pop();
        }
        if has_blocked {
            // SAFETY: we are awake. Left there, the copy would keep dead code.
            unsafe { (&raw mut (*this).copy).write_bytes(0, 1) };
        }
        Ok(())
    }

    /// # Safety
    /// `this` lies on the top of `record`, on which the caller runs.
    unsafe fn mark(this: *mut Self, record: &CarrierRecord) {
        // SAFETY: the anchor stays there until `leave` pops it.
        unsafe {
            (&raw mut (*this).anchor).write(Anchor::roots(&[]));
            Anchors::of(record.top()).push(&(*this).anchor);
        }
    }

    /// # Safety
    /// `this` can be written.
    unsafe fn seal(this: *mut Self, steps: Steps) {
        // SAFETY: both are within it.
        unsafe {
            (&raw mut (*this).steps).write(steps);
            (&raw mut (*this).seal).write(!this.addr());
        }
    }

    /// Gives the stack pointer to block at.
    ///
    /// # Safety
    /// As for `mark`.
    unsafe fn copy_frames(
        this: *mut Self,
        record: &CarrierRecord,
        Spilled(sp): Spilled,
    ) -> StackAddr {
        let (own, high) = (this.addr(), record.top().bounds.get().high.0 & !(WORD - 1));
        let words = (sp.0..own).step_by(WORD).chain((own + size_of::<Self>()..high).step_by(WORD));
        // SAFETY: they are aligned words of the caller's own frames.
        let mut words = words.map(|addr| unsafe { arch::read_word(addr) });
        for index in 0..COPIED_WORDS {
            // SAFETY: it is within `this`.
            unsafe { (&raw mut (*this).copy[index]).write(words.next().unwrap_or(0)) };
        }
        sp
    }
}

impl Steps {
    /// Whether they can be undone here and now. `anchor` is that of their pair.
    fn check_innermost(&self, anchor: StackAddr) -> Result<(), Error> {
        let record = current_record().filter(|it| it.top().anchor() == anchor);
        let is_innermost = match (&self.entered, &self.blocked, record) {
            (None, None, _) => true,
            (Some(_), _, Some(record)) => record.is_running_here(),
            (None, Some(Blocked::At(_)), Some(record))
                if record.activity() == Activity::Waiting =>
            {
                record.check_can_wake()?;
                record.top().bounds.get().contains(arch::stack_pointer())
            }
            (None, &Some(Blocked::Parked(fiber)), _) => {
                // SAFETY: it lies in the frame of the `attach` that this pair is inside of.
                unsafe { &*fiber }.anchor_if_it_can_wake()? == Some(anchor)
            }
            _ => false,
        };
        is_innermost.then_some(()).ok_or(Error::Misuse(
            "the scope is of another stack, or a later scope, anchor or mount is still open",
        ))
    }
}
