//! The homes of compact stacks, and the right to use one.
//!
//! Each home is a lock whose waiters hold no thread. Taking and giving up its [`Key`] is one atomic
//! operation each. A waiter leaves a token in a queue instead; the holder finds it on the way out, and
//! passes the key on with it, so nobody can overtake those who wait.

use std::collections::VecDeque;
use std::ptr;
use std::sync::OnceLock;

use stackwalk::StackBounds;
use stackwalk::sync::Ordering::{Acquire, Relaxed, Release};
use stackwalk::sync::{AtomicU32, AtomicUsize, Cell, Mutex};

use super::Tenant;
use crate::error::Result;
use crate::stack::StackMemory;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and the holder must look at the queues on its way out. Set and cleared under their lock.
const WANTED: u32 = 2;

/// The most vacant homes that a carrier remembers.
const REMEMBERED: usize = 128;
/// Stacks are page-aligned, so their busiest bytes would all compete for the same few cache sets.
/// Each home's base is lowered by a multiple of this.
const STAGGER: usize = 320;
const STAGGERS: usize = 11;

/// Which home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HomeId(pub(crate) u32);

#[repr(align(128))]
struct Home {
    state: AtomicU32,
    /// Set before `Homes::mapped` counts it.
    memory: OnceLock<StackMemory>,
    resident: Cell<*const Tenant>,
}

// SAFETY: `resident` belongs to the holder of the key, which `state` hands from thread to thread.
unsafe impl Send for Home {}
// SAFETY: as for `Send`.
unsafe impl Sync for Home {}

impl Home {
    #[inline]
    fn try_take(&self) -> bool {
        // Pairs with the Releases in `leave` and `pass_on`: we see what the last holder wrote.
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    /// Takes the home, or else makes its holder look at the queues, whose lock the caller holds.
    fn take_or_want(&self) -> bool {
        loop {
            if self.try_take() {
                return true;
            }
            if self.state.compare_exchange(HELD, WANTED, Relaxed, Relaxed) != Err(FREE) {
                return false;
            }
        }
    }
}

/// The right to use a home. Only [`Homes::leave`] gives it up.
#[must_use]
pub(crate) struct Key<'a> {
    home: &'a Home,
    id: HomeId,
}

impl Key<'_> {
    #[inline]
    pub(crate) fn id(&self) -> HomeId {
        self.id
    }

    #[inline]
    pub(super) fn bounds(&self) -> StackBounds {
        let mut bounds = self.memory().bounds();
        bounds.high.0 -= self.id.0 as usize % STAGGERS * STAGGER;
        bounds
    }

    #[inline]
    pub(super) fn resident(&self) -> &Cell<*const Tenant> {
        &self.home.resident
    }

    /// Gives back the pages of a vacant home that was used deeply.
    pub(crate) fn trim(&self) {
        if self.resident().get().is_null() {
            // SAFETY: it is ours, and vacant.
            unsafe { self.memory().trim() };
        }
    }

    #[inline]
    fn memory(&self) -> &StackMemory {
        self.home.memory.get().expect("only a mapped home has a key")
    }
}

/// Where one carrier looks first for a new tenant's home. Only hints: the key decides.
#[derive(Default)]
pub(crate) struct Vacancies {
    vacated: Vec<HomeId>,
    /// Goes round the homes, so that the resident evicted is one that has been there long.
    hand: usize,
}

impl Vacancies {
    #[inline]
    pub(crate) fn note(&mut self, home: HomeId) {
        if self.vacated.len() < REMEMBERED {
            self.vacated.push(home);
        }
    }
}

struct Queues<W> {
    /// By home, with the ticket that says who came first.
    tenants: Vec<VecDeque<(u64, W)>>,
    /// Those who have no home yet. While there are any, every home is `WANTED`.
    homeless: VecDeque<(u64, W)>,
    tickets: u64,
}

impl<W> Queues<W> {
    fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    fn next_for(&mut self, home: HomeId) -> Option<W> {
        let queues = [&mut self.tenants[home.0 as usize], &mut self.homeless];
        let waiting = queues.into_iter().filter_map(|queue| Some((queue.front()?.0, queue)));
        let (_, oldest) = waiting.min_by_key(|&(ticket, _)| ticket)?;
        oldest.pop_front().map(|(_, waiter)| waiter)
    }
}

/// A bounded pool of homes. A `W` stands for whoever waits for one.
pub(crate) struct Homes<W> {
    homes: Box<[Home]>,
    stack_size: usize,
    mapped: AtomicUsize,
    /// How many may be mapped. It drops to `mapped` when the system refuses another.
    limit: AtomicUsize,
    queues: Mutex<Queues<W>>,
}

impl<W> Homes<W> {
    pub(crate) fn new(count: u32, stack_size: usize) -> Self {
        let home = |_| Home {
            state: AtomicU32::new(HELD),
            memory: OnceLock::new(),
            resident: Cell::new(ptr::null()),
        };
        let tenants = (0..count).map(|_| VecDeque::new()).collect();
        Self {
            homes: (0..count).map(home).collect(),
            stack_size,
            mapped: AtomicUsize::new(0),
            limit: AtomicUsize::new(count as usize),
            queues: Mutex::new(Queues { tenants, homeless: VecDeque::new(), tickets: 0 }),
        }
    }

    /// No home has two tenants before this holds.
    pub(crate) fn are_all_mapped(&self) -> bool {
        // Relaxed: whoever made a home shared saw this first, and the caller has had its key since.
        self.mapped.load(Relaxed) == self.limit.load(Relaxed)
    }

