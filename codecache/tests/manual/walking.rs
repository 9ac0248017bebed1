use crate::Outcome;
use codecache::stackwalk::{CodeAddr, Registry, WalkOptions, Walker};
use std::hint::black_box;
use std::ops::ControlFlow;
use testkit::Green;

#[test]
fn walk_needs_no_cache() -> Outcome {
    let registry = Registry::new();
    let code = CodeAddr(0x5a5a_0000)..CodeAddr(0x5a5b_0000);
    let mut fiber = Green::new(&registry, |park| {
        let address = 0x5a5a_1234_usize;
        black_box(&address);
        park();
        black_box(&address);
    });
    assert!(!registry.attach(|_| fiber.resume())?);

    let options = WalkOptions::new(code, Walker::Conservative);
    let mut in_use = Vec::new();
    registry.walk_all_stack_frames(&options, |stack, frames| {
        in_use.extend(frames.iter().filter_map(|frame| Some((stack.id, frame.code()?))));
        ControlFlow::Continue(())
    })?;
    assert!(in_use.contains(&(fiber.id(), CodeAddr(0x5a5a_1234))), "{in_use:?}");
    Ok(())
}
