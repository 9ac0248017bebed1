use crate::{Constant, Outcome, cache, calling, constant, region_with, returning};
use codecache::{CodeAddr, Target};
use testkit::host::code::DIRECT_CALL;

#[test]
fn assembler_writes_in_place() -> Outcome {
    let cache = cache()?;
    let assemble = |_: CodeAddr, bytes: &mut [u8]| {
        let code = returning(7);
        bytes[..code.len()].copy_from_slice(&code);
        code.len()
    };
    let mut region = cache.reserve(4096, 16)?;
    let len = assemble(region.address(), region.bytes_mut()?);
    region.truncate(len);

    let function: Constant = cache.entry();
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(&function, region) }?;
    assert_eq!((function.invoke(()), cache.stats().used_bytes), (Some(7), 32));
    Ok(())
}

#[test]
fn declared_call_keeps_its_callee() -> Outcome {
    let cache = cache()?;
    let (callee, caller): (_, Constant) = (constant(&cache, 7)?, cache.entry());
    let body = callee.body().expect("it has a body");
    let assemble = |start: CodeAddr, target: CodeAddr| calling(start.0, target.0);

    let mut region = cache.reserve(64, 16)?;
    let target = region.calls(body)?;
    region.write(0, &assemble(region.address(), target))?;
    // SAFETY: the code is a complete function, and its call has been declared.
    unsafe { cache.publish(&caller, region) }?;

    callee.retire();
    assert_eq!((cache.reclaim()?.freed, caller.invoke(())), (0, Some(7)));
    caller.retire();
    assert_eq!(cache.reclaim()?.freed, 2);
    Ok(())
}

#[test]
fn call_site_is_linked_late() -> Outcome {
    extern "C" fn resolve() -> u32 {
        0
    }
    let cache = cache()?;
    let (callee, caller): (_, Constant) = (constant(&cache, 7)?, cache.entry());
    let mut region = region_with(&cache, &calling(0, 0))?;
    let (call_offset, veneer_offset) = (DIRECT_CALL, 32);
    let resolver = CodeAddr(resolve as *const () as usize);

    let site = region.call_site(call_offset, veneer_offset, Target::Host(resolver))?;
    // SAFETY: the code is a complete function of the entry's type.
    unsafe { cache.publish(&caller, region) }?;
    assert_eq!(caller.invoke(()), Some(0));

    // SAFETY: the callee has the signature that the site calls.
    unsafe { cache.patches().point(site, &callee).apply() }?;
    assert_eq!(caller.invoke(()), Some(7));
    Ok(())
}

#[test]
fn published_code_is_rewritten() -> Outcome {
    let cache = cache()?;
    let function = constant(&cache, 7)?;
    let pin = function.pin().expect("it has a body");
    let (address, bytes) = (pin.address().0 as *const u8, returning(8));

    let rewrite = cache.rewrite(address, bytes.len())?;
    // SAFETY: no thread runs these bytes meanwhile.
    unsafe { rewrite.as_mut_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
    rewrite.finish()?;
    assert_eq!(function.invoke(()), Some(8));
    Ok(())
}
