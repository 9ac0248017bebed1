//! What this process has registered with the unwinder.
//!
//! A forked child may inherit the registrations of a cache without its memory, and may map a new cache
//! at the same addresses. So they are listed here, for that cache to withdraw.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use stackwalk::sync::plain::Mutex;

unsafe extern "C" {
    fn __register_frame(first: *const u8);
    fn __deregister_frame(first: *const u8);
    fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const u8;
}

/// A common entry that has no rules: length, id, version, no augmentation, alignments, return column.
pub(super) const BLANK_COMMON: [u8; 16] = [12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0, 0, 0];

/// Keeps what is registered alive.
pub(super) trait Owner: Send + Sync {
    /// Called just before the withdrawal.
    fn withdrawing(&self) {}
}

impl Owner for crate::symbol::Symbol {}
impl Owner for Vec<u64> {}

struct Registered {
    code_end: usize,
    /// The address of the first description.
    first: usize,
    owner: Arc<dyn Owner>,
}

type Map = BTreeMap<usize, Registered>;

/// By the first address of code that each covers.
static REGISTERED: Mutex<Map> = Mutex::new(BTreeMap::new());

/// Holds the map across a `fork`, so that the child finds it whole, and none of our calls inside the unwinder.
pub(crate) fn freeze_unwinder() -> impl Sized {
    REGISTERED.lock()
}

/// Known to the unwinder until it is dropped.
pub(super) struct Registration {
    code: usize,
    first: usize,
    /// So that no later registration has the same `first`.
    _owner: Arc<dyn Owner>,
}

impl Registration {
    /// # Safety
    /// `first` is a description in a valid section that `owner` keeps. It covers `code`,
    /// in a cache of the caller's.
    pub(super) unsafe fn new(code: Range<usize>, first: *const u8, owner: Arc<dyn Owner>) -> Self {
        let Range { start: code, end: code_end } = code;
        let registered =
            Registered { code_end, first: first.expose_provenance(), owner: Arc::clone(&owner) };
        let mut map = REGISTERED.lock();
        map.remove(&code).into_iter().for_each(withdraw);
        // SAFETY: the section is valid, and the map keeps its owner until it is withdrawn.
        unsafe { __register_frame(first) };
        map.insert(code, registered);
        Self { code, first: first.addr(), _owner: owner }
    }

    /// Describes `ranges`, which together make up `code`, and in which nothing runs.
    pub(super) fn without_rules(code: Range<usize>, ranges: &[Range<usize>]) -> Self {
        let common = BLANK_COMMON.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let mut words: Vec<u64> = common.collect();
        for range in ranges {
            let (len, back) = (20, (size_of_val(&*words) + size_of::<u32>()) as u64);
            words.extend([back << 32 | len, range.start as u64, range.len() as u64]);
        }
        words.push(0);
        let first = words.as_ptr().cast::<u8>().wrapping_add(BLANK_COMMON.len());
        // SAFETY: the section was just made, and moving the vector does not move it.
        unsafe { Self::new(code, first, Arc::new(words)) }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut map = REGISTERED.lock();
        if map.get(&self.code).is_some_and(|it| it.first == self.first) {
            map.remove(&self.code).into_iter().for_each(withdraw);
        }
    }
}

/// For addresses that have just been mapped, so that whatever was registered for them is stale.
pub(super) fn withdraw_all_in(code: Range<usize>) {
    let mut map = REGISTERED.lock();
    // One that starts lower may reach in.
    let below = map.range(..code.start).next_back().filter(|(_, it)| it.code_end > code.start);
    let from = below.map_or(code.start, |(&start, _)| start);
    map.extract_if(from..code.end, |_, _| true).for_each(|(_, stale)| withdraw(stale));
}

/// The description that the unwinder would use at `pc`, or null.
pub(super) fn find(pc: usize) -> *const u8 {
    // libgcc holds its own lock meanwhile, which no fork may catch.
    let _map = REGISTERED.lock();
    // SAFETY: `pc` is only compared, and `bases` has room for the three addresses that are written.
    unsafe { _Unwind_Find_FDE(pc, &mut [0; 3]) }
}

fn withdraw(Registered { first, owner, .. }: Registered) {
    owner.withdrawing();
    // SAFETY: it was registered once, and has just left the map.
    unsafe { __deregister_frame(std::ptr::with_exposed_provenance(first)) };
}
