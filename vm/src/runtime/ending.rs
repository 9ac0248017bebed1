//! How a program ends: `main` returns, something fails, or it is interrupted. The first counts.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use stackwalk::CarrierHandle;

use crate::report::Error;

#[derive(Default)]
pub(crate) struct Ending {
    /// Written under the lock. Relaxed, since whoever wants the result takes the lock. The fence in
    /// `declare` brings it to `main`.
    has_ended: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    result: Option<Result<i64, Error>>,
    main: Option<CarrierHandle>,
}

impl Ending {
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub(crate) fn declare(&self, result: Result<i64, Error>) {
        let mut state = self.state.lock();
        if !self.has_ended.swap(true, Relaxed) {
            state.result = Some(result);
            self.changed.notify_all();
            // Brings `main` to a safepoint, as the scheduler does for tasks. Pairs with the fence in
            // `Guest::safepoint`: having taken the request, `main` sees the end.
            fence(Release);
            state.main.iter().for_each(CarrierHandle::request_yield);
        }
    }

    /// Names the carrier of `main`, which must then check that the end has not come already.
    pub(crate) fn set_main(&self, main: CarrierHandle) {
        self.state.lock().main = Some(main);
    }

    /// Waits at most `timeout` for the end, and says whether it has come.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        self.changed.wait_while_for(&mut self.state.lock(), |_| !self.has_ended(), timeout);
        self.has_ended()
    }

    pub(crate) fn take_result(&self) -> Option<Result<i64, Error>> {
        self.state.lock().result.take()
    }
}
