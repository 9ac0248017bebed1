//! One body that can make every kind of call. Its caller chooses which, by a list of steps.
//!
//! ```text
//!   prologue   keeps the step and its root in the frame, reports the label and the word, and jumps to the step's door
//!   doors      one call each, with the next step as its argument
//!   epilogue   reports the root, and that the frame has returned
//!   data       the label, the word, two callees, two veneers and an exit
//! ```

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;

use codecache::roots::MapSlot;
use codecache::stackwalk::{Anchor, Anchors, ReturnAddr, StackAddr};
use codecache::{CallSite, Carrier, CodeAddr, CodeCache, LandedFrame, Landing, Region, Symbol};
use std::cell::Cell;
use std::sync::LazyLock;

pub(crate) type Function = extern "C-unwind" fn(*const Step);

/// How a body goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Door {
    FirstSite,
    SecondSite,
    /// To a callee that is fixed as the body is written.
    Direct,
    /// Through an entry's cell.
    Cell,
    Host,
    /// The same, by a call that the landing does not list.
    Unlisted,
    /// It returns at once.
    None,
}

impl Door {
    /// Those that can lead to another body.
    pub(crate) const LINKS: [Self; 4] =
        [Self::FirstSite, Self::SecondSite, Self::Direct, Self::Cell];
}

/// Offsets in the body.
pub(crate) struct Layout {
    code: Vec<u8>,
    /// Of an instruction past the first, from which the body does the same.
    pub(crate) second_entrance: usize,
    /// By [`Door`]. A site is the first instruction of its door.
    doors: Vec<usize>,
    /// Where the call of each door returns to.
    returns: Vec<usize>,
}

pub(crate) static LAYOUT: LazyLock<Layout> = LazyLock::new(arch::assemble);

/// Where the data begins.
pub(crate) const LABEL: usize = 224;
pub(crate) const WORD: usize = LABEL + 8;
pub(crate) const DIRECT: usize = WORD + 8;
pub(crate) const CELL: usize = DIRECT + 8;
const VENEERS: usize = CELL + 8;
const EXIT: usize = VENEERS + 2 * CallSite::VENEER_LEN;
pub(crate) const LEN: usize = EXIT + Region::EXIT_LEN;

/// Distances from the frame pointer.
const ROOT_SLOT: i32 = -8;
const STEP_SLOT: isize = -16;

/// What one frame is to do, and what it has found. The machine code knows these offsets.
#[repr(C)]
pub(crate) struct Step {
    door: usize,
    /// The frame takes it, and gives back what it has at its end.
    pub(crate) root: Cell<usize>,
    /// What a door to the host calls, or zero for the body's exit.
    host: usize,
    pub(crate) label: Cell<u64>,
    pub(crate) word: Cell<u64>,
    pub(crate) ending: Cell<Ending>,
    /// The cache in which it runs a cycle, if it lands.
    pub(crate) reclaims_on_landing: Option<CodeCache>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Ending {
    /// It is live, or has been unwound.
    None = 0,
    Returned = 1,
    Landed = 2,
}

impl Step {
    pub(crate) fn new(door: Door, root: usize) -> Self {
        let (label, word) = Default::default();
        let (door, ending) = (LAYOUT.doors[door as usize], Ending::None.into());
        Self { door, root: root.into(), host: 0, label, word, ending, reclaims_on_landing: None }
    }
}

/// The steps of one call, through several bodies and out to the host. They lie in the heap, where no walk finds them.
pub(crate) struct Route(Vec<Step>);

impl Route {
    /// Unless it `can_divert`, a last call to the host has an anchor that only copies its return address.
    pub(crate) fn new(steps: impl IntoIterator<Item = Step>, can_divert: bool) -> Self {
        let mut steps = Vec::from_iter(steps);
        if let Some(last) = steps.last_mut().filter(|_| !can_divert) {
            last.host = work_with_copied_address as *const () as usize;
        }
        // For whatever the last door leads to.
        steps.push(Step::new(Door::None, 0));
        Self(steps)
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.0
    }

