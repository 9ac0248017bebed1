//! A collector's scans, and code addresses that move between its heap and the stacks.

use crate::harness::{check, check_with};
use codecache::roots::{Collector, Revisit, ScanOptions};
use codecache::{CodeAddr, Config};
use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

thread_local!(static HEAP: RefCell<Option<Rc<AtomicUsize>>> = const { RefCell::new(None) });

/// The heap is one word, which nothing but the cache orders.
fn with_a_heap(config: &mut Config) {
    HEAP.set(Some(Rc::new(AtomicUsize::new(0))));
    config.code_roots = Some(Arc::new(|keep| keep(CodeAddr(heap().load(Relaxed)))));
}

fn heap() -> Rc<AtomicUsize> {
    HEAP.with_borrow(|heap| heap.clone().expect("the model has a heap"))
}

/// The frame is gone when the carrier answers, and the hook may have run before the store.
#[test]
fn address_moves_from_a_stack_to_the_heap() {
    check_with(with_a_heap, |m| {
        let f = m.function();
        m.race()
            .carrier(|c| {
                let address = f.cell().load();
                c.enter(address);
                heap().store(address.0, Relaxed);
                m.cache.note_stored(address);
                c.return_from_all();
                c.safepoint();
                c.enter(CodeAddr(heap().swap(0, Relaxed)));
            })
            .thread(|| m.unload(&f))
            .run();
    });
}

/// The stack has been walked, and the heap is empty by the end of the cycle.
#[test]
fn address_moves_from_the_heap_to_a_stack() {
    check_with(with_a_heap, |m| {
        let f = m.function();
        heap().store(f.address().0, Relaxed);
        f.retire();
        m.race()
            .carrier(|c| {
                c.enter(CodeAddr(heap().swap(0, Relaxed)));
                // Only so that the other thread can run here.
                let _ = m.cache.stats();
                c.return_from_all();
            })
            .thread(|| m.reclaim())
            .run();
    });
}

/// Only its caller has kept the body, which is therefore no suspect until the sweep has condemned that.
#[test]
fn call_takes_a_callee_from_the_heap() {
    check_with(with_a_heap, |m| {
        let (callee, entered) = (m.function(), m.function());
        let (caller, address) = (m.caller_of(&callee).unwrap(), callee.address());
        m.unload(&callee);
        heap().store(address.0, Relaxed);
        m.cache.note_stored(address);
        let follow = || m.run_body(CodeAddr(heap().swap(0, Relaxed)), loom::thread::yield_now);
        m.race().thread(|| entered.invoke(follow)).thread(|| m.unload(&caller)).run();
    });
}

/// A carrier never has a reference from before a move together with an object from after it.
#[test]
fn moving_scan_against_a_carrier() {
    check(|m| {
        let (f, collector) = (m.function(), Collector::new(m.cache.registry()));
        let object = loom::cell::Cell::new(1);
        let mut options = ScanOptions::precise([]);
        (options.stop, options.deadline) = (true, std::time::Duration::MAX);
        m.race()
            .carrier(|c| {
                c.call(&f);
                let references = [Cell::new(object.get())];
                c.holding(&references, |c| c.safepoint());
                assert_eq!(references[0].get(), object.get(), "a root was left behind");
            })
            .thread(|| {
                f.retire();
                let collected = m.cache.reclaim_during(&collector, &options, |scan| {
                    object.set(2);
                    scan.visit(|_, roots| {
                        // SAFETY: the object is there now.
                        roots.iter().for_each(|root| unsafe { scan.set(root, 2) });
                        Revisit::IfItRuns
                    });
                    scan.resume_carriers();
                });
                collected.unwrap();
            })
            .run();
    });
}

/// Two threads divide the slots, while a stack is mounted behind them. The cycle's marks show what they have seen.
#[test]
fn shared_scan_against_a_mount() {
    check(|m| {
        let (f, g, collector) = (m.function(), m.function(), Collector::new(m.cache.registry()));
        let (mut task, _idle, _other) = (m.task_in(&f), m.task(), m.task_in(&g));
        let _retired = (f.retire(), g.retire());
        let mut options = ScanOptions::precise([]);
        options.deadline = std::time::Duration::MAX;
        m.race()
            .carrier(|c| c.finish(&mut task))
            .thread(|| {
                let collected = m.cache.reclaim_during(&collector, &options, |scan| {
                    let visit = || scan.visit(|_, _| Revisit::IfItRuns);
                    m.beside(visit, visit);
                });
                collected.unwrap();
            })
            .run();
    });
}
