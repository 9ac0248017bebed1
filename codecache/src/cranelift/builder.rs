//! What a module is made from: a cache, a target, and the host's symbols.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt;

use cranelift_codegen::ir::LibCall;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_module::{ModuleError, ModuleResult};
use stackwalk::{CodeAddr, Walker};

use super::compiler::Compiler;
use super::{arch, error};
use crate::code::CodeCache;
use crate::sys;

type LibCallNames = Box<dyn Fn(LibCall) -> String + Send + Sync>;
type SymbolLookup = Box<dyn Fn(&str) -> Option<*const u8> + Send>;

/// Inline, since the other strategy calls a function that the host would have to supply.
const PROBES: [(&str, &str); 2] =
    [("enable_probestack", "true"), ("probestack_strategy", "inline")];

/// The settings of a [`CacheModule`](super::CacheModule): `JITBuilder`, with a cache to put the
/// code in. Any number of modules can share one cache.
pub struct CacheBuilder {
    pub(super) cache: CodeCache,
    pub(super) compiler: Compiler,
    known: RefCell<HashMap<String, usize>>,
    unanchored: HashSet<String>,
    lookups: Vec<SymbolLookup>,
    libcall_names: LibCallNames,
}

impl CacheBuilder {
    /// Compiles for this machine with Cranelift's default flags. `libcall_names` is usually
    /// [`cranelift_module::default_libcall_names`].
    pub fn new(cache: &CodeCache, libcall_names: LibCallNames) -> ModuleResult<Self> {
        Self::with_flags(cache, &[], libcall_names)
    }

    /// Compiles for this machine with the given Cranelift flags, such as `("opt_level", "speed")`.
    /// `is_pic` is always off. Stack probes are on unless `flags` turns `enable_probestack` off: without
    /// them a large frame can step over a coroutine's guard.
    pub fn with_flags(
        cache: &CodeCache,
        flags: &[(&str, &str)],
        libcall_names: LibCallNames,
    ) -> ModuleResult<Self> {
        // Whoever turns probes on gets Cranelift's own strategy, unless they name another.
        let defaults =
            if flags.iter().any(|flag| flag.0 == PROBES[0].0) { &[][..] } else { &PROBES };
        let flags = defaults.iter().chain(flags).chain(&[("is_pic", "false")]).copied();
        let isa = finish(cranelift_native::builder().map_err(error::backend)?, flags)?;
        Ok(Self::with_exactly(cache, isa, libcall_names))
    }

    /// Compiles with `isa`, which must describe this machine. Stack probes are turned on if it has none.
    ///
    /// # Panics
    ///
    /// If `isa` has the flag `is_pic` set.
    pub fn with_isa(cache: &CodeCache, isa: OwnedTargetIsa, libcall_names: LibCallNames) -> Self {
        assert!(!isa.flags().is_pic(), "a CacheModule has no offset table: turn `is_pic` off");
        let isa =
            if isa.flags().enable_probestack() { isa } else { with_more_flags(&isa, &PROBES) };
        Self::with_exactly(cache, isa, libcall_names)
    }

    fn with_exactly(cache: &CodeCache, isa: OwnedTargetIsa, libcall_names: LibCallNames) -> Self {
        let is_precise = cache.core.store.config.walker == Walker::Precise;
        // It is also how Cranelift says where a frame has saved its caller's registers.
        let describes_unwinding = isa.flags().unwind_info();
        let isa = match is_precise && !describes_unwinding {
            true => with_more_flags(&isa, &[("unwind_info", "true")]),
            false => isa,
        };
        Self {
            cache: cache.clone(),
            compiler: Compiler { isa, is_precise, describes_unwinding },
            known: RefCell::default(),
            unanchored: HashSet::new(),
            lookups: Vec::new(),
            libcall_names,
        }
    }

    /// Gives the address of a host function or object, which may lie at any distance from the
    /// cache. A later address for the same name replaces an earlier one.
    ///
    /// Under [`Walker::Precise`], every imported function is called through an [exit](crate::Region::write_exit), which
    /// anchors the call. So it may reach safepoints, park, invalidate its caller and unwind.
    pub fn symbol<K: Into<String>>(&mut self, name: K, address: *const u8) -> &mut Self {
        self.known.get_mut().insert(name.into(), address.expose_provenance());
        self
    }

    /// As [`symbol`](Self::symbol), for a function that is called with no exit, which saves about a hundred instructions. It
    /// must reach no safepoint, or else push its own [anchor](stackwalk::Anchor).
    pub fn unanchored_symbol<K: Into<String>>(&mut self, name: K, address: *const u8) -> &mut Self {
        let name = name.into();
        self.unanchored.insert(name.clone());
        self.symbol(name, address)
    }

    /// Calls [`symbol`](Self::symbol) for each pair.
    pub fn symbols<I, K>(&mut self, symbols: I) -> &mut Self
    where
        I: IntoIterator<Item = (K, *const u8)>,
        K: Into<String>,
    {
        symbols.into_iter().fold(self, |builder, (name, address)| builder.symbol(name, address))
    }

    /// Adds a way to find the names that [`symbol`](Self::symbol) did not give. The one added last
    /// is asked first, and `dlsym` after them all.
    pub fn symbol_lookup_fn(&mut self, lookup: SymbolLookup) -> &mut Self {
        self.lookups.push(lookup);
        self
    }

    /// Whether a relative call reaches from any body of the cache to any other.
    pub(super) fn all_code_is_near(&self) -> bool {
        self.cache.capacity() <= arch::NEAR
    }

    /// Whether the import `name`, found at `address`, is called through an exit.
    pub(super) fn needs_exit(&self, name: &str, address: usize) -> bool {
        self.compiler.is_precise
            && address != 0
            && !self.unanchored.contains(name)
            && !self.cache.code_range().contains(&CodeAddr(address))
    }

    /// Resolves a name that a module declares but does not define.
    pub(super) fn find_symbol(&self, name: &str) -> Option<usize> {
        if let Some(&address) = self.known.borrow().get(name) {
            return Some(address);
        }
        let found = self.lookups.iter().rev().find_map(|lookup| lookup(name));
        let address = found.or_else(|| sys::dlsym(name))?.expose_provenance();
        self.known.borrow_mut().insert(name.to_owned(), address);
        Some(address)
    }

    pub(super) fn find_libcall(&self, libcall: LibCall) -> ModuleResult<usize> {
        let name = (self.libcall_names)(libcall);
        self.find_symbol(&name).ok_or(ModuleError::Undeclared(name))
    }
}

fn with_more_flags(isa: &OwnedTargetIsa, more: &[(&str, &str)]) -> OwnedTargetIsa {
    let given = Vec::from_iter(isa.flags().iter().map(|it| (it.name, it.value_string())));
    let flags = given.iter().map(|(name, value)| (*name, &**value)).chain(more.iter().copied());
    finish(isa::Builder::from_target_isa(&**isa), flags).expect("these flags made a target before")
}

fn finish<'a>(
    target: isa::Builder,
    flags: impl Iterator<Item = (&'a str, &'a str)>,
) -> ModuleResult<OwnedTargetIsa> {
    let mut settings = settings::builder();
    for (name, value) in flags {
        settings.set(name, value)?;
    }
    Ok(target.finish(settings::Flags::new(settings))?)
}

impl fmt::Debug for CacheBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("cache", &self.cache).finish_non_exhaustive()
    }
}
