//! Where another thread's own stack lies.
//!
//! The C library could say, but takes a lock, and crashes if the thread has just exited. It keeps each thread's
//! *control block*, to which its `pthread_t` points, at the old end of its stack:
//!
//! ```text
//!   older   | control block, with the start routine and its argument |
//!           | thread-locals                                          |
//!   younger | frames                                                 |
//!           | guard                                                  |
//! ```
//!
//! Only the stack that the program began on has none.

use super::procfs::File;
use super::stack::{main_stack, pthread_stack};
use super::thread::pthread_self;
use super::{PROBE_STEP, Process, Refused, Suspension, ThreadHandle, forks, thread_id, try_read};
use crate::addr::{StackAddr, StackBounds, WORD};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// More than glibc's control block takes, and musl's with what follows it.
const CONTROL_BLOCK: usize = 2560;
/// Up to this many bytes of frames, looking for a guard among them is quicker than reading the process's mappings.
const SHALLOW: usize = 256 << 10;

/// What has been found out about one thread's.
#[derive(Default)]
pub(crate) struct OwnStack {
    control_block: usize,
    end: usize,
    /// Where the stack begins, once that has been needed.
    low: Option<StackAddr>,
}

/// What all the threads of this process have in common.
pub(super) struct Layout {
    /// Where a control block has its thread's id, and the head of its robust mutexes.
    id_offset: Option<usize>,
    robust_offset: Option<usize>,
    /// False if the process was forked by another thread, which has the process's id here.
    leader_is_main: bool,
}

impl Layout {
    pub(super) fn find() -> Self {
        let (block, id) = (pthread_self(), thread_id());
        // Relaxed: every thread works out the same.
        static ID_OFFSET: AtomicUsize = AtomicUsize::new(0);
        let id_offset =
            (ID_OFFSET.load(Relaxed)..1024).step_by(4).find(|it| read_id(block + it) == Some(id));
        ID_OFFSET.store(id_offset.unwrap_or(0), Relaxed);
        let mut layout = Self {
            id_offset,
            robust_offset: robust_head(id).and_then(|head| head.checked_sub(block)),
            leader_is_main: true,
        };
        layout.leader_is_main = layout.find_out_whether_leader_is_main();
        layout
    }

    fn find_out_whether_leader_is_main(&self) -> bool {
        /// The process's id, and then the answer. Relaxed: every thread works out the same.
        static KNOWN: AtomicU64 = AtomicU64::new(0);
        let process = std::process::id();
        if KNOWN.load(Relaxed) >> 1 != process.into() {
            let leader = ThreadHandle::with_id(process.cast_signed());
            let block = match leader.id() == thread_id() {
                true => Some(pthread_self()),
                false if leader.has_exited() => None,
                false if forks() > 0 => Some(super::process::forking_thread()),
                false => self.by_robust_head(leader.id()),
            };
            let has_block =
                |block| pthread_stack(block).is_ok_and(|it| it.high.0.abs_diff(block) < SHALLOW);
            KNOWN
                .store(u64::from(process) << 1 | u64::from(!block.is_some_and(has_block)), Relaxed);
        }
        KNOWN.load(Relaxed) & 1 == 1
    }

    /// glibc tells the kernel of that list as each thread starts.
    fn by_robust_head(&self, id: i32) -> Option<usize> {
        robust_head(id)?.checked_sub(self.robust_offset?).filter(|&block| self.is_of(block, id))
    }

    fn is_of(&self, block: usize, id: i32) -> bool {
        self.id_offset.is_some_and(|offset| read_id(block + offset) == Some(id))
    }
}