    /// Gives `call` the argument with which a body takes this route, and runs `work` if that leads to the host.
    pub(crate) fn take<R>(&self, mut work: impl FnMut(), call: impl FnOnce(*const Step) -> R) -> R {
        let mut work: &mut dyn FnMut() = &mut work;
        self.0[self.0.len() - 1].root.set((&raw mut work).expose_provenance());
        call(self.0.as_ptr())
    }
}

extern "C-unwind" fn work(last: &Step) {
    // SAFETY: `Route::take` has put it there, and has not returned.
    unsafe { (*std::ptr::with_exposed_provenance_mut::<&mut dyn FnMut()>(last.root.get()))() }
}

extern "C-unwind" fn work_with_copied_address(last: &Step, fp: StackAddr, to: ReturnAddr) {
    anchored(Anchor::exit(fp, to), || work(last));
}

/// Runs `work` with `anchor` pushed, and pops it however `work` ends.
pub(crate) fn anchored<R>(anchor: Anchor, work: impl FnOnce() -> R) -> R {
    struct Pushed<'a>(Anchors, &'a Anchor);
    impl Drop for Pushed<'_> {
        fn drop(&mut self) {
            // SAFETY: it was pushed on this stack.
            unsafe { self.0.pop(self.1) };
        }
    }
    let anchors = Carrier::current().unwrap().anchors();
    // SAFETY: it lies on the running stack until it is popped.
    unsafe { anchors.push(&anchor) };
    let _pushed = Pushed(anchors, &anchor);
    work()
}

/// Functions outside the cache, which report their index as their label. Each can also stand for a cell.
pub(crate) static HOSTS: [Function; 2] = [host::<0>, host::<1>];

extern "C-unwind" fn host<const INDEX: u64>(step: *const Step) {
    // SAFETY: a route has a step for whatever its last door leads to.
    let step = unsafe { &*step };
    step.label.set(INDEX);
    step.ending.set(Ending::Returned);
}

pub(crate) fn host_address(index: usize) -> CodeAddr {
    CodeAddr(HOSTS[index] as usize)
}

/// # Safety
/// A body or one of the [`HOSTS`] lies at `address`, and is kept until it has been called with the steps of a route.
#[inline(always)]
pub(crate) unsafe fn call(address: usize, steps: *const Step) {
    // SAFETY: the caller vouches for it.
    unsafe { std::mem::transmute::<usize, Function>(address)(steps) }
}

/// Writes all but the data words and the sites' targets.
pub(crate) fn write(region: &mut Region) {
    assert!(LAYOUT.code.len() <= LABEL);
    region.write(0, &LAYOUT.code).unwrap();
    region.write_exit(EXIT, CodeAddr(work as *const () as usize), 0).unwrap();
}

/// The offsets of the site at [`Door::LINKS`]`[index]`, and of its veneer.
pub(crate) fn site(index: usize) -> (usize, usize) {
    (LAYOUT.doors[index], VENEERS + index * CallSite::VENEER_LEN)
}

pub(crate) fn declare_stack_maps(region: &mut Region) {
    for &offset in &LAYOUT.returns {
        region.stack_map(offset, [MapSlot::Word(ROOT_SLOT)]).unwrap();
    }
}

/// One for every door but [`Door::Unlisted`], in a body whose tag is `tag`.
pub(crate) fn landing(tag: u64) -> Landing {
    let mut landing = Landing::calling(move |frame: &mut LandedFrame<'_>| {
        let fp = std::ptr::with_exposed_provenance::<u8>(frame.frame_pointer.0);
        // SAFETY: the frame is intact, and its step outlives it.
        let (step, root) = unsafe {
            (*fp.offset(STEP_SLOT).cast::<&Step>(), *fp.offset(ROOT_SLOT as isize).cast::<usize>())
        };
        let door = frame.landed.data as usize;
        assert_eq!(
            (frame.landed.tag, LAYOUT.doors[door], frame.landed.offset),
            (tag, step.door, LAYOUT.returns[door]),
            "a frame has landed as one of another body or call"
        );
        step.root.set(root);
        step.reclaims_on_landing.iter().for_each(|cache| _ = cache.reclaim().unwrap());
        step.ending.set(Ending::Landed);
    });
    for (door, &offset) in LAYOUT.returns[..Door::Unlisted as usize].iter().enumerate() {
        landing.site(offset, door as u64);
    }
    landing
}

/// With an `.eh_frame` for the body at `start`, which holds at each of its calls.
pub(crate) fn unwindable(start: CodeAddr) -> Symbol {
    fn entry(parts: &[&[u8]]) -> Vec<u8> {
        let mut bytes = parts.concat();
        bytes.resize((bytes.len() + 4).next_multiple_of(8) - 4, 0);
        [&(bytes.len() as u32).to_le_bytes(), &bytes[..]].concat()
    }
    // The id, version 1 and no augmentation.
    let common = entry(&[&[0, 0, 0, 0, 1, 0], arch::UNWIND_RULES]);
    let back = common.len() as u32 + 4;
    let description = entry(&[&back.to_le_bytes(), &start.0.to_le_bytes(), &LABEL.to_le_bytes()]);
    let mut symbol = Symbol::new("doors");
    symbol.eh_frame = [common, description, vec![0; 4]].concat();
    symbol
}
