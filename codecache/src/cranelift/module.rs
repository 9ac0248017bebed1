//! The `Module` itself: `JITModule`'s surface, plus redefinition and freeing.

use std::sync::Arc;
use std::{fmt, mem, ptr};

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::Signature;
use cranelift_codegen::isa::TargetIsa;
use cranelift_module::{
    DataDescription, DataId, FuncId, FuncOrDataId, Linkage, Module, ModuleDeclarations,
    ModuleError, ModuleReloc, ModuleRelocTarget, ModuleResult,
};

use super::builder::CacheBuilder;
use super::compiler::Compiler;
use super::data::DataDefinition;
use super::declarations::{Declarations, Item};
use super::definition::Definition;
use super::error;
use super::link::{Linker, Pending};
use crate::code::Entry;

/// A Cranelift module whose code lives in a [`CodeCache`](crate::CodeCache).
///
/// It differs from `JITModule` in three main ways. Defining a function again redefines it. Single items
/// can be freed. And dropping the module frees all that it holds, where `JITModule` leaks it.
/// None of these disturbs a frame that is running or parked: old code stays, with every function
/// and data object that it names, until the last such frame has gone.
///
/// These smaller things differ too:
///
/// - An unresolved symbol and thread-local data are errors, where `JITModule` panics.
/// - [`get_finalized_function`](Self::get_finalized_function) panics if the cache has no room for a stub.
///   [`try_get_address`](Self::try_get_address) returns the error.
/// - Large frames get inline stack probes, so that they cannot step over a fiber's guard page.
/// - Data lies on the heap, and read-only data is not write-protected. `define_function_bytes` must refer to it with
///   absolute relocations.
/// - A freed id serves the next declaration with the same signature, so the module does not grow under churn.
/// - There is no `memory_provider`, and no exception table for Wasmtime.
///
/// # Calling its functions
///
/// The module hands out raw addresses, so `unsafe` starts where you use one. The contract:
///
/// 1. An address that the host holds, or that compiled code has stored or passed on, is good until
///    its item is freed or the module is dropped.
/// 2. If any function can be redefined or freed during a call, the call runs on a carrier of the
///    cache, and on a stack that the cache's registry knows.
/// 3. The cache outlives the call.
/// 4. With [`Walker::Precise`](crate::Walker::Precise), a host function that may reach a safepoint is reached as an
///    import, whose calls the module anchors, and not by an address of its own. That goes for a
///    [fallback](Entry::set_fallback) too: [`get_address`](Self::get_address) gives an import's anchored address.
/// 5. A [handler](Definition::on_deoptimisation) gives only what the function itself could have returned.
pub struct CacheModule {
    settings: CacheBuilder,
    declarations: Declarations,
    pending: Pending,
}

impl CacheModule {
    /// Makes an empty module.
    pub fn new(builder: CacheBuilder) -> Self {
        Self {
            settings: builder,
            declarations: Declarations::default(),
            pending: Pending::default(),
        }
    }

