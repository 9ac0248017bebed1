//! The check that the precise walker has missed no frame.

use std::hint::black_box;
use std::mem::MaybeUninit;

use codecache::cranelift::CacheModule;
use codecache::stackwalk::{Frame, blocking};
use codecache::{Carrier, CodeCache, Holder, Reclaimer, Walker};

use crate::world::*;

fn checked(reclaimer: Reclaimer) -> World {
    World::with(|config| {
        (config.walker, config.check_anchors, config.reclaimer) = (Walker::Precise, true, reclaimer)
    })
}

/// `outer` calls `inner`, which calls `host`.
fn module_calling(world: &World, host: *const u8, is_anchored: bool) -> (CacheModule, Function) {
    let mut builder = world.builder();
    match is_anchored {
        true => builder.symbol("host", host),
        false => builder.unanchored_symbol("host", host),
    };
    let mut module = CacheModule::new(builder);
    let host = import(&mut module, "host");
    let [outer, inner] = ["outer", "inner"].map(|name| declare(&mut module, name));
    define(&mut module, inner, |code, argument| code.call(host, argument));
    define(&mut module, outer, |code, argument| code.call(inner, argument));
    module.finalize_definitions().unwrap();
    let outer = as_function(module.get_finalized_function(outer));
    (module, outer)
}

fn named(cache: &CodeCache) -> Vec<String> {
    let calls = cache.missing_anchors().into_iter();
    let mut names = Vec::from_iter(calls.map(|it| it.symbol.unwrap().name.clone()));
    names.sort();
    names
}

#[test]
fn parked_call_with_no_anchor_is_named_and_keeps_its_code() {
    for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld] {
        let world = checked(reclaimer);
        let (module, _) = module_calling(&world, park as _, false);
        let mut parked = world.park_in(&module, "outer");
        // The stack gets its summary while the code is still current.
        world.cache.reclaim().unwrap();
        drop(module);
        let survivors = world.survivors();
        assert!(["inner", "outer"].iter().all(|&it| survivors.contains(&it.to_owned())));
        assert_eq!(named(&world.cache), ["inner"]);

        let call = world.cache.missing_anchors().remove(0);
        assert!(call.to_string().contains("(`inner`) has reached a safepoint with no anchor"));
        let retained = world.cache.retained().unwrap();
        let holders = &retained.iter().find(|it| it.location == call.location).unwrap().holders;
        assert!(
            holders.iter().any(|it| matches!(it, Holder::Stack { frame: Frame::Return(to), .. }
            if to.0 == call.location.start.0 + call.return_offset))
        );

        assert_eq!(parked.resume(), Some(0));
        assert_eq!(world.survivors(), [""; 0]);
        assert_eq!(named(&world.cache), [""; 0]);
    }
}

#[test]
fn call_with_no_anchor_is_named_on_a_thread_and_only_if_that_is_asked_for() {
    extern "C-unwind" fn reclaim(cache: &CodeCache) -> i64 {
        cache.reclaim().unwrap();
        0
    }
    for (check, is_anchored) in [(true, false), (true, true), (false, false)] {
        let world = World::with(|it| (it.walker, it.check_anchors) = (Walker::Precise, check));
        let (_module, outer) = module_calling(&world, reclaim as _, is_anchored);
        world.call(outer as _, (&raw const world.cache).expose_provenance() as i64);
        assert_eq!(named(&world.cache), Vec::from_iter((check && !is_anchored).then_some("inner")));
    }
}

#[test]
fn frames_that_have_returned_raise_no_alarm() {
    extern "C-unwind" fn leaf(_: i64) -> i64 {
        0
    }
    /// Runs `work` with a buffer that keeps whatever earlier calls have left.
    #[inline(never)]
    fn covering(work: &mut dyn FnMut()) {
        let buffer = MaybeUninit::<[usize; 1024]>::uninit();
        black_box(&buffer);
        work();
        black_box(&buffer);
    }
    #[inline(never)]
    fn at_depth(depth: usize, work: &mut dyn FnMut()) {
        if depth == 0 {
            work()
        } else {
            at_depth(depth - 1, work)
        }
        black_box(depth);
    }
    for (depth, is_anchored) in (0..24).flat_map(|depth| [(depth, false), (depth, true)]) {
        let world = checked(Reclaimer::Concurrent);
        let (module, outer) = module_calling(&world, leaf as _, is_anchored);
        let on_carrier = |_: Carrier| {
            let mut module = Some(module);
            at_depth(depth, &mut || _ = outer(0));
            covering(&mut || {
                drop(module.take());
                assert_eq!(blocking(|| world.survivors()), [""; 0]);
            });
        };
        world.cache.attach(on_carrier).unwrap();
    }
}

#[test]
fn check_is_on_by_default_only_in_a_debug_build() {
    assert_eq!(codecache::Config::default().check_anchors, cfg!(debug_assertions));
}
