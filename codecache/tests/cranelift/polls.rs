//! A poll lets a walk reach a compiled loop.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::mpsc;

use codecache::Carrier;
use codecache::cranelift::{CacheModule, Recorded, describe_frame, poll, poll_word};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, types::I64};

use crate::world::*;

#[test]
fn endless_loop_is_deoptimised_at_its_poll() {
    let world = World::precise();
    let mut module = world.module();
    let id = declare(&mut module, "spins");
    define(&mut module, id, |code, progress| {
        let (zero, builder) = (code.constant(0), &mut code.builder);
        let [head, unreached] = [(); 2].map(|()| builder.create_block());
        let before = builder.append_block_param(head, I64);
        builder.ins().jump(head, &[zero.into()]);
        builder.switch_to_block(head);
        let count = builder.ins().iadd_imm_s(before, 1);
        builder.ins().atomic_store(MemFlagsData::trusted(), count, progress);
        let slow_call = poll(builder);
        describe_frame(builder, slow_call, 0, &[Recorded::Value(count)]).unwrap();
        builder.ins().brif(count, head, &[count.into()], unreached, &[]);
        builder.switch_to_block(unreached);
        zero
    });
    module.definition(id).unwrap().on_deoptimisation(|frame| [frame.value(0)]).unwrap();
    module.finalize_definitions().unwrap();

    let (spins, progress) = (as_function(module.get_finalized_function(id)), AtomicI64::new(0));
    let address = progress.as_ptr().expose_provenance() as i64;
    let count = std::thread::scope(|scope| {
        let spinning = scope.spawn(|| world.cache.attach(|_| spins(address)).unwrap());
        while progress.load(Relaxed) == 0 {
            std::thread::yield_now();
        }
        module.entry(id).invalidate().unwrap();
        assert_eq!(world.cache.await_invalidations().unwrap(), []);
        spinning.join().unwrap()
    });
    assert_eq!(count, progress.load(Relaxed));
}

#[test]
fn poll_word_is_that_of_the_carrier_which_has_resumed_the_stack() {
    extern "C" fn expect_word(word: *const u8) -> i64 {
        i64::from(Carrier::current().unwrap().poll_word() == word)
    }
    let world = World::new();
    let mut builder = world.builder();
    builder.symbol("expect_word", expect_word as *const u8);
    let mut module = CacheModule::new(builder);
    let (park, expect) = (import(&mut module, "park"), import(&mut module, "expect_word"));
    let id = declare(&mut module, "migrates");
    define(&mut module, id, |code, yielder| {
        let word = poll_word(&mut code.builder);
        let before = code.call(expect, word);
        code.call(park, yielder);
        // The fetch is in another block than the read.
        code.return_if_zero(yielder, 0);
        let word = poll_word(&mut code.builder);
        let after = code.call(expect, word);
        code.add(before, after)
    });
    module.finalize_definitions().unwrap();

    struct Sent(Parked);
    // SAFETY: its frames use no thread-local across the switch.
    unsafe impl Send for Sent {}
    // Still attached, so that the other thread's word cannot take the place of ours.
    let result = world.cache.attach(|carrier| {
        let (to_other, arrivals) = mpsc::channel();
        to_other.send(Sent(world.park_in(&module, "migrates"))).unwrap();
        let other = std::thread::spawn(move || arrivals.recv().unwrap().0.resume());
        carrier.blocking(|| other.join().unwrap())
    });
    assert_eq!(result.unwrap(), Some(2));
}
