//! The names and ids of a module, and what stands behind each.
//!
//! Cranelift's `ModuleDeclarations` can neither drop nor rename a declaration. So it is trusted
//! only for signatures: names and linkage are kept here, and a freed id serves the next function
//! that has the same signature.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, HashMap};

use cranelift_codegen::ir::Signature;
use cranelift_module::{
    DataId, FuncId, FuncOrDataId, Linkage, ModuleDeclarations, ModuleError, ModuleResult,
};

use crate::body::BodyId;
use crate::code::CodeCache;
use crate::code::Entry;

/// The namespaces in which `Module` puts ids.
pub(super) const FUNCTIONS: u32 = 0;
pub(super) const DATA: u32 = 1;
/// Ours: a function as a [direct call](super::call_directly) names it, and what that call's spacer names.
pub(super) const DIRECT: u32 = u32::MAX;
pub(super) const SPACERS: u32 = u32::MAX - 1;

/// A declared function or data object.
pub(super) struct Item<T> {
    pub(super) name: Option<String>,
    linkage: Cell<Linkage>,
    pub(super) state: T,
}

#[derive(Default)]
pub(super) struct Function {
    pub(super) entry: OnceCell<Entry>,
    pub(super) stub: OnceCell<Placed>,
    /// What anchors its calls while it is an import.
    pub(super) exit: OnceCell<Placed>,
    /// Whether its entry leads somewhere: it has had a body, or the front end supplied the entry.
    pub(super) callable: Cell<bool>,
}

impl Function {
    /// The front end's entry, or else one that must not be called while it has no body.
    pub(super) fn entry(&self, cache: &CodeCache) -> &Entry {
        self.entry.get_or_init(|| {
            let entry = cache.entry();
            entry.expect_machine_calls();
            entry
        })
    }
}

/// A stub, an exit or a data object: something at a fixed address, which lasts as long as `body`.
pub(super) struct Placed {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) body: BodyId,
    /// Nothing calls it. It keeps `body` current.
    pub(super) entry: Entry,
}

impl<T: Default> Item<T> {
    fn new(name: Option<&str>, linkage: Linkage) -> Self {
        Self { name: name.map(str::to_owned), linkage: linkage.into(), state: T::default() }
    }

    pub(super) fn label(&self) -> &str {
        self.name.as_deref().unwrap_or("(anonymous)")
    }

    pub(super) fn is_definable(&self) -> bool {
        self.linkage.get().is_definable()
    }

    /// Whether its address is null, and no error, when nobody defines it.
    pub(super) fn is_weak(&self) -> bool {
        self.linkage.get() == Linkage::Preemptible
    }

    fn redeclare(&self, linkage: Linkage) {
        use Linkage::{Export, Hidden, Import, Local, Preemptible};
        let strength =
            |of| [Import, Local, Hidden, Preemptible, Export].iter().position(|&l| l == of);
        if strength(linkage) > strength(self.linkage.get()) {
            self.linkage.set(linkage);
        }
    }
}

#[derive(Default)]
pub(super) struct Declarations {
    pub(super) cranelift: ModuleDeclarations,
    names: HashMap<String, FuncOrDataId>,
    functions: BTreeMap<FuncId, Item<Function>>,
    data: BTreeMap<DataId, Item<OnceCell<Placed>>>,
    /// Freed, but perhaps still named by a pending definition, which must not meet a successor.
    freed: Vec<FuncOrDataId>,
    spare_functions: HashMap<Signature, Vec<FuncId>>,
    spare_data: Vec<DataId>,
}

impl Declarations {
    pub(super) fn find(&self, name: &str) -> Option<FuncOrDataId> {
        self.names.get(name).copied()
    }

    pub(super) fn signature(&self, id: FuncId) -> &Signature {
        &self.cranelift.get_function_decl(id).signature
    }

    pub(super) fn function(&self, id: FuncId) -> ModuleResult<&Item<Function>> {
        self.functions.get(&id).ok_or_else(|| undeclared(id))
    }

