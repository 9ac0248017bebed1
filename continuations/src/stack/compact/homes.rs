//! The homes of compact stacks, and the right to use one.
//!
//! Each home is a lock whose waiters hold no thread. Taking and giving up its [`Permit`] is one
//! atomic operation each. A waiter leaves a token in a queue; the holder finds it on the way out, and
//! passes the permit on with it, so nobody can overtake those who wait.
//!
//! A fiber that is dear to copy, or that keeps its home long, *reserves* that home: new fibers go elsewhere if they can.

use std::collections::VecDeque;
use std::ptr;
use std::sync::{OnceLock, atomic};

use stackwalk::StackBounds;
use stackwalk::sync::Ordering::{Acquire, Relaxed, Release};
use stackwalk::sync::{AtomicU32, AtomicUsize, Cell, Mutex};

use super::CompactFiber;
use crate::error::Result;
use crate::stack::StackMemory;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and the holder must look at the queues on its way out. Set and cleared under their lock.
const WANTED: u32 = 2;

const COPYING: u32 = u32::MAX;

/// The most vacant homes that a carrier remembers.
const REMEMBERED: usize = 128;
/// How many reserved homes a new fiber passes over, before it gets another home or else shares one of them.
const PASSED_OVER: usize = 32;

/// Which home.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HomeId(pub(crate) u32);

#[repr(align(128))]
struct Home {
    state: AtomicU32,
    /// Set before `Homes::mapped` counts it.
    memory: OnceLock<StackMemory>,
    resident: Cell<*const CompactFiber>,
    // The holder of the permit writes these two. To others they are hints, so loom does not see them.
    reservations: atomic::AtomicU32,
    /// The number of the carrier that last ran a fiber here, or `COPYING`.
    user: atomic::AtomicU32,
}

// SAFETY: `resident` belongs to the holder of the permit, which `state` hands from thread to thread.
unsafe impl Send for Home {}
// SAFETY: only the holder of the permit touches `resident`; the other fields are `Sync`.
unsafe impl Sync for Home {}

impl Home {
    #[inline]
    fn try_take(&self) -> bool {
        // Pairs with the Releases in `release` and `pass_on`: we see what the last holder wrote.
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn is_reserved(&self) -> bool {
        self.reservations.load(Relaxed) > 0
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

/// The right to use a home. Only [`Homes::release`] gives it up.
#[must_use]
pub(crate) struct Permit<'a> {
    home: &'a Home,
    id: HomeId,
}

impl Permit<'_> {
    #[inline]
    pub(crate) fn id(&self) -> HomeId {
        self.id
    }

    #[inline]
    pub(super) fn bounds(&self) -> StackBounds {
        self.memory().staggered_bounds(self.id.0 as usize)
    }

    #[inline]
    pub(super) fn resident(&self) -> &Cell<*const CompactFiber> {
        &self.home.resident
    }

    #[inline]
    pub(crate) fn set_user(&self, carrier: Option<usize>) {
        self.home.user.store(carrier.map_or(COPYING, |it| it as u32), Relaxed);
    }

    pub(super) fn add_reservations(&self, change: i32) {
        self.home.reservations.fetch_add(change.cast_unsigned(), Relaxed);
    }

    /// Gives back the pages that deep calls have touched, and the resident no longer uses.
    pub(crate) fn trim(&self) {
        // SAFETY: the home is ours, and so is its resident, which has run and left.
        unsafe {
            let sp = self.resident().get().as_ref().map(|resident| resident.fiber.left_at());
            self.memory().trim_below(sp.unwrap_or(self.bounds().high));
        }
    }

    #[inline]
    fn memory(&self) -> &StackMemory {
        self.home.memory.get().expect("only a mapped home has a permit")
    }
}

/// Where one carrier looks first for a new fiber's home. Only hints: the permit decides.
#[derive(Default)]
pub(crate) struct HomeHints {
    vacated: Vec<HomeId>,
    /// Goes round the homes, so that the resident evicted is one that has been there long.
    hand: usize,
}

impl HomeHints {
    #[inline]
    pub(crate) fn note(&mut self, home: HomeId) {
        if self.vacated.len() < REMEMBERED {
            self.vacated.push(home);
        }
    }
}

struct Queues<W> {
    /// By home, with the ticket that says who came first.
    by_home: Vec<VecDeque<(u64, W)>>,
    /// Those who have no home yet. While there are any, every home is `WANTED`.
    any_home: VecDeque<(u64, W)>,
    tickets: u64,
}

impl<W> Queues<W> {
    fn push(&mut self, home: Option<HomeId>, waiter: W) {
        self.tickets += 1;
        let queue = home.map_or(&mut self.any_home, |home| &mut self.by_home[home.0 as usize]);
        queue.push_back((self.tickets, waiter));
    }

