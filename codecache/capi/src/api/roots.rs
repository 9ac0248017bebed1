//! Roots, for a garbage collector. docs/collectors.md is the manual.

use super::caches::exuvia_cache;
use super::cycles::exuvia_cycle;
use super::patching::exuvia_data_word;
use super::prelude::*;
use super::regions::exuvia_region;
use codecache::CodeCache;
use codecache::roots::{Collector, MapSlot, Revisit, Root, Scan, ScanOptions};
use stackwalk::StackId;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A collector's own record of which stacks have run.
pub struct exuvia_collector {
    collector: Collector,
    cache: CodeCache,
}

/// An open walk. Cycles wait until it is freed, so no thread that it waits for may reserve, invalidate or reclaim.
pub struct exuvia_scan {
    scan: Loan,
    /// Relaxed: whoever changes a root has ordered that against resuming.
    is_stopped: AtomicBool,
}

enum Loan {
    Owned(Box<Scan<'static>>),
    /// The handle is freed before the borrow really ends.
    Lent(&'static Scan<'static>),
}

impl Object for exuvia_collector {
    const KIND: Kind = Kind::Collector;
}

impl Object for exuvia_scan {
    const KIND: Kind = Kind::Scan;
}

impl exuvia_scan {
    fn scan(&self) -> &Scan<'static> {
        match &self.scan {
            Loan::Owned(scan) => scan,
            Loan::Lent(scan) => scan,
        }
    }
}

/// Begin with exuvia_scan_options_init. The deadline is the cache's, and so for a conservative scan are the interrupts.
#[repr(C)]
pub struct exuvia_scan_options {
    /// Set by exuvia_scan_options_init.
    pub size: size_t,
    /// Only values in these ranges are reported. With none, any but 0 and UINTPTR_MAX are.
    pub heap: *const exuvia_range,
    pub heap_count: size_t,
    /// With `precise`, any caches beside the collector's whose frames lie on the same stacks.
    pub other_caches: *const Handle<exuvia_cache>,
    pub other_cache_count: size_t,
    /// Reports the slots of stack maps and exuvia_anchor_roots, and not every word.
    pub precise: bool,
    /// Visits every stack, and not only those that have run since this collector saw them.
    pub all: bool,
    /// Keeps the threads at their safepoints. One that is attached then begins and frees the scan inside exuvia_block.
    pub stop: bool,
    /// Leave it zero.
    pub reserved: [u8; 5],
}

impl Default for exuvia_scan_options {
    fn default() -> Self {
        Self {
            size: size_of::<Self>(),
            heap: ptr::null(),
            heap_count: 0,
            other_caches: ptr::null(),
            other_cache_count: 0,
            precise: false,
            all: false,
            stop: false,
            reserved: [0; _],
        }
    }
}

/// One reference on a stack, or one word that may be one. It can be copied.
#[repr(C)]
pub struct exuvia_root {
    pub value: usize,
    /// Whether it is known to be a reference, and so can be changed.
    pub precise: bool,
    pub opaque: MaybeUninit<[u64; 5]>,
}

/// What `opaque` holds: the root, and the number of its scan.
type Origin = (Root, usize);

const _: () = assert!(size_of::<Origin>() <= size_of::<[u64; 5]>());

/// A place in a compiled frame that holds a reference.
#[repr(C)]
pub struct exuvia_map_slot {
    /// From the frame pointer.
    pub offset: i32,
    /// 8, or 4 for a compressed reference.
    pub size: u32,
}

/// Sees the roots of one stack, and says whether the next scan should too, even if that stack does not run.
pub type exuvia_roots_fn = Option<
    extern "C-unwind" fn(
        data: *mut c_void,
        stack_id: u64,
        roots: *const exuvia_root,
        count: size_t,
    ) -> bool,
>;

/// Uses a scan, which it does not free.
pub type exuvia_collect_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, scan: Handle<exuvia_scan>)>;