    pub(super) fn data(&self, id: DataId) -> ModuleResult<&Item<OnceCell<Placed>>> {
        self.data.get(&id).ok_or_else(|| undeclared(id))
    }

    pub(super) fn declare_function(
        &mut self,
        name: Option<&str>,
        linkage: Linkage,
        signature: &Signature,
    ) -> ModuleResult<FuncId> {
        if let Some((name, known)) = name.and_then(|name| Some((name, self.find(name)?))) {
            let FuncOrDataId::Func(id) = known else {
                return Err(ModuleError::IncompatibleDeclaration(name.to_owned()));
            };
            if self.signature(id) != signature {
                let (old, new) = (self.signature(id).clone(), signature.clone());
                return Err(ModuleError::IncompatibleSignature(name.to_owned(), old, new));
            }
            if self.cranelift.get_name(name) == Some(known) {
                self.cranelift.declare_function(name, linkage, signature)?;
            }
            self.function(id)?.redeclare(linkage);
            return Ok(id);
        }

        let spare = self.spare_functions.get_mut(signature).and_then(Vec::pop);
        let id = match (spare, self.new_to_cranelift(name)) {
            (Some(id), _) => id,
            (None, Some(name)) => self.cranelift.declare_function(name, linkage, signature)?.0,
            (None, None) => self.cranelift.declare_anonymous_function(signature)?,
        };
        self.functions.insert(id, Item::new(name, linkage));
        self.names.extend(name.map(|name| (name.to_owned(), FuncOrDataId::Func(id))));
        Ok(id)
    }

    pub(super) fn declare_data(
        &mut self,
        name: Option<&str>,
        linkage: Linkage,
        writable: bool,
    ) -> ModuleResult<DataId> {
        if let Some((name, known)) = name.and_then(|name| Some((name, self.find(name)?))) {
            let FuncOrDataId::Data(id) = known else {
                return Err(ModuleError::IncompatibleDeclaration(name.to_owned()));
            };
            if self.cranelift.get_name(name) == Some(known) {
                self.cranelift.declare_data(name, linkage, writable, false)?;
            }
            self.data(id)?.redeclare(linkage);
            return Ok(id);
        }

        let id = match (self.spare_data.pop(), self.new_to_cranelift(name)) {
            (Some(id), _) => id,
            (None, Some(name)) => self.cranelift.declare_data(name, linkage, writable, false)?.0,
            (None, None) => self.cranelift.declare_anonymous_data(writable, false)?,
        };
        self.data.insert(id, Item::new(name, linkage));
        self.names.extend(name.map(|name| (name.to_owned(), FuncOrDataId::Data(id))));
        Ok(id)
    }

    fn new_to_cranelift<'a>(&self, name: Option<&'a str>) -> Option<&'a str> {
        name.filter(|name| self.cranelift.get_name(name).is_none())
    }

    /// Forgets an item and its name, and drops the handles that kept it current.
    pub(super) fn free(&mut self, id: FuncOrDataId) -> ModuleResult<()> {
        let name = match id {
            FuncOrDataId::Func(id) => {
                self.functions.remove(&id).ok_or_else(|| undeclared(id))?.name
            }
            FuncOrDataId::Data(id) => self.data.remove(&id).ok_or_else(|| undeclared(id))?.name,
        };
        if let Some(name) = name {
            self.names.remove(&name);
        }
        self.freed.push(id);
        Ok(())
    }

    /// Lets new declarations take the freed ids. No definition may be pending.
    pub(super) fn recycle(&mut self) {
        while let Some(id) = self.freed.pop() {
            match id {
                FuncOrDataId::Func(id) => {
                    self.spare_functions.entry(self.signature(id).clone()).or_default().push(id);
                }
                FuncOrDataId::Data(id) => self.spare_data.push(id),
            }
        }
    }
}

fn undeclared(id: impl ToString) -> ModuleError {
    ModuleError::Undeclared(id.to_string())
}