    /// The homes that exist so far.
    pub(crate) fn ids(&self) -> impl Iterator<Item = HomeId> + use<W> {
        // Pairs with the Release in `map_another`.
        (0..self.mapped.load(Acquire) as u32).map(HomeId)
    }

    #[inline]
    pub(crate) fn try_enter(&self, id: HomeId) -> Option<Key<'_>> {
        let key = self.key(id);
        key.home.try_take().then_some(key)
    }

    /// Takes the key of one home, or queues `waiter` for it.
    #[inline]
    pub(crate) fn enter(&self, id: HomeId, waiter: W) -> Option<Key<'_>> {
        self.try_enter(id).or_else(|| self.wait_for(id, waiter))
    }

    /// Takes the key of a home for a new tenant, or queues `waiter` for the first to come free. It
    /// prefers a home that was vacated, then a new one, and last one that is occupied.
    #[inline]
    pub(crate) fn enter_any(&self, hints: &mut Vacancies, waiter: W) -> Result<Option<Key<'_>>> {
        while let Some(id) = hints.vacated.pop() {
            if let Some(key) = self.try_enter(id) {
                return Ok(Some(key));
            }
        }
        self.search(hints, waiter)
    }

    /// Gives up the key. If it gives a waiter, that one now has the key: see [`claim`](Self::claim).
    #[inline]
    #[must_use]
    pub(crate) fn leave(&self, key: Key<'_>) -> Option<W> {
        // Pairs with the Acquire in `try_take`: publishes the home, its tenants and their copies.
        match key.home.state.compare_exchange(HELD, FREE, Release, Relaxed) {
            Ok(_) => None,
            Err(_) => self.pass_on(key),
        }
    }

    /// The key that [`leave`](Self::leave) passed to a waiter.
    ///
    /// # Safety
    /// That call happened before this one, which is the only one to follow it. Or else nobody will
    /// ever use these homes again but the caller.
    #[inline]
    pub(crate) unsafe fn claim(&self, id: HomeId) -> Key<'_> {
        self.key(id)
    }

    #[inline]
    fn key(&self, id: HomeId) -> Key<'_> {
        Key { home: &self.homes[id.0 as usize], id }
    }

    #[cold]
    fn wait_for(&self, id: HomeId, waiter: W) -> Option<Key<'_>> {
        let (key, mut queues) = (self.key(id), self.queues.lock());
        if key.home.take_or_want() {
            return Some(key);
        }
        let ticket = queues.ticket();
        queues.tenants[id.0 as usize].push_back((ticket, waiter));
        None
    }

    #[cold]
    fn pass_on(&self, key: Key<'_>) -> Option<W> {
        let mut queues = self.queues.lock();
        let next = queues.next_for(key.id);
        if next.is_none() {
            // As in `leave`.
            key.home.state.store(FREE, Release);
        }
        next
    }

    #[inline(never)]
    fn search(&self, hints: &mut Vacancies, waiter: W) -> Result<Option<Key<'_>>> {
        // Pairs with the Release in `map_another`. A stale limit only sends us to the lock.
        let mapped = self.mapped.load(Acquire);
        if mapped == self.limit.load(Relaxed) {
            for _ in 0..mapped {
                hints.hand = if hints.hand + 1 < mapped { hints.hand + 1 } else { 0 };
                if let Some(key) = self.try_enter(HomeId(hints.hand as u32)) {
                    return Ok(Some(key));
                }
            }
        }
        let mut queues = self.queues.lock();
        let key = self.map_another()?;
        let key =
            key.or_else(|| self.ids().map(|id| self.key(id)).find(|key| key.home.take_or_want()));
        if key.is_none() {
            let ticket = queues.ticket();
            queues.homeless.push_back((ticket, waiter));
        }
        Ok(key)
    }

    /// The caller holds the lock. A refusal is an error only if there is no home at all.
    fn map_another(&self) -> Result<Option<Key<'_>>> {
        let mapped = self.mapped.load(Relaxed);
        if mapped == self.limit.load(Relaxed) {
            return Ok(None);
        }
        match StackMemory::map(self.stack_size) {
            Ok(memory) => {
                // Homes begin as `HELD`, for whoever maps them.
                let key = self.key(HomeId(mapped as u32));
                key.home.memory.get_or_init(|| memory);
                // Pairs with the Acquires in `ids` and `search`: publishes the memory.
                self.mapped.store(mapped + 1, Release);
                Ok(Some(key))
            }
            Err(error) if mapped == 0 => Err(error),
            Err(_) => {
                self.limit.store(mapped, Relaxed);
                Ok(None)
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::GRANULE;

    #[test]
    fn waiters_get_a_home_in_the_order_they_came() {
        let homes = Homes::new(2, GRANULE);
        let mut hints = Vacancies::default();
        let [first, second] =
            ["a", "b"].map(|who| homes.enter_any(&mut hints, who).unwrap().unwrap());
        let id = first.id();
        assert!(homes.enter(id, "tenant").is_none());
        assert!(homes.enter_any(&mut hints, "newcomer").unwrap().is_none());
        assert!(homes.enter(id, "late tenant").is_none());
        assert!(homes.enter_any(&mut hints, "late newcomer").unwrap().is_none());

        let mut key = first;
        for expected in ["tenant", "newcomer", "late tenant"] {
            assert_eq!(homes.leave(key), Some(expected));
            assert!(homes.try_enter(id).is_none(), "somebody overtook the {expected}");
            // SAFETY: it was just passed on.
            key = unsafe { homes.claim(id) };
        }
        assert_eq!(homes.leave(second), Some("late newcomer"));
        assert_eq!(homes.leave(key), None);
        assert!(homes.try_enter(id).is_some());
    }
}