/// Sees a heap reference that a body embeds.
pub type exuvia_heap_word_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, word: exuvia_data_word, value: u64)>;

impl exuvia_collector {
    /// # Safety
    /// `options` is null or has been initialised, and its lists are as it says.
    unsafe fn translate(&self, options: *const exuvia_scan_options) -> Result<ScanOptions> {
        // SAFETY: each pointer goes with its own count.
        let (given, heap, others) = unsafe {
            let given = read_sized(options)?;
            let heap = list(given.heap, given.heap_count, "the list of ranges")?;
            let others = list(given.other_caches, given.other_cache_count, "the list of caches")?;
            (given, heap, others)
        };
        let mut options = ScanOptions::conservative();
        if given.precise {
            let caches =
                [Ok(&self.cache)].into_iter().chain(others.iter().map(|it| Ok(&*it.get()?.cache)));
            let maps: Result<Vec<_>> =
                caches.map(|it: Result<&CodeCache>| Ok(it?.stack_maps()?)).collect();
            options = ScanOptions::precise(maps?);
        }
        if !heap.is_empty() {
            options.heap = heap.iter().map(|range| range.start..range.end).collect();
        }
        let cycles = self.cache.walk_options();
        (options.deadline, options.interrupts) =
            (cycles.deadline, cycles.interrupts.filter(|_| !given.precise));
        (options.all, options.stop) = (given.all, given.stop);
        Ok(options)
    }
}

/// Makes a collector that has seen none of the cache's stacks.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_collector_new(
    cache: Handle<exuvia_cache>,
    collector: Out<Handle<exuvia_collector>>,
) -> exuvia_status {
    let make = |it: &exuvia_cache| exuvia_collector {
        collector: Collector::new(it.cache.registry()),
        cache: CodeCache::clone(&it.cache),
    };
    guard(|| collector.make(|| cache.get().map(make)))
}

/// Frees it. A scan that is open may go on.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_collector_free(collector: Handle<exuvia_collector>) -> exuvia_status {
    guard(|| collector.free())
}

/// Fills `options` for a conservative, concurrent scan of the stacks that have run. `size` is its sizeof.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_scan_options_init(
    options: *mut exuvia_scan_options,
    size: size_t,
) -> exuvia_status {
    // SAFETY: the header asks for that many bytes.
    guard(|| unsafe {
        write_sized(options, size, exuvia_scan_options { size, ..Default::default() })
    })
}

/// Opens a scan, once every thread has answered it or stopped. `options` may be null for the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_scan_new(
    collector: Handle<exuvia_collector>,
    options: *const exuvia_scan_options,
    scan: Out<Handle<exuvia_scan>>,
) -> exuvia_status {
    let make = || {
        let collector = collector.get()?;
        // SAFETY: the header asks the same.
        let options = unsafe { collector.translate(options) }?;
        let scan = Loan::Owned(Box::new(collector.collector.scan(&options)?));
        Ok(exuvia_scan { scan, is_stopped: options.stop.into() })
    };
    guard(|| scan.make(make))
}

/// Calls `visit` for each stack that no call has visited yet. To split the work, call it from several threads.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_visit(
    scan: Handle<exuvia_scan>,
    visit: exuvia_roots_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        Lender::new(scan, visit, data)
            .map(|(open, mut it)| open.visit(|stack, roots| it.lend(stack.id, roots)))
    })
}

/// As exuvia_scan_visit, for only the stacks that threads have, or have mounted since the scan began. While the threads
/// run, call it again once nothing else is left to trace. The result of `visit` is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_visit_running(
    scan: Handle<exuvia_scan>,
    visit: exuvia_roots_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        let (open, mut lender) = Lender::new(scan, visit, data)?;
        open.visit_running(|stack, roots| _ = lender.lend(stack.id, roots));
        Ok(())
    })
}

