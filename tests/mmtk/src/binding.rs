//! Where MMTk meets Exuvia: stopping the carriers, and finding and changing the roots.
//!
//! It opens a stopped scan in `stop_all_mutators`, reports all roots in `scan_vm_specific_roots`, and ends the scan in
//! `resume_mutators`.
//!
//! MMTk moves objects after the visit, so return `Revisit::NextTime` if your plan can leave a survivor in the nursery.
//! These roots are precise. A conservative root must go to `create_process_pinning_roots_work`, which needs a plan that can
//! pin.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, OnceLock, RwLock};

use codecache::roots::{Collector, Revisit, Root, Scan, ScanOptions};
use codecache::{Carrier, CodeCache, DataWord};
use mmtk::util::opaque_pointer::{VMMutatorThread, VMThread, VMWorkerThread};
use mmtk::util::{Address, ObjectReference, OpaquePointer};
use mmtk::vm::slot::{Slot, UnimplementedMemorySlice};
use mmtk::vm::{
    ActivePlan, Collection, GCThreadContext, RootsWorkFactory, Scanning, SlotVisitor, VMBinding,
};
use mmtk::{MMTK, MMTKBuilder, Mutator, memory_manager};

use crate::cells::{self, Cells};

#[derive(Default)]
pub struct Binding;

impl VMBinding for Binding {
    type VMObjectModel = Cells;
    type VMReferenceGlue = Cells;
    type VMScanning = Self;
    type VMCollection = Self;
    type VMActivePlan = Self;
    type VMSlot = Reference;
    type VMMemorySlice = UnimplementedMemorySlice<Reference>;

    const MIN_ALIGNMENT: usize = 8;
}

/// MMTk's hooks have no receiver, so a process has one of these.
pub struct Runtime {
    pub mmtk: Box<MMTK<Binding>>,
    pub cache: CodeCache,
    collector: Collector,
    /// Open from when the carriers stop until they go on.
    scan: RwLock<Option<Scan<'static>>>,
    /// Listed once for each collection. A sweep that is under way may free a body between two visits, and MarkCompact
    /// clears its marks only from the objects that the second reaches.
    heap_words: Mutex<Vec<Reference>>,
    /// Only a running carrier changes the list, so it stands still during a collection.
    mutators: Mutex<Vec<VMMutatorThread>>,
    pub collections: Mutex<usize>,
    collection_ended: Condvar,
    pub nursery_collections: AtomicUsize,
    pub stack_roots_moved: AtomicUsize,
    pub code_roots_moved: AtomicUsize,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

impl Runtime {
    pub fn start(cache: CodeCache, builder: &MMTKBuilder) -> &'static Self {
        let runtime = RUNTIME.get_or_init(|| Self {
            mmtk: memory_manager::mmtk_init(builder),
            collector: Collector::new(cache.registry()),
            cache,
            scan: RwLock::default(),
            heap_words: Mutex::default(),
            mutators: Mutex::default(),
            collections: Mutex::default(),
            collection_ended: Condvar::new(),
            nursery_collections: AtomicUsize::default(),
            stack_roots_moved: AtomicUsize::default(),
            code_roots_moved: AtomicUsize::default(),
        });
        runtime.mmtk.initialize_collection(VMThread::UNINITIALIZED);
        runtime
    }

    pub fn get() -> &'static Self {
        RUNTIME.get().expect("the runtime has started")
    }

    /// Runs `work` as a carrier that can allocate. Its thread, to MMTk, is the address of its `Mutator`.
    pub fn attach(&'static self, work: impl FnOnce(Carrier, VMMutatorThread)) {
        let as_mutator = |carrier| {
            let place = Box::into_raw(Box::<Mutator<Binding>>::new_uninit()).cast();
            let thread = VMMutatorThread(thread_at(Address::from_mut_ptr(place)));
            let mutator = *memory_manager::bind_mutator(&self.mmtk, thread);
            // SAFETY: it was allocated for one.
            unsafe { std::ptr::write(place, mutator) };
            self.mutators.lock().unwrap().push(thread);
            work(carrier, thread);
            self.mutators.lock().unwrap().retain(|&it| it != thread);
            // SAFETY: it came from a box, and is no longer listed.
            memory_manager::destroy_mutator(&mut *unsafe { Box::from_raw(place) });
        };
        self.cache.attach(as_mutator).unwrap();
    }

    fn with_scan(&self, work: impl FnOnce(&Scan<'static>)) {
        work(self.scan.read().unwrap().as_ref().expect("the carriers are stopped"));
    }

    fn is_collecting_the_nursery(&self) -> bool {
        self.mmtk.get_plan().generational().is_some_and(|plan| plan.is_current_gc_nursery())
    }
}

fn thread_at(address: Address) -> VMThread {
    VMThread(OpaquePointer::from_address(address))
}

fn heap() -> Vec<Range<usize>> {
    let (start, end) =
        (memory_manager::starting_heap_address(), memory_manager::last_heap_address());
    Vec::from_iter(std::iter::once(start.as_usize()..end.as_usize()))
}

/// A place that holds a reference. A stack's bytes may have been copied elsewhere, and code cannot be written where it
/// runs, so only a field is an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reference {
    Field(Address),
    OnStack(Root),
    InCode(DataWord, u64),
}

