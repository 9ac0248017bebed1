//! Resolves, relocates and publishes a set of definitions: all of them, or none.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cranelift_codegen::isa::CallConv;
use cranelift_module::{DataId, FuncId, ModuleError, ModuleReloc, ModuleRelocTarget, ModuleResult};
use gimli::write::{Address, FrameDescriptionEntry};
use stackwalk::CodeAddr;

use super::arch::{self, VENEER_LEN};
use super::builder::CacheBuilder;
use super::data::DataDefinition;
use super::declarations::{DATA, DIRECT, Declarations, FUNCTIONS, Function, Item, Placed};
use super::definition::{self, Definition, LateValue};
use super::{convention, direct, error};
use crate::body::BodyId;
use crate::code::{Entry, Region};
use crate::symbol::Symbol;
use crate::sys::UnwindTables;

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
    /// The stub, exit or keeper that the referring body must keep. A host symbol has none.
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
    exits: BTreeMap<FuncId, Placed>,
    /// The regions of those keepers, stubs and exits.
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
            exits: BTreeMap::new(),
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
        if !self.placed.is_empty() {
            self.publish()?;
        }
        Ok(address)
    }

    fn publish(self) -> ModuleResult<()> {
        let Self { settings, declarations, defined, functions, data, stubs, exits, mut placed } =
            self;
        let mut bodies = Vec::new();
        for Placed { entry, body, .. } in stubs.values().chain(exits.values()).chain(data.values())
        {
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
        for (id, exit) in exits {
            declarations.function(id)?.state.exit.get_or_init(|| exit);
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
        let mut sites = Vec::new();
        for reloc in &*relocs {
            if let ModuleRelocTarget::User { namespace: DIRECT, index } = reloc.name
                && let Some(entry) = self.entry_to_call(FuncId::from_u32(index))?
            {
                sites.push((direct::call_offset(reloc), append_veneer(code, 0), entry));
                continue;
            }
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
        definition.fill(self.settings.compiler.isa(), &mut region)?;
        for (offset, veneer, entry) in sites {
            region.call_site(offset, veneer, entry).map_err(error::from_cache)?;
        }
        self.functions.push((id, region, heap_words));
        Ok(())
    }

    fn resolve(&mut self, name: &ModuleRelocTarget) -> ModuleResult<Target> {
        match *name {
            ModuleRelocTarget::User { namespace: FUNCTIONS | DIRECT, index } => {
                let id = FuncId::from_u32(index);
                let function = self.declarations.function(id)?;
                let Some(entry) = self.entry_to_call(id)? else {
                    return self.import_function(id, function);
                };
                if let Some(stub) = function.state.stub.get().or(self.stubs.get(&id)) {
                    return Ok(stub.into());
                }
                self.add_stub(id, function.label(), entry)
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

    /// Gives none for a function that must come from the host.
    fn entry_to_call(&self, id: FuncId) -> ModuleResult<Option<&'a Entry>> {
        let function = &self.declarations.function(id)?.state;
        let is_ours = function.callable.get() || self.defined.contains(&id);
        Ok(is_ours.then(|| function.entry(&self.settings.cache)))
    }

    fn import_function(&mut self, id: FuncId, function: &Item<Function>) -> ModuleResult<Target> {
        if let Some(exit) = function.state.exit.get().or(self.exits.get(&id)) {
            return Ok(exit.into());
        }
        let (name, host) = (function.label(), self.import(function)?);
        let signature = self.declarations.signature(id);
        if !self.settings.needs_exit(name, host.address) {
            return Ok(host);
        } else if !convention::is_that_of_the_host(signature.call_conv) {
            return Err(error::backend(format!(
                "calls of the import `{name}` cannot be anchored, since its convention is `{}` and not this system's. \
                 If it reaches no safepoint, or anchors itself, give it to `unanchored_symbol`",
                signature.call_conv
            )));
        }
        let mut region = self.reserve(Region::EXIT_LEN, VENEER_LEN)?;
        let stack_arguments = convention::stack_argument_bytes(signature);
        region.write_exit(0, CodeAddr(host.address), stack_arguments).map_err(error::from_cache)?;
        let exit = self.place_jump(region, format!("exit_to_{name}"), true)?;
        Ok(Target::from(&*self.exits.entry(id).or_insert(exit)))
    }

    fn import<T: Default>(&self, item: &Item<T>) -> ModuleResult<Target> {
        let found = item.name.as_deref().and_then(|name| self.settings.find_symbol(name));
        match found.or(item.is_weak().then_some(0)) {
            Some(address) => Ok(Target { address, body: None }),
            None => Err(ModuleError::Undeclared(item.label().to_owned())),
        }
    }

    fn add_stub(&mut self, id: FuncId, name: &str, entry: &Entry) -> ModuleResult<Target> {
        let convention = self.declarations.signature(id).call_conv;
        let code = arch::stub(entry.cell().address().expose_provenance(), convention);
        let mut region = self.reserve(code.len(), VENEER_LEN)?;
        region.write(0, &code).map_err(error::from_cache)?;
        region.calls_through(entry);
        let stub = self.place_jump(
            region,
            format!("stub_to_{name}"),
            convention != CallConv::PreserveAll,
        )?;
        Ok(Target::from(&*self.stubs.entry(id).or_insert(stub)))
    }

    fn place_jump(
        &mut self,
        mut region: Region,
        name: String,
        keeps_stack: bool,
    ) -> ModuleResult<Placed> {
        let (start, len, mut symbol) = (region.address().0, region.len, Symbol::new(name));
        // Code that leaves the stack as the call made it takes no rule to describe. Windows assumes as much of any code
        // that it knows nothing of.
        if UnwindTables::READ_EH_FRAME && self.settings.compiler.describes_unwinding && keeps_stack
        {
            let frame = FrameDescriptionEntry::new(Address::Constant(start as u64), len as u32);
            symbol.eh_frame = definition::eh_frame(self.settings.compiler.isa(), frame)?;
        }
        region.describe(symbol);
        Ok(self.place(region, start, len))
    }

    fn reserve(&self, len: usize, alignment: usize) -> ModuleResult<Region> {
        self.settings.cache.reserve(len, alignment).map_err(error::from_cache)
    }

    fn place(&mut self, region: Region, address: usize, len: usize) -> Placed {
        let body = region.body();
        self.placed.insert(body, region);
        let entry = Entry::new(&self.settings.cache.core, true);
        // Its address is given out, so a call that asks nothing may reach it (rule 27).
        entry.expose();
        Placed { address, len, body, entry }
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