/// Calls `visit` for one parked stack, by its exuvia_stack_id, whether or not it has run. It does not if that stack has
/// ended, or is among those of exuvia_scan_visit_running. The result of `visit` is ignored.
/// A fiber that you have not visited must never run again, since its references were neither traced nor updated.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_visit_parked(
    scan: Handle<exuvia_scan>,
    stack_id: u64,
    visit: exuvia_roots_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        let ((open, mut lender), stack) =
            (Lender::new(scan, visit, data)?, StackId::from_bits(stack_id));
        open.visit_parked(stack, |roots| _ = lender.lend(stack, roots));
        Ok(())
    })
}

/// Has the next visits give each stack again that has been given so far, with its roots as they are now. The scan has
/// the threads stopped, and no visit is under way.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_rewind(scan: Handle<exuvia_scan>) -> exuvia_status {
    guard(|| {
        let open = scan.get()?;
        if !open.is_stopped.load(Relaxed) {
            return Err("a scan can be rewound only while the threads are stopped".into());
        }
        open.scan().rewind();
        Ok(())
    })
}

/// Shows a visitor of C's the roots of one stack after another.
struct Lender {
    scan: Handle<exuvia_scan>,
    visit: extern "C-unwind" fn(*mut c_void, u64, *const exuvia_root, size_t) -> bool,
    data: *mut c_void,
    lent: Vec<exuvia_root>,
}

impl Lender {
    fn new<'a>(
        scan: Handle<exuvia_scan>,
        visit: exuvia_roots_fn,
        data: *mut c_void,
    ) -> Result<(&'a Scan<'static>, Self)> {
        let visit = given(visit, "the function")?;
        Ok((scan.get()?.scan(), Self { scan, visit, data, lent: Vec::new() }))
    }

    fn lend(&mut self, stack: StackId, roots: &[Root]) -> Revisit {
        let Self { scan, visit, data, lent } = self;
        lent.clear();
        lent.extend(roots.iter().map(|&root| {
            let mut opaque = MaybeUninit::<[u64; 5]>::uninit();
            // SAFETY: it has room, and is as aligned.
            unsafe { opaque.as_mut_ptr().cast::<Origin>().write((root, scan.number())) };
            exuvia_root { value: root.value(), precise: root.is_precise(), opaque }
        }));
        let wants_it_again = in_host(|| visit(*data, stack.to_bits(), lent.as_ptr(), lent.len()));
        if wants_it_again { Revisit::NextTime } else { Revisit::IfItRuns }
    }
}

/// Stores `value` in the slot of a precise root, from any thread, while the scan has the threads stopped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_scan_set(
    scan: Handle<exuvia_scan>,
    root: Option<&exuvia_root>,
    value: usize,
) -> exuvia_status {
    hot_guard(|| {
        let (open, opaque) = (scan.get()?, given(root, "the root")?.opaque.as_ptr());
        // SAFETY: `exuvia_scan_visit` wrote it.
        let (root, origin) = unsafe { opaque.cast::<Origin>().read() };
        if origin != scan.number() {
            return Err(bad_argument("the root is of another scan"));
        } else if !open.is_stopped.load(Relaxed) {
            return Err("a root can be changed only while the threads are stopped".into());
        } else if !root.can_hold(value) {
            return Err(bad_argument("the root is not precise, or its slot is too small"));
        }
        // SAFETY: it came from this scan, and the header asks for the rest.
        unsafe { open.scan().set(&root, value) };
        Ok(())
    })
}

/// Lets stopped threads go on. Each stack is still visited as it was at the stop.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_resume_threads(scan: Handle<exuvia_scan>) -> exuvia_status {
    guard(|| {
        let scan = scan.get()?;
        scan.is_stopped.store(false, Relaxed);
        scan.scan().resume_carriers();
        Ok(())
    })
}

