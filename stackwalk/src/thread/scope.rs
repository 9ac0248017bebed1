//! `attach` and `blocking`, each as two calls with no frame of ours between them.
//!
//! The frames that hold the caller's registers return while it is blocked, so the stack's slot keeps a copy of them
//! (rule 15).
//!
//! A jump may skip the second call, and the scope's memory is then lost. So leaving does not undo a step. It puts the
//! thread back as it was when the scope began, whatever has been opened since.

use super::attach::{Entered, NoSuspend, Span};
use super::blocking::{Blocked, in_younger_frame};
use super::foreign::ForeignFiber;
use super::jump::entry_depth;
use super::running::Running;
use crate::addr::StackAddr;
use crate::arch;
use crate::error::Error;
use crate::id::StackId;
use crate::registry::{CarrierRecord, Registry, current_record, memberships};
use crate::stack::{Anchor, Slot};
use std::mem::ManuallyDrop;
use std::ptr;

/// The stack pointer of a frame that holds every callee-saved register.
#[derive(Clone, Copy, Debug)]
pub struct Spilled(pub(super) StackAddr);

impl Spilled {
    /// Call it first of all, so that few bytes lie between that frame and the embedder's (rule 15).
    #[inline(always)]
    pub fn during<R>(work: impl FnOnce(Self) -> R) -> R {
        arch::with_registers_on_stack(|sp| in_younger_frame(|| work(Self(sp))))
    }
}

/// What the second call of a pair must undo. It lies in the caller's frame, and is read only through pointers.
#[repr(C)]
pub struct Scope {
    /// While it is open, the complement of its address.
    seal: usize,
    /// Absent if it has done nothing.
    open: Option<Open>,
    /// Absent for a blocked scope.
    entry: Option<Entry>,
}

struct Open {
    stack: (*const Slot, StackId),
    fiber: Option<*const ForeignFiber>,
    anchor: *const Anchor,
    depth: usize,
    upcalls: usize,
}

/// In the order in which they are undone. The last two are of the registry that the thread was running in.
#[derive(Default)]
struct Entry {
    _entered: Option<Entered>,
    _floor: Option<NoSuspend>,
    _blocked: Option<Blocked>,
}

impl Scope {
    /// The first half of [`Registry::attach`].
    ///
    /// # Safety
    /// `this` can be written. It stays where it is until it or an older scope is left, or its stack's frames are
    /// discarded. The frames that return meanwhile take at most 1 KiB.
    pub unsafe fn enter(this: *mut Self, registry: &Registry, at: Spilled) -> Result<(), Error> {
        let mut entry = Entry::default();
        if let Some(other) = current_record().filter(|it| it.registry != *registry) {
            if other.runs_or_has_jumped_to(at.0) {
                Running(other).check_local(this, 1).map_err(Error::Misuse)?;
                entry._blocked = Some(Self::block_with_copy(this, other, at));
            }
            entry._floor = NoSuspend::if_on_this_stack();
        }
        entry._entered = Some(Entered::new(registry, at.0, Span::Caller(StackAddr(this.addr())))?);
        let record = current_record().expect("it has just entered");
        Running(record).check_local(this, 1).map_err(Error::Misuse)?;
        // SAFETY: it can be written.
        unsafe {
            Self::seal(this, Some(Open::on(record)));
            (&raw mut (*this).entry).write(Some(entry));
        }
        Ok(())
    }

    /// The first half of [`blocking`](crate::blocking).
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    #[inline(always)]
    pub unsafe fn block(this: *mut Self, at: Spilled) -> Result<(), Error> {
        let current = current_record();
        // One that is opened again has been jumped out of.
        if let Some(record) = current.filter(|it| it.blocked_scope.get().0 == this.addr()) {
            std::hint::cold_path();
            record.rejoin()?;
        }
        let Some(record) = current.filter(|it| it.runs_or_has_jumped_to(at.0)) else {
            // SAFETY: it can be written.
            unsafe { Self::seal(this, None) };
            return Ok(());
        };
        Running(record).check_local(this, 1).map_err(Error::Misuse)?;
        // SAFETY: it can be written.
        unsafe { Self::seal(this, Some(Open::on(record))) };
        let _left_by_rejoining = ManuallyDrop::new(Self::block_with_copy(this, record, at));
        Ok(())
    }

    /// The second half of either. It also ends the scopes and anchors that have been opened on this stack since.
    ///
    /// # Safety
    /// `this` can be read and written.
    #[inline(always)]
    pub unsafe fn leave(this: *mut Self) -> Result<(), Error> {
        // SAFETY: until it has been opened it may be uninitialised, so the machine reads it.
        if unsafe { arch::read_word((&raw const (*this).seal).addr()) } != !this.addr() {
            return Err(Error::Misuse("the scope is not open, or has been moved"));
        }
        // SAFETY: the seal shows that it has been written.
        if let Some(open) = unsafe { &(*this).open } {
            open.rejoin()?;
        }
        // SAFETY: with the seal broken, nothing reads it again.
        unsafe {
            (*this).seal = 0;
            if let Some(entry) = &mut (*this).entry {
                ptr::drop_in_place(entry);
            }
        }
        Ok(())
    }

    /// # Safety
    /// `this` can be written.
    #[inline(always)]
    unsafe fn seal(this: *mut Self, open: Option<Open>) {
        // SAFETY: all are within it.
        unsafe {
            (&raw mut (*this).entry).write(None);
            (&raw mut (*this).open).write(open);
            (&raw mut (*this).seal).write(!this.addr());
        }
    }

    /// The caller runs as `record`, on the stack that has `this`.
    #[inline(always)]
    fn block_with_copy(this: *mut Self, record: &CarrierRecord, at: Spilled) -> Blocked {
        // SAFETY: we run on that stack, in a younger frame.
        unsafe { record.top().leave_returning(at.0, StackAddr(this.addr())) };
        if record.foreign_top().is_none() {
            record.blocked_scope.set(StackAddr(this.addr()));
        }
        Blocked::new(record)
    }
}

impl Open {
    #[inline(always)]
    fn on(record: &CarrierRecord) -> Self {
        let top = record.top();
        Self {
            stack: (top, top.own_word().id()),
            fiber: ForeignFiber::on_top_of(record).map(ptr::from_ref),
            anchor: top.youngest_anchor.get(),
            depth: entry_depth(),
            // SAFETY: the caller runs on it.
            upcalls: unsafe { top.upcalls() },
        }
    }

    /// Has the thread run on the scope's stack, with the anchors that it had.
    #[inline(always)]
    fn rejoin(&self) -> Result<(), Error> {
        if let Some(fiber) = self.fiber {
            // SAFETY: it lies in the frame of the `attach` that this scope is inside of.
            unsafe { &*fiber }.unpark()?;
        }
        let is_ours = |it: &&CarrierRecord| {
            (ptr::from_ref(it.top()), it.top().own_word().id()) == self.stack && !it.is_idle()
        };
        let record = memberships().find(is_ours).ok_or(Error::Misuse(
            "the scope is of another stack, has ended with an older one, or has a mount open",
        ))?;
        record.rejoin_scope(self.depth, self.anchor)?;
        // SAFETY: the caller runs on it.
        unsafe { record.top().keep_upcalls(self.upcalls) };
        Ok(())
    }
}
