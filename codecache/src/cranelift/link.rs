//! Resolves, relocates and publishes a set of definitions: all of them, or none.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cranelift_codegen::isa::CallConv;
use cranelift_module::{DataId, FuncId, ModuleError, ModuleReloc, ModuleRelocTarget, ModuleResult};
use gimli::write::{Address, FrameDescriptionEntry};

use super::arch::{self, VENEER_LEN};
use super::builder::CacheBuilder;
use super::data::DataDefinition;
use super::declarations::{Declarations, Item, Placed};
use super::definition::{self, Definition, LateValue};
use super::error;
use crate::body::BodyId;
use crate::code::{Entry, Region};
use crate::symbol::Symbol;
use crate::sys::UnwindTables;

/// The namespaces in which `Module` puts ids.
const FUNCTIONS: u32 = 0;
const DATA: u32 = 1;

/// What has been defined since the last finalization.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) functions: BTreeMap<FuncId, Definition>,
    pub(super) data: BTreeMap<DataId, DataDefinition>,
}

impl Pending {
    pub(super) fn is_empty(&self) -> bool {
        self.functions.is_empty() && self.data.is_empty()
    }
}

/// Where a relocation points.
#[derive(Clone, Copy)]
struct Target {
    address: usize,
    /// The stub or keeper that the referring body must keep. A host symbol has none.
    body: Option<BodyId>,
}

impl From<&Placed> for Target {
    fn from(placed: &Placed) -> Self {
        Self { address: placed.address, body: Some(placed.body) }
    }
}

/// Each one's offset in its region, and its first value.
type HeapWords = Vec<(usize, LateValue)>;

/// One link. Until it publishes, the module shows no trace of it, and dropping it returns the
/// regions that it reserved.
pub(super) struct Linker<'a> {
    settings: &'a CacheBuilder,
    declarations: &'a Declarations,
    defined: BTreeSet<FuncId>,
    functions: Vec<(FuncId, Region, HeapWords)>,
    data: BTreeMap<DataId, Placed>,
    stubs: BTreeMap<FuncId, Placed>,
    /// The regions of those keepers and stubs.
    placed: BTreeMap<BodyId, Region>,
}

impl<'a> Linker<'a> {
    pub(super) fn new(settings: &'a CacheBuilder, declarations: &'a Declarations) -> Self {
        Self {
            settings,
            declarations,
            defined: BTreeSet::new(),
            functions: Vec::new(),
            data: BTreeMap::new(),
            stubs: BTreeMap::new(),
            placed: BTreeMap::new(),
        }
    }

    pub(super) fn link(mut self, pending: Pending) -> ModuleResult<()> {
        self.defined.extend(pending.functions.keys());
        for (&id, DataDefinition { memory, .. }) in &pending.data {
            let mut keeper = self.reserve(arch::TRAP.len(), 1)?;
            keeper.write(0, &arch::TRAP).map_err(error::from_cache)?;
            let object = self.place(keeper, memory.address(), memory.len());
            self.data.insert(id, object);
        }
        for (id, definition) in pending.data {
            self.link_data(id, definition)?;
        }
        for (id, definition) in pending.functions {
            self.link_function(id, definition)?;
        }
        self.publish()
    }

    /// The address that a relocation against `name` would get. It may take a new stub.
    pub(super) fn address_of(mut self, name: &ModuleRelocTarget) -> ModuleResult<usize> {
        let address = self.resolve(name)?.address;
        if !self.stubs.is_empty() {
            self.publish()?;
        }
        Ok(address)
    }

