//! Where the frames of `gather` go on once the rate that they were compiled for has changed.

use std::sync::atomic::Ordering::Relaxed;

use codecache::cranelift::Deoptimised;
use codecache::{Carrier, with_roots};

use crate::heap::List;
use crate::{DEOPTIMISED, Port, RATE, cons, receive, with_heap};

/// The sites of `gather`. A real runtime would use offsets in its bytecode.
pub(crate) const AFTER_RECEIVE: u32 = 0;
pub(crate) const AFTER_CONS: u32 = 1;
pub(crate) const AFTER_SUM: u32 = 2;

pub(crate) fn finish_gather(frame: &Deoptimised<'_>) -> [u64; 1] {
    DEOPTIMISED.fetch_add(1, Relaxed);
    let (list, number) = match frame.site() {
        AFTER_RECEIVE => (frame.value(1), Some(frame.result(0).cast_signed())),
        AFTER_CONS => (frame.result(0), None),
        _ => return [frame.result(0)],
    };
    // SAFETY: it is the argument of `gather`, which outlives the call.
    let task = unsafe { &*(frame.value(0) as *const Port) };
    [interpret(task, list as List, number).cast_unsigned()]
}

/// Runs the loop of `gather`, with the `number` that it has just received, if any.
fn interpret(task: &Port, list: List, mut number: Option<i64>) -> i64 {
    let carrier = Carrier::current().expect("compiled code runs on a carrier");
    with_roots(carrier, [list], |[list]| {
        while let number @ 1.. = number.take().unwrap_or_else(|| receive(task)) {
            list.set(cons(number * RATE.load(Relaxed), list.get()));
        }
        with_heap(|heap| heap.sum(list.get()))
    })
}
