//! A process that makes VM after VM does not grow. The soak shows the same of one long-lived VM.

#[path = "../soak/census.rs"]
mod census;

use census::Census;
use exuvia::{Options, Program, Vm};

use crate::support::Finished;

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

/// The census is of the whole process, so the test runs again in a process of its own.
#[test]
fn thousand_vms_leave_memory_mappings_and_descriptors_flat() {
    const ALONE: &str = "EXUVIA_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", "growth::thousand_vms_leave_memory_mappings_and_descriptors_flat"]);
        // glibc maps an arena, and keeps a stack, for as many threads as it has ever seen at once.
        alone.env(ALONE, "1").env("MALLOC_ARENA_MAX", "1").arg("--nocapture");
        alone.env("GLIBC_TUNABLES", "glibc.pthread.stack_cache_size=0:glibc.malloc.mmap_max=0");
        assert!(Finished::of(&mut alone).success().contains("1 passed"));
        return;
    }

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
