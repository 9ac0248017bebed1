//! Giving a forked child the code, at little cost to a child that only calls `exec`.
//!
//! The two views are of shared memory, which a fork does not copy. So a process that forks keeps a *mirror* of its code
//! in private memory, and before each fork brings up to date the parts that have changed. The child maps its
//! copy-on-write mirror in place of the executable view, and so shares those pages with its siblings. Only when it first
//! writes code does it copy them into two views of its own.

use super::memory::CodeMemory;
use super::views::{EXECUTABLE, View, Views};
use crate::error::Error;
use stackwalk::internal::undisturbed;
use stackwalk::sync::forks;
use stackwalk::sync::plain::{Mutex, MutexGuard};
use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Set in the owner's word while the code runs from an inherited mirror.
const ON_MIRROR: u32 = 1 << 31;

pub(super) struct Inheritance {
    is_inheritable: bool,
    /// One more than `forks()` in the process that may write the code. Where the kernel can, it also wipes the word
    /// in a child, which covers one that was made without `fork`.
    owner: super::ZeroedWords,
    /// Set only in a child, while that has one thread.
    refusal: OnceLock<&'static str>,
    /// For each part of the code: whether the mirror may differ.
    is_stale: Box<[AtomicBool]>,
    copies: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    /// It is as long as the code has needed.
    mirror: Option<View>,
    /// Whether the executable view is a mirror that this process has inherited.
    runs_from_mirror: bool,
    /// Meanwhile, the executable view that is to replace that, and the pages to copy.
    successor: Option<(View, Vec<Range<usize>>)>,
}

/// The code as a child will find it. It keeps the mappings from changing until then.
pub(crate) struct Snapshot<'a> {
    resident: Vec<Range<usize>>,
    file: MutexGuard<'a, Option<File>>,
    copies: MutexGuard<'a, Copies>,
}

impl Inheritance {
    pub(super) fn new(is_inheritable: bool, parts: usize) -> Result<Self, Error> {
        let owner = super::ZeroedWords::new(1)?;
        owner.get()[0].store(forks() + 1, Relaxed);
        // SAFETY: the range is our own mapping, and the advice changes nothing in this process.
        unsafe { libc::madvise(owner.get().as_ptr().cast_mut().cast(), 1, libc::MADV_WIPEONFORK) };
        let is_stale = (0..parts).map(|_| AtomicBool::new(true)).collect();
        Ok(Self {
            is_inheritable,
            owner,
            refusal: OnceLock::new(),
            is_stale,
            copies: Mutex::default(),
        })
    }

    #[inline]
    fn owner(&self) -> u32 {
        // Pairs with the Release in `set_owner`.
        self.owner.get()[0].load(Acquire)
    }

    fn set_owner(&self, owner: u32) {
        // Whoever finds `ON_MIRROR` gone finds the pages copied.
        self.owner.get()[0].store(owner, Release);
    }
}

impl CodeMemory {
    /// The one check for a forked child that may not change the code.
    #[inline]
    pub(crate) fn ensure_not_forked(&self) -> Result<(), Error> {
        if self.inheritance.owner() & !ON_MIRROR == forks() + 1 {
            Ok(())
        } else {
            Err(self.refusal())
        }
    }

    #[cold]
    fn refusal(&self) -> Error {
        self.inheritance
            .refusal
            .get()
            .map_or(Error::Forked, |&reason| Error::NotInherited { reason })
    }

    /// Comes before each change to the code or its pages.
    #[inline]
    pub(super) fn ensure_writable(&self) -> Result<(), Error> {
        if self.inheritance.owner() == forks() + 1 {
            Ok(())
        } else {
            undisturbed(|| self.leave_mirror())
        }
    }

    #[cold]
    fn leave_mirror(&self) -> Result<(), Error> {
        self.ensure_not_forked()?;
        let mut copies = self.inheritance.copies.lock();
        if let (Some((successor, resident)), Some(writable)) =
            (&copies.successor, &self.views.writable)
        {
            // SAFETY: nobody writes either view until the owner's word says so. The successor then has the same bytes,
            // and takes their place in one step.
            unsafe {
                resident
                    .iter()
                    .for_each(|pages| writable.copy_from(&self.views.executable, pages.clone()));
                self.views.executable.replace_with(successor)?;
            }
            resident.iter().for_each(|pages| self.flush(pages.clone()));
            self.dump_nothing();
            self.dump_only(resident.iter().cloned());
            copies.runs_from_mirror = false;
            std::mem::forget(copies.successor.take().map(|(moved, _)| moved));
        }
        self.inheritance.set_owner(forks() + 1);
        Ok(())
    }

    /// A child that is to take over keeps the addresses, so that nothing else is mapped there first.
    pub(super) fn keep_from_children(&self, view: &View, pages: Range<usize>) -> Result<(), Error> {
        if self.inheritance.is_inheritable {
            return Ok(());
        }
        // SAFETY: the advice changes nothing in this process.
        unsafe { view.advise(pages, libc::MADV_DONTFORK) }
    }

    /// These bytes have been written, and nothing leads to them yet or their patch is not over.
    pub(super) fn note_change(&self, bytes: Range<usize>) {
        // Pairs with the Acquire in `snapshot`.
        self.inheritance.is_stale[self.parts(bytes)]
            .iter()
            .for_each(|part| part.store(true, Release));
    }

