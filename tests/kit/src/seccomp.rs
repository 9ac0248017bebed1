//! System calls that fail with `EPERM`, as under a container's seccomp profile.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};
pub use seccompiler::{SeccompCmpOp as Compare, apply_filter};

/// A system call, and the conditions on its arguments under which it fails.
pub type Denial<'a> = (libc::c_long, &'a [(u8, Compare, u64)]);

/// A filter for [`apply_filter`].
pub fn filter(denials: &[Denial<'_>]) -> BpfProgram {
    let rules = denials.iter().map(|&(call, conditions)| {
        let conditions = conditions.iter().cloned().map(|(argument, op, value)| {
            SeccompCondition::new(argument, SeccompCmpArgLen::Qword, op, value).unwrap()
        });
        // With no conditions there is no rule, and then every call matches.
        (call, SeccompRule::new(conditions.collect()).into_iter().collect())
    });
    let deny = SeccompAction::Errno(libc::EPERM as u32);
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules.collect(), SeccompAction::Allow, deny, arch).unwrap();
    filter.try_into().unwrap()
}

/// Runs `work` on a thread of its own, for which `calls` fail.
pub fn denying<R: Send>(calls: &[libc::c_long], work: impl FnOnce() -> R + Send) -> R {
    let filter = filter(&Vec::from_iter(calls.iter().map(|&call| (call, &[][..]))));
    let confined = || {
        // The thread's heap is set up while it can still map memory.
        drop(std::hint::black_box(vec![0_u8; 1]));
        apply_filter(&filter).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}