    /// Publishes everything defined since the last call, and retires the bodies that it replaces.
    ///
    /// # Errors
    ///
    /// If the cache [is full](super::is_full), or a definition names something that neither the
    /// module nor the host defines. Nothing is then published, the pending definitions are
    /// dropped, and every function keeps the body that it had.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        let pending = mem::take(&mut self.pending);
        let linked = Linker::new(&self.settings, &self.declarations).link(pending);
        self.declarations.recycle();
        linked
    }

    /// Drops everything defined since the last finalization. The declarations stay.
    pub fn discard_definitions(&mut self) {
        self.pending = Pending::default();
        self.declarations.recycle();
    }

    /// The body defined for `id` since the last finalization, if any, so that it can be given a
    /// source file, a tag or attached data.
    pub fn definition(&mut self, id: FuncId) -> Option<&mut Definition> {
        self.pending.functions.get_mut(&id)
    }

    /// What compiles this module's functions on other threads.
    pub fn compiler(&self) -> Compiler {
        self.settings.compiler.clone()
    }

    /// As `define_function`, for a body that this module's [`compiler`](Self::compiler) has compiled already.
    ///
    /// # Errors
    ///
    /// If its function is not declared, is an import or has another signature, or if it was compiled for another module's
    /// target.
    pub fn define_compiled(&mut self, mut definition: Definition) -> ModuleResult<&mut Definition> {
        let origin = definition.origin.as_ref();
        let origin = origin.filter(|it| Arc::ptr_eq(&it.isa, &self.settings.compiler.isa));
        let origin =
            origin.ok_or_else(|| error::backend("it is from another module's compiler"))?;
        let (id, name) = (origin.id, definable(self.declarations.function(origin.id)?)?);
        let declared = self.declarations.signature(id);
        if *declared != origin.signature {
            let (declared, compiled) = (declared.clone(), origin.signature.clone());
            return Err(ModuleError::IncompatibleSignature(name.to_owned(), declared, compiled));
        } else if !definition.has_name() {
            definition.name(name);
        }
        Ok(self.pending.functions.entry(id).insert_entry(definition).into_mut())
    }

    /// The address of a function: the one that `func_addr` gives in compiled code. It leads to the
    /// current body however often the function is redefined.
    ///
    /// # Panics
    ///
    /// If the function was never finalized, or as [`get_address`](Self::get_address) does.
    pub fn get_finalized_function(&self, id: FuncId) -> *const u8 {
        let finalized = self.declarations.function(id).is_ok_and(|item| item.state.callable.get());
        assert!(finalized, "{id} has not been defined and finalized");
        self.get_address(&id.into())
    }

    /// The address and size of a data object.
    ///
    /// # Panics
    ///
    /// If the object was never finalized.
    pub fn get_finalized_data(&self, id: DataId) -> (*const u8, usize) {
        let placed = self.declarations.data(id).ok().and_then(|item| item.state.get());
        let placed = placed.unwrap_or_else(|| panic!("{id} has not been defined and finalized"));
        (ptr::with_exposed_provenance(placed.address), placed.len)
    }

    /// The address that a relocation against `name` would get.
    ///
    /// # Panics
    ///
    /// Where [`try_get_address`](Self::try_get_address) returns an error.
    pub fn get_address(&self, name: &ModuleRelocTarget) -> *const u8 {
        self.try_get_address(name).unwrap_or_else(|error| panic!("no address for {name}: {error}"))
    }

    /// The address that a relocation against `name` would get.
    ///
    /// # Errors
    ///
    /// If nobody defines `name`. Also if the cache [is full](super::is_full) the first time that a
    /// function's address is needed, since that installs its stub.
    pub fn try_get_address(&self, name: &ModuleRelocTarget) -> ModuleResult<*const u8> {
        let address = Linker::new(&self.settings, &self.declarations).address_of(name)?;
        Ok(ptr::with_exposed_provenance(address))
    }

    /// The entry that the function's bodies are published under. Code that loads its cell and
    /// calls the result needs no stub; see [`Definition::calls_through`].
    ///
    /// Until it is given a [fallback](Entry::set_fallback), a call that finds no body there aborts,
    /// and it is never evicted. So give it one before retiring its body.
    ///
    /// # Panics
    ///
    /// If `id` is not declared.
    pub fn entry(&self, id: FuncId) -> &Entry {
        let function = self.declarations.function(id).unwrap_or_else(|error| panic!("{error}"));
        function.state.entry(&self.settings.cache)
    }

    /// Publishes the function's bodies under an entry of yours, such as a typed one that safe code
    /// can [call](Entry::call). From now on other functions can call it, defined or not.
    ///
    /// # Safety
    ///
    /// Every body defined for `id` keeps [the cache's contract](crate::choosing#the-contract) for `entry`.
    ///
    /// # Errors
    ///
    /// If `id` is not declared, or already has an entry. [`entry`](Self::entry) and finalizing make one
    /// for a function that has none, so call this before those.
    pub unsafe fn set_entry<F>(&mut self, id: FuncId, entry: Entry<F>) -> ModuleResult<()> {
        let function = self.declarations.function(id)?;
        function.state.entry.set(entry.untyped()).map_err(|_| {
            error::backend(format!(
                "{id} already has an entry: call `set_entry` once, before `entry` or finalizing makes one"
            ))
        })?;
        function.state.callable.set(true);
        Ok(())
    }

    /// Gives up a function, its name and its id. Code that already names it goes on reaching its
    /// last body, which is freed with the last such code. A clone of its entry keeps it current.
    ///
    /// A later declaration with the same signature may get the same id. For such an id
    /// [`Module::get_name`] is right, but [`Module::declarations`] still shows the first name and
    /// linkage that it had.
    ///
    /// # Errors
    ///
    /// If `id` is not declared.
    pub fn free_function(&mut self, id: FuncId) -> ModuleResult<()> {
        self.pending.functions.remove(&id);
        self.free(FuncOrDataId::Func(id))
    }

    /// Gives up a data object, as [`free_function`](Self::free_function) does a function.
    ///
    /// # Errors
    ///
    /// If `id` is not declared.
    pub fn free_data(&mut self, id: DataId) -> ModuleResult<()> {
        self.pending.data.remove(&id);
        self.free(FuncOrDataId::Data(id))
    }

    /// Drops the module. It exists for code written against `JITModule`.
    ///
    /// # Safety
    ///
    /// No address from the module may be used afterwards.
    pub unsafe fn free_memory(self) {}

    fn free(&mut self, id: FuncOrDataId) -> ModuleResult<()> {
        self.declarations.free(id)?;
        if self.pending.is_empty() {
            self.declarations.recycle();
        }
        Ok(())
    }
}