    /// These pages have gone back to the system.
    pub(super) fn note_release(&self, pages: Range<usize>) {
        if let Some(mirror) = &self.inheritance.copies.lock().mirror {
            // SAFETY: no body lies on them.
            let _ = unsafe {
                mirror.advise(
                    pages.start.min(mirror.len)..pages.end.min(mirror.len),
                    libc::MADV_DONTNEED,
                )
            };
        }
    }

    /// The caller keeps bodies from being installed, patched or freed. `resident` is in order.
    pub(crate) fn snapshot(&self, resident: Vec<Range<usize>>) -> Result<Snapshot<'_>, Error> {
        let (mut copies, is_stale) = (self.inheritance.copies.lock(), &self.inheritance.is_stale);
        // Private memory, such as an inherited mirror, is copied by the fork itself.
        if self.views.writable.is_some() && !copies.runs_from_mirror {
            let needed = resident.last().map_or(1, |pages| pages.end);
            if copies.mirror.as_ref().is_none_or(|mirror| mirror.len < needed) {
                copies.mirror = None;
                let len =
                    needed.next_power_of_two().max(self.part_size).min(self.views.executable.len);
                copies.mirror = Some(View::scratch(len)?);
                is_stale.iter().for_each(|part| part.store(true, Relaxed));
            }
            // Pairs with the Release in `note_change`.
            let is_stale = Vec::from_iter(is_stale.iter().map(|part| part.swap(false, Acquire)));
            for pages in &resident {
                for part in self.parts(pages.clone()).filter(|&part| is_stale[part]) {
                    let bytes = pages.start.max(part * self.part_size)
                        ..pages.end.min((part + 1) * self.part_size);
                    // SAFETY: the pages lie in both. A region that is being written cannot be published in the child.
                    copies.mirror.iter().for_each(|it| unsafe {
                        it.copy_from(&self.views.executable, bytes.clone())
                    });
                }
            }
        }
        Ok(Snapshot { resident, file: self.file.lock(), copies })
    }

    /// Says whether the child has the code. It may change that unless there is a `refusal`, or a call fails. Either way
    /// it is left no way to the parent's.
    ///
    /// # Safety
    /// The caller is a forked child's only thread, and `snapshot` was made of this memory just before the fork.
    pub(crate) unsafe fn take_over(
        &self,
        snapshot: Result<Snapshot<'_>, Error>,
        refusal: Option<&'static str>,
    ) -> bool {
        // SAFETY: this is the child's only thread.
        let mapped = snapshot.and_then(|mut it| Ok((unsafe { self.map_mirror(&mut it) }?, it)));
        let is_executable = matches!(mapped, Ok((true, _)));
        // SAFETY: as above.
        let outcome =
            mapped.and_then(|(_, snapshot)| unsafe { self.map_successor(snapshot, is_executable) });
        let has_code = is_executable || outcome.is_ok();
        // Leaked, so that a later check can give it out without allocating.
        let Some(reason) = outcome.err().map(|error| &*error.to_string().leak()).or(refusal) else {
            return true;
        };
        self.inheritance.refusal.get_or_init(|| reason);
        self.inheritance.set_owner(0);
        let unused =
            self.views.writable.iter().chain((!has_code).then_some(&self.views.executable));
        // SAFETY: every way to write the code is refused, and so is every call of code that the child lacks.
        unused.for_each(|view| _ = unsafe { view.blank(0..view.len) });
        has_code
    }

    /// Says whether the code can run from there: a policy may forbid making private memory executable.
    ///
    /// # Safety
    /// As for `take_over`.
    unsafe fn map_mirror(
        &self,
        Snapshot { copies, file, .. }: &mut Snapshot<'_>,
    ) -> Result<bool, Error> {
        let view = &self.views.executable;
        // Both are the parent's.
        (**file, copies.successor) = (None, None);
        let Some(mirror) = copies.mirror.take() else { return Ok(true) };
        let len = mirror.len;
        // SAFETY: the mirror has the bytes of the code, and nothing lies beyond it.
        unsafe {
            view.replace_with(&mirror)?;
            std::mem::forget(mirror);
            copies.runs_from_mirror = true;
            (len < view.len).then(|| view.blank(len..view.len)).transpose()?;
            let _only_a_dump_depends_on_it = view.advise(0..len, libc::MADV_DODUMP);
            Ok(view.protect(0..len, EXECUTABLE).is_ok())
        }
    }

    /// Maps the child's own two views. The executable one stays aside, if it can, until the code is first written.
    ///
    /// # Safety
    /// As for `take_over`.
    unsafe fn map_successor(
        &self,
        mut snapshot: Snapshot<'_>,
        can_wait: bool,
    ) -> Result<(), Error> {
        if let Some(view) = &self.views.writable {
            let alike = if self.is_memfd.load(Relaxed) { Views::of_memfd } else { Views::dual };
            let (Views { executable, writable }, file) = alike(view.len, 0)?;
            let writable = writable.expect("there are two views");
            // SAFETY: nothing is written through it until the pages have been copied.
            unsafe {
                view.replace_with(&writable)?;
                std::mem::forget(writable);
                let _only_a_dump_depends_on_it =
                    [view, &executable].map(|it| it.advise(0..it.len, libc::MADV_DONTDUMP));
            }
            self.is_memfd.store(file.is_some(), Relaxed);
            *snapshot.file = file.filter(|_| self.is_translated);
            snapshot.copies.successor = Some((executable, std::mem::take(&mut snapshot.resident)));
        }
        drop(snapshot);
        self.inheritance.set_owner((forks() + 1) | ON_MIRROR);
        if can_wait { Ok(()) } else { self.leave_mirror() }
    }
}
