//! A process that makes VM after VM does not grow. The soak shows the same of one long-lived VM.

#[path = "../soak/census.rs"]
mod census;

use census::Census;
use exuvia::{Options, Program, Vm};
use testkit::in_own_process_with;

use crate::live::vm;

/// Ends with code installed and retired, and with tasks and a continuation still parked in it.
const UNTIDY: &str = "
    fn stuck(ready) { send(ready, 0); recv(chan(0)); }
    fn host(ready) { resume(cont stuck(ready), 0); }
    fn main() {
        let ready = chan(0);
        compile(stuck);
        spawn host(ready); spawn stuck(ready); spawn stuck(ready);
        recv(ready); recv(ready); recv(ready);
        recompile(stuck);
        reclaim();
    }";

/// glibc maps an arena, and keeps a stack, for as many threads as it has ever seen at once.
const FRUGAL_LIBC: &[(&str, &str)] = &[
    ("MALLOC_ARENA_MAX", "1"),
    ("GLIBC_TUNABLES", "glibc.pthread.stack_cache_size=0:glibc.malloc.mmap_max=0"),
];

#[test]
fn thousand_vms_leave_memory_mappings_and_descriptors_flat() {
    in_own_process_with(FRUGAL_LIBC, || {
        let program = Program::parse("untidy.exu", UNTIDY).unwrap();
        let one_vm = |_| {
            let mut options = Options::default();
            (options.carriers, options.homes) = (2, Some(2));
            Vm::new(program.clone(), options).unwrap().run(&[], &mut std::io::sink()).unwrap();
            Census::take()
        };
        let samples: Vec<_> = (0..1000).map(one_vm).collect();
        let (early, late) = (Census::typical(&samples[50..100]), Census::typical(&samples[950..]));
        println!("from {early} to {late}");
        assert!(!late.has_outgrown(early));
    });
}

#[test]
fn dropped_vm_leaves_no_thread_mapping_or_descriptor() {
    in_own_process_with(FRUGAL_LIBC, || {
        // Each run ends on a task that holds its carrier, in `block` or in `spin`.
        let run_and_drop = |last| {
            let source = "
            fn busy(how, ready, a, b, c, d) {
                send(ready, 0);
                if how == 0 { while 1 {} }
                if how == 1 { recv(chan(0)); }
                if how == 2 { sleep(1_000_000_000); }
                if how == 5 { block(1_000_000_000); }
                if how == 4 { spin(1_000_000_000); }
                suspend(0);
            }
            fn host(how, ready) { resume(cont busy(how, ready, 0, 0, 0, 0), 0); }
            fn main(last) {
                let ready = chan(1);
                for how in 0..4 { spawn host(how, ready); recv(ready); }
                spawn host(last, ready);
                recv(ready);
            }";
            let vm = vm(source, |options| {
                (options.carriers, options.homes, options.verify) = (4, Some(2), true);
                options.recompile_every = Some(std::time::Duration::from_millis(1));
            });
            vm.run(&[last], &mut std::io::sink()).unwrap();
        };
        let census = || {
            let count = |directory| std::fs::read_dir(directory).unwrap().count();
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            (count("/proc/self/task"), count("/proc/self/fd"), maps.lines().count())
        };
        run_and_drop(4);
        // A thread that has been joined can stay in `/proc` a little longer.
        let settled = || {
            while census().0 > 2 {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            census()
        };
        // SAFETY: `alarm` has no preconditions. It fails the test if a thread never goes.
        unsafe { libc::alarm(120) };
        let before = settled();
        for last in [4, 5, 4, 5] {
            run_and_drop(last);
        }
        assert_eq!(settled(), before);
    });
}

#[test]
fn growth_of_any_count_is_noticed_but_a_spike_is_not() {
    let level = Census { resident_kib: 20_000, mappings: 90, descriptors: 5 };
    for grown in [
        Census { resident_kib: 23_000, ..level },
        Census { mappings: 91, ..level },
        Census { descriptors: 6, ..level },
    ] {
        assert!(Census::typical(&[grown, level, grown]).has_outgrown(level));
        assert!(!Census::typical(&[level, grown, level]).has_outgrown(level));
    }
}