    fn publish(self) -> ModuleResult<()> {
        let Self { settings, declarations, defined, functions, data, stubs, mut placed } = self;
        let mut bodies = Vec::new();
        for Placed { entry, body, .. } in stubs.values().chain(data.values()) {
            bodies.extend(placed.remove(body).map(|region| (entry, region)));
        }
        // Entries change in order. Those that no thread can reach yet go first, so that new code
        // never runs ahead of what it calls.
        let mut reachable = Vec::new();
        for (id, mut region, heap_words) in functions {
            for (offset, value) in heap_words {
                region.write(offset, &value().to_ne_bytes()).map_err(error::from_cache)?;
                region.heap_word(offset).map_err(error::from_cache)?;
            }
            let function = &declarations.function(id)?.state;
            let list = if function.callable.get() { &mut reachable } else { &mut bodies };
            list.push((function.entry(&settings.cache), region));
        }
        let mut batch = settings.cache.batch();
        for (entry, region) in bodies.into_iter().chain(reachable) {
            // SAFETY: our entries have no type, so only unsafe code can call them, under the contract
            // of `CacheModule`. For any other, `set_entry` has the front end's word.
            unsafe { batch.add(entry, region) };
        }
        batch.publish().map_err(error::from_cache)?;

        for id in defined {
            declarations.function(id)?.state.callable.set(true);
        }
        for (id, stub) in stubs {
            declarations.function(id)?.state.stub.get_or_init(|| stub);
        }
        for (id, object) in data {
            declarations.data(id)?.state.get_or_init(|| object);
        }
        Ok(())
    }

    fn link_data(&mut self, id: DataId, definition: DataDefinition) -> ModuleResult<()> {
        let DataDefinition { mut memory, relocs } = definition;
        let (name, base) = (self.declarations.data(id)?.label(), memory.address());
        let mut kept = BTreeSet::new();
        for reloc in &relocs {
            let target = self.resolve(&reloc.name)?;
            relocate(name, memory.bytes(), base, reloc, target.address)?;
            kept.extend(target.body);
        }
        let keeper =
            self.placed.get_mut(&self.data[&id].body).expect("every keeper is reserved beforehand");
        keeper.attach(memory);
        keep(keeper, kept)
    }

    fn link_function(&mut self, id: FuncId, mut definition: Definition) -> ModuleResult<()> {
        let name = self.declarations.function(id)?.label();
        let Definition { code, relocs, alignment, heap_words, .. } = &mut definition;
        let words =
            BTreeMap::from_iter(heap_words.keys().map(|name| (name.as_u32(), append_word(code))));
        let heap_words =
            words.values().copied().zip(std::mem::take(heap_words).into_values()).collect();

        // Veneers decide the length, so every target is resolved before the region is reserved.
        let (mut to_addresses, mut to_offsets) = (Vec::new(), Vec::new());
        let (mut veneers, mut kept) = (HashMap::new(), BTreeSet::new());
        for reloc in &*relocs {
            if let ModuleRelocTarget::FunctionOffset(of, offset) = reloc.name
                && of == id
            {
                to_offsets.push((reloc, offset as usize));
                continue;
            }
            if let ModuleRelocTarget::User { namespace: DATA, index } = reloc.name
                && let Some(&offset) = words.get(&index)
            {
                to_offsets.push((reloc, offset));
                continue;
            }
            let Target { address, body } = self.resolve(&reloc.name)?;
            kept.extend(body);
            let near = body.is_some() && self.settings.all_code_is_near();
            if near || !arch::is_call(code, reloc) {
                to_addresses.push((reloc, address));
            } else {
                let veneer = veneers.entry(address).or_insert_with(|| append_veneer(code, address));
                to_offsets.push((reloc, *veneer));
            }
        }

        let mut region = self.reserve(code.len(), *alignment)?;
        let base = region.address().0;
        let inside = to_offsets.into_iter().map(|(reloc, offset)| (reloc, base + offset));
        for (reloc, target) in to_addresses.into_iter().chain(inside) {
            relocate(name, code, base, reloc, target)?;
        }
        keep(&mut region, kept)?;
        definition.fill(&*self.settings.isa, &mut region)?;
        self.functions.push((id, region, heap_words));
        Ok(())
    }

