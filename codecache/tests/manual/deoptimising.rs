use crate::{Outcome, calling, precise_cache, region_with};
use codecache::{CodeAddr, Entry, Landing};
use testkit::host::code::UP_TO_A_DIRECT_CALL;

/// Breaks the assumption of the body that calls it.
extern "C" fn store_global(function: &Entry) -> u64 {
    function.invalidate().expect("the cache is precise");
    3
}

#[test]
fn invalidated_frame_goes_on_in_its_handler() -> Outcome {
    let cache = precise_cache()?;
    let (exit_offset, return_offset, bytecode_offset) = (32, UP_TO_A_DIRECT_CALL.len(), 40);
    let mut region = region_with(&cache, &calling(0, exit_offset))?;
    let interpret_from = |bytecode_offset, result| bytecode_offset + result;

    region.write_exit(exit_offset, CodeAddr(store_global as *const () as usize), 0)?;

    let mut landing = Landing::calling(move |frame| {
        frame.integers[0] = interpret_from(frame.landed.data, frame.integers[0]);
    });
    landing.site(return_offset, bytecode_offset);
    region.land_at(landing)?;

    let function = cache.entry::<extern "C" fn(&Entry) -> u64>();
    // SAFETY: the code keeps a frame pointer, saves no register, and calls the host through an exit.
    unsafe { cache.publish(&function, region) }?;
    let result =
        cache.attach(|carrier| codecache::call!(function, carrier, &function.untyped()))?;
    assert_eq!(result, Some(43));
    Ok(())
}
