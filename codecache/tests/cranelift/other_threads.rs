//! A function that another thread has compiled is as good as any.

use codecache::cranelift::{Recorded, call_directly, describe_frame};
use codecache::roots::{Collector, Revisit, ScanOptions};
use cranelift_module::ModuleError;

use crate::world::*;

#[test]
fn it_keeps_its_name_calls_descriptions_and_unwind_information() {
    let world = World::precise();
    let mut module = world.module();
    let park = import(&mut module, "park");
    let (id, callee) = (declare(&mut module, "elsewhere"), declare(&mut module, "callee"));
    define(&mut module, callee, |code, yielder| code.call(park, yielder));
    let mut context = build(&mut module, id, |code, yielder| {
        let (object, callee) = (code.constant(7), code.function(callee));
        let call = call_directly(&mut code.builder, callee, &[yielder]);
        describe_frame(&mut code.builder, call, 0, &[Recorded::Reference(object)]).unwrap();
        vec![code.result(call)]
    });
    let compiler = module.compiler();
    let compiled = std::thread::spawn(move || compiler.compile(id, &mut context)).join().unwrap();
    let definition = module.define_compiled(compiled.unwrap()).unwrap();
    definition.on_deoptimisation(|frame| [frame.value(0)]).unwrap();
    module.finalize_definitions().unwrap();
    assert_eq!(world.survivors(), ["callee", "elsewhere", "exit_to_park"]);

    let local = std::rc::Rc::new(());
    world.park_with(&module, "elsewhere", local.clone()).unwind();
    assert_eq!(std::rc::Rc::strong_count(&local), 1);

    let mut parked = world.park_in(&module, "elsewhere");
    let mut options = ScanOptions::precise([world.cache.stack_maps().unwrap()]);
    let heap = 7..8;
    options.heap = vec![heap];
    let (collector, mut roots) = (Collector::new(world.cache.registry()), 0);
    collector.scan(&options).unwrap().visit(|_, found| {
        roots += found.len();
        Revisit::IfItRuns
    });
    assert_eq!(roots, 1);
    module.entry(id).invalidate().unwrap();
    assert_eq!(world.cache.await_invalidations().unwrap(), []);
    assert_eq!(parked.resume(), Some(7));
}

#[test]
fn it_is_refused_by_another_module_or_under_another_signature() {
    let world = World::new();
    let (mut module, mut other) = (world.module(), world.module());
    let (id, _) = (declare(&mut module, "first"), declare(&mut other, "first"));
    let mut context = build(&mut module, id, |_, argument| vec![argument]);
    let compiled = module.compiler().compile(id, &mut context).unwrap();
    assert!(other.define_compiled(compiled).unwrap_err().to_string().contains("another module"));

    context.func.signature.returns[0] = context.func.signature.returns[0].sext();
    let compiled = module.compiler().compile(id, &mut context).unwrap();
    assert!(matches!(
        module.define_compiled(compiled),
        Err(ModuleError::IncompatibleSignature(..))
    ));
}