    fn resolve(&mut self, name: &ModuleRelocTarget) -> ModuleResult<Target> {
        match *name {
            ModuleRelocTarget::User { namespace: FUNCTIONS, index } => {
                let id = FuncId::from_u32(index);
                let function = self.declarations.function(id)?;
                if !function.state.callable.get() && !self.defined.contains(&id) {
                    return self.import(function);
                }
                if let Some(stub) = function.state.stub.get().or(self.stubs.get(&id)) {
                    return Ok(stub.into());
                }
                self.add_stub(id, function.label(), function.state.entry(&self.settings.cache))
            }
            ModuleRelocTarget::User { namespace: DATA, index } => {
                let id = DataId::from_u32(index);
                let data = self.declarations.data(id)?;
                match data.state.get().or(self.data.get(&id)) {
                    Some(placed) => Ok(placed.into()),
                    None => self.import(data),
                }
            }
            ModuleRelocTarget::LibCall(libcall) => {
                Ok(Target { address: self.settings.find_libcall(libcall)?, body: None })
            }
            ModuleRelocTarget::FunctionOffset(..) => Err(error::backend(format!(
                "{name} lies inside another function, which may be redefined"
            ))),
            _ => Err(ModuleError::Undeclared(name.to_string())),
        }
    }

    fn import<T: Default>(&self, item: &Item<T>) -> ModuleResult<Target> {
        let found = item.name.as_deref().and_then(|name| self.settings.find_symbol(name));
        match found.or(item.is_weak().then_some(0)) {
            Some(address) => Ok(Target { address, body: None }),
            None => Err(ModuleError::Undeclared(item.label().to_owned())),
        }
    }

    fn add_stub(&mut self, id: FuncId, name: &str, entry: &Entry) -> ModuleResult<Target> {
        let (isa, convention) = (&*self.settings.isa, self.declarations.signature(id).call_conv);
        let code = arch::stub(entry.cell().address().expose_provenance(), convention);
        let mut region = self.reserve(code.len(), VENEER_LEN)?;
        region.write(0, &code).map_err(error::from_cache)?;
        region.calls_through(entry);

        let (start, mut symbol) = (region.address().0, Symbol::new(format!("stub_to_{name}")));
        // An ordinary stub leaves the stack as the call made it, which takes no rule to describe. Windows
        // assumes as much of any code that it knows nothing of.
        if UnwindTables::READ_EH_FRAME
            && isa.flags().unwind_info()
            && convention != CallConv::PreserveAll
        {
            let frame =
                FrameDescriptionEntry::new(Address::Constant(start as u64), code.len() as u32);
            symbol.eh_frame = definition::eh_frame(isa, frame)?;
        }
        region.describe(symbol);
        let stub = self.place(region, start, code.len());
        Ok(Target::from(&*self.stubs.entry(id).or_insert(stub)))
    }

    fn reserve(&self, len: usize, alignment: usize) -> ModuleResult<Region> {
        self.settings.cache.reserve(len, alignment).map_err(error::from_cache)
    }

    fn place(&mut self, region: Region, address: usize, len: usize) -> Placed {
        let body = region.body();
        self.placed.insert(body, region);
        Placed { address, len, body, entry: Entry::new(&self.settings.cache.core, true) }
    }
}

/// Gives the word's offset.
fn append_word(code: &mut Vec<u8>) -> usize {
    let offset = code.len().next_multiple_of(size_of::<u64>());
    code.resize(offset + size_of::<u64>(), 0);
    offset
}

/// Gives the veneer's offset.
fn append_veneer(code: &mut Vec<u8>, target: usize) -> usize {
    let offset = code.len().next_multiple_of(VENEER_LEN);
    code.resize(offset, 0);
    code.extend(arch::veneer(target));
    offset
}

fn keep(region: &mut Region, bodies: BTreeSet<BodyId>) -> ModuleResult<()> {
    bodies.into_iter().try_for_each(|body| region.calls(body).map(drop)).map_err(error::from_cache)
}

fn relocate(
    name: &str,
    bytes: &mut [u8],
    base: usize,
    reloc: &ModuleReloc,
    target: usize,
) -> ModuleResult<()> {
    let ModuleReloc { kind, offset, .. } = reloc;
    arch::relocate(bytes, base, reloc, target).map_err(|bad| {
        error::backend(format!("the {kind:?} relocation at offset {offset} of `{name}` {bad}"))
    })
}
