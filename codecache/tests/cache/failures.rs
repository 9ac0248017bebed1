//! System calls that fail, as under a container's seccomp profile.

use crate::support::*;
use codecache::{CodeCache, Config};
use testkit::seccomp::denying;

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn failing_call_is_named() {
    for (call, name) in [
        (libc::SYS_mmap, "mmap"),
        (libc::SYS_memfd_create, "memfd_create"),
        (libc::SYS_ftruncate, "ftruncate"),
        (libc::SYS_madvise, "madvise"),
        (libc::SYS_membarrier, "membarrier"),
    ] {
        let error = denying(&[call], || CodeCache::new(Config::default()).unwrap_err());
        assert!(error.to_string().starts_with(&format!("{name} failed: ")), "{error}");
    }
    let cache = cache();
    let error = denying(&[libc::SYS_clone, libc::SYS_clone3], || cache.reclaim_in_background());
    assert!(error.unwrap_err().to_string().starts_with("pthread_create failed: "));
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn failed_publish_leaves_the_old_body_current() {
    let cache = cache();
    let entry = defined(&cache);
    let (body, used) = (entry.body(), cache.stats().used_bytes);
    // SAFETY: the region holds a `Host`.
    let result =
        denying(&[libc::SYS_membarrier], || unsafe { cache.publish(&entry, region(&cache)) });
    assert!(result.unwrap_err().to_string().starts_with("membarrier failed: "));
    assert_eq!((entry.body(), cache.stats().used_bytes), (body, used));
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn debuggable_cache_needs_no_memfd() {
    denying(&[libc::SYS_memfd_create], || {
        let cache = cache_with(|config| config.debuggable = true);
        let mut ran = false;
        cache.attach(|_| inside(&defined(&cache), || ran = true)).unwrap();
        assert!(ran);
    });
}