impl Process {
    /// With `sp`, the result may leave out what lies below that, if the stack has it. Gives `None` if
    /// the stack cannot be found.
    pub(crate) fn own_stack(
        &self,
        thread: &ThreadHandle,
        suspension: Option<&Suspension>,
        known: &mut OwnStack,
        sp: Option<StackAddr>,
    ) -> Option<StackBounds> {
        let id = thread.id();
        if id.cast_unsigned() == std::process::id() && self.layout.leader_is_main {
            return main_stack(sp.unwrap_or(StackAddr(0))).ok();
        }
        let control_block = (suspension.and_then(Suspension::control_block))
            .or_else(|| Some(known.control_block).filter(|&it| self.layout.is_of(it, id)))
            .or_else(|| self.layout.by_robust_head(id))
            .or_else(|| self.find_control_block(sp?, id))?;
        if control_block != known.control_block {
            *known = OwnStack { control_block, end: end_of(control_block), low: None };
        }
        let high = StackAddr(known.end);
        if let Some(sp) = sp.filter(|sp| control_block.wrapping_sub(sp.0) < SHALLOW)
            && (sp.0..control_block)
                .step_by(PROBE_STEP)
                .all(|it| super::is_readable(StackAddr(it & !(WORD - 1))))
        {
            return Some(StackBounds { low: sp, high });
        }
        known.low = (known.low)
            .or_else(|| self.start_of_allocation(control_block))
            .or_else(|| start_of_mapping(control_block));
        known.low.map(|low| StackBounds { low, high })
    }

    /// glibc and musl both note in the control block where the memory that they mapped for the thread begins, and in the
    /// next word its size. The mappings do not show that, once a local has been locked or given a guard page.
    fn start_of_allocation(&self, control_block: usize) -> Option<StackAddr> {
        let [low, high] = [control_block, control_block + CONTROL_BLOCK].map(StackAddr);
        let (mut previous, mut lowest) = (0, control_block);
        self.read(StackBounds { low, high }, |words| {
            for &size in words {
                let start = std::mem::replace(&mut previous, size);
                let ends_just_past = start.wrapping_add(size).wrapping_sub(control_block) < SHALLOW;
                if ends_just_past && start.is_multiple_of(PROBE_STEP) && size < start {
                    lowest = lowest.min(start);
                }
            }
        });
        (lowest < control_block).then_some(StackAddr(lowest))
    }

    /// On x86-64 it begins with its own address.
    fn find_control_block(&self, sp: StackAddr, id: i32) -> Option<usize> {
        let (mut next, mut found) = (sp.0.next_multiple_of(WORD), None);
        while found.is_none() && next - sp.0 < 64 << 20 {
            let page = StackBounds { low: StackAddr(next), high: StackAddr(next + PROBE_STEP) };
            let is_readable = self.read(page, |words| {
                for &word in words {
                    found = found.or((word == next && self.layout.is_of(word, id)).then_some(word));
                    next += WORD;
                }
            });
            if !is_readable {
                break;
            }
        }
        found
    }
}

/// The calling thread's.
pub(super) fn of_caller() -> Result<StackBounds, Refused> {
    // On a fiber of the main thread, finding out reads all the mappings.
    thread_local!(static KNOWN: Cell<Option<StackBounds>> = const { Cell::new(None) });
    let bounds = KNOWN.get().map_or_else(super::thread_stack, Ok)?;
    let bounds = super::grown_stack(bounds, StackAddr::of_caller()).unwrap_or(bounds);
    KNOWN.set(Some(bounds));
    Ok(bounds)
}

/// The mapping usually ends a little short of [`CONTROL_BLOCK`], and a read that fails is made again the slow way.
fn end_of(control_block: usize) -> usize {
    let (end, next_page) =
        (control_block + CONTROL_BLOCK, (control_block + 1).next_multiple_of(PROBE_STEP));
    if end <= next_page || super::is_readable(StackAddr(next_page)) { end } else { next_page }
}

fn robust_head(id: i32) -> Option<usize> {
    let (mut head, mut len) = (0_usize, 0_usize);
    // SAFETY: both places are valid for the call.
    let status = unsafe { libc::syscall(libc::SYS_get_robust_list, id, &mut head, &mut len) };
    (status == 0 && head != 0).then_some(head)
}

fn read_id(addr: usize) -> Option<i32> {
    let mut word = [0];
    try_read(addr & !(WORD - 1), &mut word).then(|| super::mark_defined(&mut word))?;
    Some((word[0] >> (8 * (addr % WORD))) as i32)
}

fn start_of_mapping(addr: usize) -> Option<StackAddr> {
    let mut found = None;
    let lines = File::open(format_args!("/proc/thread-self/maps")).ok()?.for_each_line(|line| {
        let mut ends = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (ends.next(), ends.next())
            && (start..end).contains(&addr)
        {
            found = Some(StackAddr(start));
        }
    });
    lines.ok().and(found)
}