impl Slot for Reference {
    fn load(&self) -> Option<ObjectReference> {
        match *self {
            Self::Field(address) => Slot::load(&address),
            Self::OnStack(root) => cells::object(root.value()),
            Self::InCode(_, value) => cells::object(value as usize),
        }
    }

    fn store(&self, object: ObjectReference) {
        let (runtime, value) = (Runtime::get(), object.to_raw_address().as_usize());
        match *self {
            Self::Field(address) => Slot::store(&address, object),
            _ if self.load() == Some(object) => {}
            Self::OnStack(root) => {
                // SAFETY: the root is of this scan, and the object is the same.
                runtime.with_scan(|scan| unsafe { scan.set(&root, value) });
                runtime.stack_roots_moved.fetch_add(1, Relaxed);
            }
            Self::InCode(word, _) => {
                let mut patches = runtime.cache.patches();
                // SAFETY: the object is the same, and no code runs meanwhile.
                unsafe { patches.set(word, value as u64) }.apply().unwrap();
                runtime.code_roots_moved.fetch_add(1, Relaxed);
            }
        }
    }
}

impl Collection<Self> for Binding {
    fn stop_all_mutators<F: FnMut(&'static mut Mutator<Self>)>(_: VMWorkerThread, visit: F) {
        let runtime = Runtime::get();
        let mut options = ScanOptions::precise([runtime.cache.stack_maps().unwrap()]);
        (options.heap, options.stop) = (heap(), true);
        options.all = !runtime.is_collecting_the_nursery();
        runtime.nursery_collections.fetch_add(usize::from(!options.all), Relaxed);
        *runtime.scan.write().unwrap() = Some(runtime.collector.scan(&options).unwrap());
        let words = runtime.cache.heap_words_in(&heap()).unwrap().into_iter();
        *runtime.heap_words.lock().unwrap() =
            words.map(|(word, value)| Reference::InCode(word, value)).collect();
        Self::mutators().for_each(visit);
    }

    fn resume_mutators(_: VMWorkerThread) {
        let runtime = Runtime::get();
        // Counted first, so that no carrier takes this for the end of a collection that it asks for afterwards.
        *runtime.collections.lock().unwrap() += 1;
        runtime.collection_ended.notify_all();
        *runtime.scan.write().unwrap() = None;
    }

    fn block_for_gc(_: VMMutatorThread) {
        let Runtime { collections, collection_ended, .. } = Runtime::get();
        // No collection can end until this carrier blocks.
        let before = *collections.lock().unwrap();
        stackwalk::blocking(|| {
            drop(collection_ended.wait_while(collections.lock().unwrap(), |now| *now == before));
        });
    }

    fn spawn_gc_thread(_: VMThread, GCThreadContext::Worker(worker): GCThreadContext<Self>) {
        std::thread::spawn(move || {
            let thread = VMWorkerThread(thread_at(Address::from_ref(&*worker)));
            memory_manager::start_worker(&Runtime::get().mmtk, thread, worker);
        });
    }
}

impl Scanning<Self> for Binding {
    fn scan_object<V: SlotVisitor<Reference>>(
        _: VMWorkerThread,
        cell: ObjectReference,
        to: &mut V,
    ) {
        to.visit_slot(Reference::Field(cells::tail_field(cell)));
    }

    /// A parked stack belongs to no mutator, so all stacks are scanned together.
    fn scan_roots_in_mutator_thread(
        _: VMWorkerThread,
        _: &'static mut Mutator<Self>,
        _: impl RootsWorkFactory<Reference>,
    ) {
    }

    fn scan_vm_specific_roots(_: VMWorkerThread, mut factory: impl RootsWorkFactory<Reference>) {
        const PACKET: usize = 4096;
        let runtime = Runtime::get();
        let mut found = runtime.heap_words.lock().unwrap().clone();
        runtime.with_scan(|scan| {
            scan.visit(|_, roots| {
                found.extend(roots.iter().copied().map(Reference::OnStack));
                // None of these plans leaves a survivor in the nursery.
                Revisit::IfItRuns
            });
        });
        found.chunks(PACKET).for_each(|packet| factory.create_process_roots_work(packet.to_vec()));
    }

    /// The compacting plans mark from the roots, and then come back to update them.
    fn prepare_for_roots_re_scanning() {
        Runtime::get().with_scan(Scan::rewind);
    }

    fn notify_initial_thread_scan_complete(_: bool, _: VMWorkerThread) {}

    fn supports_return_barrier() -> bool {
        false
    }
}

impl ActivePlan<Self> for Binding {
    fn is_mutator(thread: VMThread) -> bool {
        Runtime::get().mutators.lock().unwrap().contains(&VMMutatorThread(thread))
    }

    fn mutator(VMMutatorThread(VMThread(place)): VMMutatorThread) -> &'static mut Mutator<Self> {
        // SAFETY: `attach` has put one there. Its carrier uses it only while running, and MMTk only during a stop.
        unsafe { place.to_address().as_mut_ref() }
    }

    fn mutators<'a>() -> Box<dyn Iterator<Item = &'a mut Mutator<Self>> + 'a> {
        let threads = Runtime::get().mutators.lock().unwrap().clone();
        Box::new(threads.into_iter().map(|thread| &mut *Self::mutator(thread)))
    }

    fn number_of_mutators() -> usize {
        Runtime::get().mutators.lock().unwrap().len()
    }
}
