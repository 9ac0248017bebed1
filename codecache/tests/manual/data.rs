use crate::{Constant, Outcome, cache, constant, region_with, returning};
use std::sync::Arc;

#[test]
fn attached_value_goes_with_its_body() -> Outcome {
    let cache = cache()?;
    let (mut region, constants) = (region_with(&cache, &returning(7))?, Arc::new([1.0, 2.5]));
    let seen = Arc::downgrade(&constants);

    region.attach(constants);
    let counter = region.data(size_of::<u64>(), 8)?;

    // SAFETY: those are eight aligned bytes, which live as long as the region.
    assert_eq!(unsafe { counter.cast::<u64>().read() }, 0);
    let function: Constant = cache.entry();
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(&function, region) }?;
    function.retire();
    assert_eq!((seen.strong_count(), cache.reclaim()?.freed, seen.strong_count()), (1, 1, 0));
    Ok(())
}

#[test]
fn memory_that_is_handed_over_is_released_later() -> Outcome {
    let (cache, table) = (cache()?, Arc::new([0_u64; 64]));
    let seen = Arc::downgrade(&table);
    cache.free_later(table.as_ptr().cast(), size_of_val(&*table), move || drop(table))?;
    assert_eq!(seen.strong_count(), 1);
    drop(cache);
    assert_eq!(seen.strong_count(), 0);
    Ok(())
}

#[test]
fn pin_keeps_a_retired_body() -> Outcome {
    let cache = cache()?;
    let function = constant(&cache, 7)?;

    let pin = function.pin().expect("it has a body");
    function.retire();
    assert_eq!(cache.reclaim()?.freed, 0); // `pin.address()` is still good
    drop(pin);
    assert_eq!(cache.reclaim()?.freed, 1);
    Ok(())
}
