//! An open scan.

use super::again::Again;
use crate::registry::{Registry, StackInfo, refusing_walks};
use crate::stack::Claim;
use crate::sync::{Arc, Mutex, ThreadToken, plain};
use crate::thread::blocking_undisturbed;
use crate::unwind::Root;
use crate::walk::{Part, Pass, Visit, Visitor, Walk};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// When a collector next wants to see a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Revisit {
    /// Once it has run again.
    IfItRuns,
    /// In its next scan, as when the stack still points into the nursery.
    NextTime,
}

/// A walk that finds roots. It can move between threads and be shared by them, and dropping it lets the carriers go on.
///
/// Other walks and cycles wait until it is dropped, so no thread that it waits for may begin one. If the carriers are running and nobody visits it, one that has
/// waited for its whole deadline fails with [`Error::WalkLeftOpen`](crate::Error::WalkLeftOpen).
pub struct Scan<'a> {
    pub(super) pass: Arc<Pass>,
    /// That of a cycle which shares the walk.
    frames: Option<Mutex<&'a mut (dyn Visitor + Send)>>,
    /// Relaxed: whoever changes a root has ordered that against resuming.
    is_stopped: AtomicBool,
    /// It orders nothing, so loom does not see it.
    users: plain::Mutex<Users>,
    pub(super) again: plain::Mutex<Again>,
}

struct Users {
    /// The thread that has stopped the carriers, for as long as they stay so.
    stopper: Option<ThreadToken>,
    visitors: usize,
}

impl<'a> Scan<'a> {
    pub(super) fn new(
        walk: &Walk,
        stop: bool,
        frames: Option<&'a mut (dyn Visitor + Send)>,
    ) -> Self {
        let stopper = stop.then(|| walk.opening.registry.shared.refusing.join());
        let scan = Self {
            pass: walk.pass().expect("every carrier has answered"),
            frames: frames.map(Mutex::new),
            is_stopped: stop.into(),
            users: plain::Mutex::new(Users { stopper, visitors: 0 }),
            again: Default::default(),
        };
        scan.change_users(|_| ());
        scan
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// Keeps any thread from resuming the carriers, unless one has.
    pub(super) fn keep_stopped(&self) -> Option<impl Sized> {
        Some(self.users.lock()).filter(|users| users.stopper.is_some())
    }

    pub(super) fn registry(&self) -> &Registry {
        &self.pass.opening.registry
    }

    fn change_users(&self, change: impl FnOnce(&mut Users)) {
        let mut users = self.users.lock();
        change(&mut users);
        self.registry().shared.carriers.set_paused(users.stopper.is_none() && users.visitors == 0);
    }

    /// Gives `visitor` the roots of each stack that no call has visited yet, and returns when none is left to take.
    ///
    /// To split the work, call it from several threads: each stack goes to one of them, and the scan is complete once
    /// all have returned. Stacks on carriers always come, and others may that were not asked for. Each comes as it was
    /// before it next ran. If `visitor` panics, its stack comes again in the next scan.
    ///
    /// The caller counts as blocked meanwhile, and cannot start a walk or a cycle.
    pub fn visit(&self, mut visitor: impl FnMut(&StackInfo, &[Root]) -> Revisit) {
        self.visiting(|| {
            self.visit_rewound(&mut visitor);
            self.visit_part(Part::new(self.pass.clone()), &mut visitor);
        });
    }

    pub(super) fn visiting<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Visiting<'s, 'a>(&'s Scan<'a>);
        impl Drop for Visiting<'_, '_> {
            fn drop(&mut self) {
                self.0.change_users(|users| users.visitors -= 1);
            }
        }
        self.change_users(|users| users.visitors += 1);
        let _visiting = Visiting(self);
        blocking_undisturbed(|| refusing_walks(self.registry(), work))
    }

    pub(super) fn visit_part(
        &self,
        mut part: Part,
        visitor: &mut impl FnMut(&StackInfo, &[Root]) -> Revisit,
    ) {
        while let Some(visit) = part.step() {
            if let Some(frames) = &self.frames {
                let _never_breaks = part.tell(&visit, &mut **frames.lock());
            }
            if let Visit::Stack(stack) = visit {
                if stack.carrier.is_some() && self.is_stopped() {
                    self.again.lock().given_running.push(stack);
                }
                part.want_again(&stack, true);
                let revisit = visitor(&stack, &part.found.roots);
                part.want_again(&stack, revisit == Revisit::NextTime);
            }
        }
    }

    /// Stores `value` in the slot of `root`, wherever its stack's bytes are now. It may be called from any thread, during
    /// the visit or after it. It does nothing if that stack has been dropped since.
    ///
    /// # Safety
    /// `root` came from this scan, and its frame can go on with `value`. Its stack is writable wherever its bytes are. No
    /// other thread is resuming the carriers.
    ///
    /// # Panics
    /// Unless the carriers are [stopped](super::ScanOptions::stop) and `root` [can hold](Root::can_hold) `value`.
    #[inline]
    pub unsafe fn set(&self, root: &Root, value: usize) {
        assert!(self.is_stopped(), "a root can be changed only while the carriers are stopped");
        let slot = self.registry().shared.stacks.slot(root.stack.slot());
        let claim = slot.claim(|| ());
        let current = match &claim {
            Claim::Won(claim) => claim.word.id(),
            Claim::Mounted(id) => *id,
        };
        if current == root.stack {
            // SAFETY: it is claimed or on a stopped carrier, and no carrier has run since the root was found (rule 23).
            unsafe { root.write(slot, value) };
        }
    }

    /// Lets stopped carriers go on, while the scan stays open. Every stack is still visited as it was at the stop: a
    /// carrier reads one that has not been before it mounts it.
    pub fn resume_carriers(&self) {
        self.change_users(|users| {
            if let Some(stopper) = users.stopper.take() {
                self.is_stopped.store(false, Relaxed);
                self.registry().shared.refusing.leave(stopper);
            }
        });
        self.registry().shared.carriers.resume();
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        self.users
            .lock()
            .stopper
            .inspect(|&stopper| self.registry().shared.refusing.leave(stopper));
    }
}

impl fmt::Debug for Scan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").field("is_stopped", &self.is_stopped).finish_non_exhaustive()
    }
}
