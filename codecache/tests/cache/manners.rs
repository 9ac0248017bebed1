//! No call of the cache changes `errno` or acts on a cancellation, on its slow paths either.

use crate::support::*;
use codecache::Error;

unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
}

/// Calls `check` after each step.
fn every_slow_path(debuggable: bool, check: impl Fn(&str)) {
    let cache = cache_with(|config| {
        (config.capacity, config.threshold, config.debuggable) = (1 << 20, Some(1), debuggable);
    });
    check("new");
    let (callee, caller) = (cache.entry(), cache.entry::<Constant>());
    let body = define_constant(&cache, &callee, 1);
    let (region, site) = forwarding(&cache, &callee);
    // SAFETY: both are `Constant`s.
    unsafe {
        cache
            .publish(&caller, region)
            .and(cache.patches().point(site, body).point(site, &callee).apply())
    }
    .unwrap();
    check("publishing and patching");
    let mut large = cache.reserve(512 << 10, 16).unwrap();
    large.truncate(256 << 10);
    assert!(matches!(cache.reserve(900 << 10, 16), Err(Error::Full { .. })));
    drop(large);
    check("reserving");
    assert_eq!((callee.invalidate().unwrap(), cache.await_invalidations().unwrap()), (1, vec![]));
    check("invalidating");
    assert_eq!((cache.retained().unwrap().len(), freed(&cache)), (1, 1));
    check("reclaiming");
    drop(cache.reclaim_in_background().unwrap());
    check("a background thread");
    drop((callee, caller, cache));
    check("dropping");
}

/// The refused calls set it, and the cache goes on without them.
#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn errno_is_kept() {
    testkit::seccomp::denying(&[libc::SYS_membarrier], || {
        // SAFETY: it is this thread's.
        unsafe { *libc::__errno_location() = libc::EDOM };
        let errno = || std::io::Error::last_os_error().raw_os_error();
        every_slow_path(false, |step| assert_eq!(errno(), Some(libc::EDOM), "{step}"));
    });
}

#[test]
fn pending_cancellation_is_left_pending() {
    const DISABLE: libc::c_int = 1;
    for debuggable in [false, true] {
        elsewhere(|| {
            // SAFETY: it is deferred, and is disabled before this thread reaches a cancellation point of its own.
            unsafe {
                assert_eq!(libc::pthread_cancel(libc::pthread_self()), 0);
                every_slow_path(debuggable, |_| ());
                let mut state = DISABLE;
                pthread_setcancelstate(DISABLE, &mut state);
                assert_ne!(state, DISABLE);
            }
        });
    }
}