impl Module for CacheModule {
    fn isa(&self) -> &dyn TargetIsa {
        self.settings.compiler.isa()
    }

    fn declarations(&self) -> &ModuleDeclarations {
        &self.declarations.cranelift
    }

    fn get_name(&self, name: &str) -> Option<FuncOrDataId> {
        self.declarations.find(name)
    }

    fn declare_function(
        &mut self,
        name: &str,
        linkage: Linkage,
        signature: &Signature,
    ) -> ModuleResult<FuncId> {
        self.declarations.declare_function(Some(name), linkage, signature)
    }

    fn declare_anonymous_function(&mut self, signature: &Signature) -> ModuleResult<FuncId> {
        self.declarations.declare_function(None, Linkage::Local, signature)
    }

    fn declare_data(
        &mut self,
        name: &str,
        linkage: Linkage,
        writable: bool,
        tls: bool,
    ) -> ModuleResult<DataId> {
        refuse_thread_local(tls)?;
        self.declarations.declare_data(Some(name), linkage, writable)
    }

    fn declare_anonymous_data(&mut self, writable: bool, tls: bool) -> ModuleResult<DataId> {
        refuse_thread_local(tls)?;
        self.declarations.declare_data(None, Linkage::Local, writable)
    }

    fn define_function_with_control_plane(
        &mut self,
        id: FuncId,
        context: &mut Context,
        control_plane: &mut ControlPlane,
    ) -> ModuleResult<()> {
        let name = definable(self.declarations.function(id)?)?;
        let all_near = self.settings.all_code_is_near();
        let is_near = |id| all_near && self.declarations.function(id).is_ok_and(Item::is_definable);
        let mut definition =
            self.settings.compiler.compile_with(id, context, control_plane, is_near)?;
        definition.name(name);
        self.pending.functions.insert(id, definition);
        Ok(())
    }

    fn define_function_bytes(
        &mut self,
        id: FuncId,
        alignment: u64,
        bytes: &[u8],
        relocs: &[ModuleReloc],
    ) -> ModuleResult<()> {
        let name = definable(self.declarations.function(id)?)?;
        let definition =
            Definition::from_bytes(self.isa(), name, alignment, bytes, relocs.to_vec());
        self.pending.functions.insert(id, definition);
        Ok(())
    }

    fn define_data(&mut self, id: DataId, description: &DataDescription) -> ModuleResult<()> {
        let data = self.declarations.data(id)?;
        let name = definable(data)?;
        // Compiled code holds its address, so data cannot be redefined, only freed.
        if data.state.get().is_some() || self.pending.data.contains_key(&id) {
            return Err(ModuleError::DuplicateDefinition(name.to_owned()));
        }
        self.pending.data.insert(id, DataDefinition::new(name, description)?);
        Ok(())
    }
}

/// The name of `item`, if the module may define it.
fn definable<T: Default>(item: &Item<T>) -> ModuleResult<&str> {
    if !item.is_definable() {
        return Err(ModuleError::InvalidImportDefinition(item.label().to_owned()));
    }
    Ok(item.label())
}

fn refuse_thread_local(tls: bool) -> ModuleResult<()> {
    if tls { Err(error::backend("thread-local data objects are not supported")) } else { Ok(()) }
}

impl fmt::Debug for CacheModule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheModule").field("cache", &self.settings.cache).finish_non_exhaustive()
    }
}
