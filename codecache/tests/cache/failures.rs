//! System calls that fail, as under a container's seccomp profile.

use crate::support::*;
use codecache::{Backing, BodyId, CodeCache, Coherence, Config, Entry, Error};
use testkit::seccomp::{Compare, Denial, apply_filter, denying, filter};

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
#[cfg_attr(target_env = "musl", ignore = "its allocator needs the mmap that this denies")]
fn failing_call_is_named() {
    for (calls, names) in [
        (&[libc::SYS_mmap][..], ["mmap"; 2]),
        (&[libc::SYS_mremap, libc::SYS_memfd_create], ["mremap", "memfd_create"]),
        (&[libc::SYS_mremap, libc::SYS_ftruncate], ["mremap", "ftruncate"]),
    ] {
        let error = denying(calls, || CodeCache::new(Config::default()).unwrap_err()).to_string();
        assert!(error.starts_with(names[0]) && error.contains(names[1]), "{error}");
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
    elsewhere(|| drop(defined(&cache)));
    assert_eq!(freed(&cache), 1);
    let (body, used) = (entry.body(), cache.stats().used_bytes);
    let error = publish_without_serialising(&cache, &entry).unwrap_err();
    assert!(error.to_string().starts_with("membarrier failed: "));
    assert_eq!((entry.body(), cache.stats().used_bytes), (body, used));
}

fn publish_without_serialising(cache: &CodeCache, entry: &Entry<Host>) -> Result<BodyId, Error> {
    // SAFETY: the region holds a `Host`.
    denying(&[libc::SYS_membarrier, libc::SYS_madvise], || unsafe {
        cache.publish(entry, region(cache))
    })
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "elsewhere every publish serialises")]
fn only_the_first_publish_after_a_free_serialises_the_cores() {
    let cache = cache();
    let entry = cache.entry();
    for _ in 0..3 {
        (0..10).for_each(|_| _ = publish_without_serialising(&cache, &entry).unwrap());
        assert!(freed(&cache) > 0);
        // A try that has failed does not count.
        (0..2).for_each(|_| _ = publish_without_serialising(&cache, &entry).unwrap_err());
        // SAFETY: the region holds a `Host`.
        unsafe { cache.publish(&entry, region(&cache)) }.unwrap();
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn debuggable_cache_needs_no_second_view() {
    denying(&[libc::SYS_mremap, libc::SYS_memfd_create], || {
        let cache = cache_with(|config| config.debuggable = true);
        let mut ran = false;
        cache.attach(|_| inside(&defined(&cache), || ran = true)).unwrap();
        assert!(ran);
    });
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn missing_call_has_a_substitute_that_the_statistics_name() {
    for (calls, expected) in [
        (&[libc::SYS_memfd_create][..], (Backing::SharedMemory, Coherence::Membarrier)),
        (&[libc::SYS_mremap], (Backing::Memfd, Coherence::Membarrier)),
        (&[libc::SYS_membarrier], (Backing::SharedMemory, Coherence::Unmapping)),
        (&[libc::SYS_mremap, libc::SYS_membarrier], (Backing::Memfd, Coherence::Unmapping)),
    ] {
        denying(calls, || {
            let cache = cache();
            assert_reused_addresses_run_new_code(&cache);
            assert_eq!((cache.stats().backing, cache.stats().coherence), expected);
        });
    }
}

/// Each stands for a security policy that forbids one way to executable memory.
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn cache_is_made_while_any_way_to_executable_memory_is_left() {
    let bits =
        |argument, mask: i32, set: i32| (argument, Compare::MaskedEq(mask as u64), set as u64);
    let executable = bits(2, libc::PROT_EXEC, libc::PROT_EXEC);
    let [of_a_file, anonymous] =
        [0, libc::MAP_ANONYMOUS].map(|set| [executable.clone(), bits(3, libc::MAP_ANONYMOUS, set)]);
    let [of_a_file, anonymous, later]: [Denial<'_>; 3] = [
        (libc::SYS_mmap, &of_a_file),
        (libc::SYS_mmap, &anonymous),
        (libc::SYS_mprotect, &[executable]),
    ];
    for (denials, expected) in [
        (&[of_a_file][..], Backing::SharedMemory),
        (&[of_a_file, later], Backing::SharedMemory),
        (&[anonymous, later], Backing::Memfd),
    ] {
        elsewhere(|| {
            apply_filter(&filter(denials)).unwrap();
            let cache = cache();
            assert_reused_addresses_run_new_code(&cache);
            assert_eq!(cache.stats().backing, expected);
        });
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs seccomp, and CI emulates this target")]
fn late_carrier_is_waited_for_where_signals_are_refused() {
    let cache = cache();
    let reclaim = || denying(&[libc::SYS_rt_tgsigqueueinfo], || cache.reclaim());
    let answer_late = |carrier: codecache::Carrier| {
        std::thread::scope(|scope| {
            let cycle = scope.spawn(reclaim);
            std::thread::sleep(std::time::Duration::from_millis(200));
            carrier.blocking(|| cycle.join().unwrap())
        })
    };
    assert_eq!(cache.attach(answer_late).unwrap().unwrap().stacks_walked, 1);
}