/// Ends the scan, on any thread, and lets stopped threads go on.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_scan_free(scan: Handle<exuvia_scan>) -> exuvia_status {
    guard(|| match scan.find() {
        Some(exuvia_scan { scan: Loan::Lent(_), .. }) => Err("the scan is only lent".into()),
        _ => scan.free(),
    })
}

/// Runs a cycle in the same walk as a scan, which it lends to `collect`. The caller counts as blocked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_reclaim_during(
    collector: Handle<exuvia_collector>,
    options: *const exuvia_scan_options,
    collect: exuvia_collect_fn,
    data: *mut c_void,
    cycle: Out<exuvia_cycle>,
) -> exuvia_status {
    guard(|| {
        let (owner, collect) = (collector.get()?, given(collect, "the function")?);
        // SAFETY: the header asks the same.
        let options = unsafe { owner.translate(options) }?;
        let (lent, done) = owner.cache.reclaim_during(&owner.collector, &options, |scan| {
            // SAFETY: the only handle that leads to it is freed below.
            let scan = Loan::Lent(unsafe { &*ptr::from_ref(scan).cast() });
            let handle = Handle::new(exuvia_scan { scan, is_stopped: options.stop.into() })?;
            in_host(|| collect(data, handle));
            handle.free()
        })?;
        lent.map(|()| cycle.set(done.into()))
    })
}

/// Says where a frame keeps its references during the call that ends at `return_offset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_region_stack_map(
    region: Handle<exuvia_region>,
    return_offset: size_t,
    slots: *const exuvia_map_slot,
    count: size_t,
) -> exuvia_status {
    let translate = |slot: &exuvia_map_slot| match slot.size {
        8 => Ok(MapSlot::Word(slot.offset)),
        4 => Ok(MapSlot::Half(slot.offset)),
        size => Err(bad_argument(format_args!("a slot has 4 or 8 bytes, not {size}"))),
    };
    guard(|| {
        // SAFETY: the header asks for that many.
        let slots = unsafe { list(slots, count, "the list of slots") }?.iter().map(translate);
        Ok(region.get_mut()?.region.stack_map(return_offset, slots.collect::<Result<Vec<_>>>()?)?)
    })
}

/// Declares a data word that holds a heap reference. Write its value and publish it while running in the cache, with
/// no safepoint in between.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_heap_word(
    region: Handle<exuvia_region>,
    offset: size_t,
    word: Out<exuvia_data_word>,
) -> exuvia_status {
    guard(|| Ok(region.get_mut()?.region.heap_word(offset).map(|it| word.set(it.into()))?))
}

/// Calls `visit` for each such word of a body that has not been freed. It may call exuvia_patch, during a scan too.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_heap_words(
    cache: Handle<exuvia_cache>,
    visit: exuvia_heap_word_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        let (visit, words) = (given(visit, "the function")?, cache.get()?.cache.heap_words()?);
        words.into_iter().for_each(|(word, value)| in_host(|| visit(data, word.into(), value)));
        Ok(())
    })
}

/// The same, for the words whose values lie in one of the ranges, such as a nursery's. It takes no time for the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_heap_words_in(
    cache: Handle<exuvia_cache>,
    heap: *const exuvia_range,
    heap_count: size_t,
    visit: exuvia_heap_word_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        // SAFETY: the header asks for that many.
        let heap = unsafe { list(heap, heap_count, "the list of ranges") }?;
        let heap = Vec::from_iter(heap.iter().map(|range| range.start..range.end));
        let (visit, words) =
            (given(visit, "the function")?, cache.get()?.cache.heap_words_in(&heap)?);
        words.into_iter().for_each(|(word, value)| in_host(|| visit(data, word.into(), value)));
        Ok(())
    })
}

/// Says that `address` has just been stored where `code_roots` will find it. Call it before the next safepoint.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_note_stored(cache: Handle<exuvia_cache>, address: usize) -> exuvia_status {
    hot_guard(|| cache.get().map(|it| it.cache.note_stored(CodeAddr(address))))
}