    fn next_for(&mut self, home: HomeId) -> Option<W> {
        let queues = [&mut self.by_home[home.0 as usize], &mut self.any_home];
        let waiting = queues.into_iter().filter_map(|queue| Some((queue.front()?.0, queue)));
        let (_, oldest) = waiting.min_by_key(|&(ticket, _)| ticket)?;
        oldest.pop_front().map(|(_, waiter)| waiter)
    }
}

/// A bounded pool of homes. A `W` stands for whoever waits for one.
pub(crate) struct Homes<W> {
    homes: Box<[Home]>,
    stack_size: usize,
    /// How many are mapped before any is shared.
    usual: usize,
    mapped: AtomicUsize,
    /// How many may be mapped. It drops to `mapped` when the system refuses another.
    limit: AtomicUsize,
    queues: Mutex<Queues<W>>,
}

impl<W> Homes<W> {
    /// Of `count` homes, those past the `usual` ones are mapped only when the others are reserved or in use.
    pub(crate) fn new(usual: u32, count: u32, stack_size: usize) -> Self {
        let home = |_| Home {
            state: AtomicU32::new(HELD),
            memory: OnceLock::new(),
            resident: Cell::new(ptr::null()),
            reservations: 0.into(),
            user: 0.into(),
        };
        let by_home = (0..count).map(|_| VecDeque::new()).collect();
        Self {
            homes: (0..count).map(home).collect(),
            stack_size,
            usual: usual as usize,
            mapped: AtomicUsize::new(0),
            limit: AtomicUsize::new(count as usize),
            queues: Mutex::new(Queues { by_home, any_home: VecDeque::new(), tickets: 0 }),
        }
    }

    /// No home has two fibers before this holds.
    pub(crate) fn may_be_shared(&self) -> bool {
        // Relaxed: whoever made a home shared saw this first, and the caller has had its permit since.
        self.mapped.load(Relaxed) >= self.usual.min(self.limit.load(Relaxed))
    }

    /// Whether a home seems to be held, with nobody waiting for it yet.
    pub(crate) fn is_only_held(&self, id: HomeId) -> bool {
        self.homes[id.0 as usize].state.load(Relaxed) == HELD
    }

    /// The carrier that seems to be running a fiber there.
    pub(crate) fn user(&self, id: HomeId) -> Option<usize> {
        let user = self.homes[id.0 as usize].user.load(Relaxed);
        (user != COPYING).then_some(user as usize)
    }

    /// The homes that exist so far.
    pub(crate) fn ids(&self) -> impl Iterator<Item = HomeId> + use<W> {
        // Pairs with the Release in `map_another`.
        (0..self.mapped.load(Acquire) as u32).map(HomeId)
    }

    #[inline]
    pub(crate) fn try_acquire(&self, id: HomeId) -> Option<Permit<'_>> {
        let permit = self.permit(id);
        permit.home.try_take().then_some(permit)
    }

