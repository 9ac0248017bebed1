use crate::{Outcome, cache, constant};
use codecache::Slice;
use std::time::Duration;

#[test]
fn compile_is_admitted_while_there_is_room() -> Outcome {
    let cache = cache()?;
    let (compile, interpret) = (|| "compiled", || "interpreted");
    let result = match cache.admit() {
        Some(_admission) => compile(), // The admission times the compile, so keep it until then.
        None => interpret(),
    };
    assert_eq!(result, "compiled");
    Ok(())
}

#[test]
fn slices_finish_a_cycle() -> Outcome {
    let cache = cache()?;
    constant(&cache, 7)?.retire();
    while cache.stats().cycles == 0 {
        if let Slice::Finished(cycle) = cache.advance(Duration::from_micros(200))? {
            println!("freed {} bodies", cycle.freed);
        }
    }
    assert_eq!(cache.stats().freed, 1);
    Ok(())
}