    /// Takes the permit of one home, or queues `waiter` for it.
    #[inline]
    pub(crate) fn acquire(&self, id: HomeId, waiter: W) -> Option<Permit<'_>> {
        self.try_acquire(id).or_else(|| self.wait_for(id, waiter))
    }

    /// Takes the permit of a home for a new fiber, or queues `waiter` for the first to come free. It
    /// prefers a home that was vacated, then a new one, then one that is occupied, and last one that is reserved.
    #[inline]
    pub(crate) fn acquire_any(
        &self,
        hints: &mut HomeHints,
        waiter: W,
    ) -> Result<Option<Permit<'_>>> {
        while let Some(id) = hints.vacated.pop() {
            if !self.homes[id.0 as usize].is_reserved()
                && let Some(permit) = self.try_acquire(id)
            {
                return Ok(Some(permit));
            }
        }
        self.search(hints, waiter)
    }

    /// Gives up the permit. If it gives a waiter, that one has it: see [`granted`](Self::granted).
    #[inline]
    #[must_use]
    pub(crate) fn release(&self, permit: Permit<'_>) -> Option<W> {
        // Pairs with the Acquire in `try_take`: publishes the home, its fibers and their copies.
        match permit.home.state.compare_exchange(HELD, FREE, Release, Relaxed) {
            Ok(_) => None,
            Err(_) => self.pass_on(permit),
        }
    }

    /// The permit that [`release`](Self::release) passed to a waiter.
    ///
    /// # Safety
    /// That call happened before this one, which is the only one to follow it. Or else nobody will
    /// ever use these homes again but the caller.
    #[inline]
    pub(crate) unsafe fn granted(&self, id: HomeId) -> Permit<'_> {
        self.permit(id)
    }

    #[inline]
    fn permit(&self, id: HomeId) -> Permit<'_> {
        Permit { home: &self.homes[id.0 as usize], id }
    }

    #[cold]
    fn wait_for(&self, id: HomeId, waiter: W) -> Option<Permit<'_>> {
        let (permit, mut queues) = (self.permit(id), self.queues.lock());
        if permit.home.take_or_want() {
            return Some(permit);
        }
        queues.push(Some(id), waiter);
        None
    }

    #[cold]
    fn pass_on(&self, permit: Permit<'_>) -> Option<W> {
        let mut queues = self.queues.lock();
        let next = queues.next_for(permit.id);
        if next.is_none() {
            // As in `release`.
            permit.home.state.store(FREE, Release);
        } else if queues.any_home.is_empty() && queues.by_home[permit.id.0 as usize].is_empty() {
            // Relaxed: the permit goes on with the waiter, and the next to want it takes this lock.
            permit.home.state.store(HELD, Relaxed);
        }
        next
    }

    #[inline(never)]
    fn search(&self, hints: &mut HomeHints, waiter: W) -> Result<Option<Permit<'_>>> {
        // Pairs with the Release in `map_another`. A stale limit only sends us to the lock.
        let mapped = self.mapped.load(Acquire);
        let limit = self.limit.load(Relaxed);
        if mapped >= self.usual.min(limit) {
            for tried in 0..mapped {
                hints.hand = if hints.hand + 1 < mapped { hints.hand + 1 } else { 0 };
                if tried == PASSED_OVER && mapped < limit {
                    break;
                } else if (tried >= PASSED_OVER || !self.homes[hints.hand].is_reserved())
                    && let Some(permit) = self.try_acquire(HomeId(hints.hand as u32))
                {
                    return Ok(Some(permit));
                }
            }
        }
        let mut queues = self.queues.lock();
        let permit = self.map_another()?;
        let permit = permit.or_else(|| {
            self.ids().map(|id| self.permit(id)).find(|permit| permit.home.take_or_want())
        });
        if permit.is_none() {
            queues.push(None, waiter);
        }
        Ok(permit)
    }

    /// The caller holds the lock. A refusal is an error only if there is no home at all.
    fn map_another(&self) -> Result<Option<Permit<'_>>> {
        let mapped = self.mapped.load(Relaxed);
        if mapped == self.limit.load(Relaxed) {
            return Ok(None);
        }
        match StackMemory::map_for_copies(self.stack_size) {
            Ok(memory) => {
                // Homes begin as `HELD`, for whoever maps them.
                let permit = self.permit(HomeId(mapped as u32));
                permit.home.memory.get_or_init(|| memory);
                // Pairs with the Acquires in `ids` and `search`: publishes the memory.
                self.mapped.store(mapped + 1, Release);
                Ok(Some(permit))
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
        let homes = Homes::new(2, 2, GRANULE);
        let mut hints = HomeHints::default();
        let [first, second] =
            ["a", "b"].map(|who| homes.acquire_any(&mut hints, who).unwrap().unwrap());
        let id = first.id();
        assert!(homes.acquire(id, "placed").is_none());
        assert!(homes.acquire_any(&mut hints, "newcomer").unwrap().is_none());
        assert!(homes.acquire(id, "late placed").is_none());
        assert!(homes.acquire_any(&mut hints, "late newcomer").unwrap().is_none());

        let mut permit = first;
        for expected in ["placed", "newcomer", "late placed"] {
            assert_eq!(homes.release(permit), Some(expected));
            assert!(homes.try_acquire(id).is_none(), "somebody overtook the {expected}");
            // SAFETY: it was just passed on.
            permit = unsafe { homes.granted(id) };
        }
        assert_eq!(homes.release(second), Some("late newcomer"));
        assert_eq!(homes.release(permit), None);
        assert!(homes.try_acquire(id).is_some());
    }

    /// Maps `usual` homes, of which each is left free, and reserved if `is_reserved` says so.
    fn mapped(usual: u32, count: u32, is_reserved: impl Fn(u32) -> bool) -> Homes<()> {
        let homes = Homes::new(usual, count, GRANULE);
        for number in 0..usual {
            assert!(!homes.may_be_shared());
            let permit = homes.acquire_any(&mut HomeHints::default(), ()).unwrap().unwrap();
            permit.add_reservations(is_reserved(number).into());
            assert_eq!(homes.release(permit), None);
        }
        assert!(homes.may_be_shared());
        homes
    }

    fn next_home(homes: &Homes<()>, hints: &mut HomeHints) -> u32 {
        homes.acquire_any(hints, ()).unwrap().unwrap().id().0
    }

    #[test]
    fn new_fiber_takes_a_vacated_home_unless_that_is_reserved() {
        let (homes, mut hints) = (mapped(4, 4, |number| number == 2), HomeHints::default());
        [3, 2].into_iter().for_each(|number| hints.note(HomeId(number)));
        assert_eq!(next_home(&homes, &mut hints), 3);
        (0..2 * REMEMBERED).for_each(|_| hints.note(HomeId(0)));
        assert_eq!(hints.vacated.len(), REMEMBERED);
    }

    #[test]
    fn new_fiber_shares_a_reserved_home_only_if_no_other_can_be_mapped() {
        let usual = PASSED_OVER as u32 + 8;
        let home_among =
            |count| next_home(&mapped(usual, count, |_| true), &mut HomeHints::default());
        assert_eq!([usual + 1, usual].map(home_among), [usual, PASSED_OVER as u32 + 1]);
    }

    #[test]
    fn home_says_who_uses_it_and_whether_anybody_waits() {
        let (homes, id) = (mapped(1, 1, |_| false), HomeId(0));
        assert!(!homes.is_only_held(id));
        let permit = homes.try_acquire(id).unwrap();
        for user in [Some(3), None] {
            permit.set_user(user);
            assert_eq!((homes.user(id), homes.is_only_held(id)), (user, true));
        }
        assert!(homes.acquire(id, ()).is_none() && !homes.is_only_held(id));
    }
}
