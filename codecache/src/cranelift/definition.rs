//! A compiled function on its way into the cache, and what the tools will be told about it.

use std::collections::BTreeMap;
use std::fmt;

use cranelift_codegen::ir::{Signature, SourceLoc, UserStackMap};
use cranelift_codegen::isa::unwind::{UnwindInfo, systemv, winx64};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::{CodegenError, Context};
use cranelift_module::{DataId, FuncId, ModuleError, ModuleReloc, ModuleResult};
use gimli::write::{Address, EhFrame, EndianVec, FrameDescriptionEntry, FrameTable};
use stackwalk::Walker;
use stackwalk::roots::MapSlot;

use super::compiler::Compiler;
use super::deoptimise::{Deoptimised, FrameLayout};
use super::direct::MovedCalls;
use super::{arch, error};
use crate::code::{Entry, Region};
use crate::glue::Landing;
use crate::symbol::{FunctionRow, LineRow, Symbol};

pub(super) type LateValue = Box<dyn FnOnce() -> u64 + Send>;

/// What a body was compiled as.
pub(super) struct Origin {
    pub(super) id: FuncId,
    pub(super) signature: Signature,
    pub(super) isa: OwnedTargetIsa,
}

/// A function body that is defined but not yet finalized; see
/// [`CacheModule::definition`](super::CacheModule::definition).
pub struct Definition {
    /// Absent if it was given as bytes.
    pub(super) origin: Option<Origin>,
    pub(super) code: Vec<u8>,
    pub(super) alignment: usize,
    pub(super) relocs: Vec<ModuleReloc>,
    cells_loaded: Vec<Entry>,
    unwind: Option<systemv::UnwindInfo>,
    /// The offset of each `ret` that follows an epilogue, if there is unwind information.
    returns: Vec<u32>,
    symbol: Symbol,
    first_line: Option<u32>,
    tag: u64,
    attachments: Vec<Box<dyn Send>>,
    frame: FrameLayout,
    moved_calls: MovedCalls,
    /// Its sites are at the offsets that Cranelift reports.
    landing: Option<Landing>,
    /// By the offset of the return address, as Cranelift reports it.
    stack_maps: Vec<(usize, Vec<MapSlot>)>,
    pub(super) heap_words: BTreeMap<DataId, LateValue>,
}

impl Definition {
    /// The name that debuggers and profilers show, in place of the declared one.
    pub fn name(&mut self, name: impl Into<String>) -> &mut Self {
        self.symbol.name = name.into();
        self
    }

    /// The source file, and the line on which the function starts. Its other lines come from the
    /// instructions: each `SourceLoc` is read as a line number.
    pub fn source(&mut self, file: impl Into<String>, first_line: u32) -> &mut Self {
        self.symbol.file = Some(file.into());
        self.first_line = Some(first_line);
        self
    }

    /// As [`Region::tag`].
    pub fn tag(&mut self, tag: u64) -> &mut Self {
        self.tag = tag;
        self
    }

    /// As [`Region::attach`]: `data` is dropped when this body is freed.
    pub fn attach(&mut self, data: impl Send + 'static) -> &mut Self {
        self.attachments.push(Box::new(data));
        self
    }

    /// Says what finishes a frame of this body once that has been [invalidated](crate::CodeCache::invalidate). As a
    /// [described](super::describe_frame) call returns, `handler` runs in place of the rest of the function. It gives the
    /// bits of the function's results, and the caller gets those with its registers as it left them.
    ///
    /// The handler may reach safepoints, park, call compiled code and unwind. It is dropped after the last frame has gone.
    /// This gives the landing, for [`replaces_frame`](Landing::replaces_frame).
    ///
    /// # Errors
    ///
    /// If the function does not have `N` results, each in a register; if it has the `Tail` convention and arguments on the
    /// stack; if it was given as bytes; or if it has a landing already. Finalizing fails without [`Walker::Precise`].
    pub fn on_deoptimisation<const N: usize>(
        &mut self,
        handler: impl Fn(&Deoptimised<'_>) -> [u64; N] + Send + Sync + 'static,
    ) -> ModuleResult<&mut Landing> {
        let landing = match (&self.origin, &self.landing) {
            (Some(origin), None) => self.frame.landing(&origin.signature, handler),
            (None, _) => Err("it was given as bytes".into()),
            (_, Some(_)) => Err("it has a landing already".into()),
        };
        let refuse =
            |why| error::backend(format!("cannot deoptimise `{}`: {why}", self.symbol.name));
        Ok(self.landing.insert(landing.map_err(refuse)?))
    }

    /// As [`Region::land_at`], for a landing whose sites you find yourself, in the compiled code's `call_sites`. The
    /// module tells it which registers the function [saves](Landing::saves).
    pub fn land_at(&mut self, landing: Landing) -> &mut Self {
        self.landing = Some(landing);
        self
    }

    /// Gives this body a [heap reference](Region::heap_word) of its own. `name` is a data object that is declared and
    /// never defined: in this body its address is that of the word, from which the code loads the reference.
    ///
    /// `value` is called during finalization, after the last safepoint. So if a running carrier finalizes, and no
    /// observer blocks, no collection can make it stale.
    pub fn heap_word(
        &mut self,
        name: DataId,
        value: impl FnOnce() -> u64 + Send + 'static,
    ) -> &mut Self {
        self.heap_words.insert(name, Box::new(value));
        self
    }

    /// As [`Region::calls_through`], for code that loads the cell of `entry` itself. The module
    /// sees to every function and data object that the code names.
    pub fn calls_through<F>(&mut self, entry: &Entry<F>) -> &mut Self {
        self.cells_loaded.push(entry.untyped());
        self
    }

    /// The machine code before relocation, for a last pass over it. That pass must move no
    /// instruction and leave the frame as it is, or the lines and unwind information will be wrong.
    pub fn code_mut(&mut self) -> &mut [u8] {
        &mut self.code
    }

    pub(super) fn has_name(&self) -> bool {
        !self.symbol.name.is_empty()
    }

    pub(super) fn from_bytes(
        isa: &dyn TargetIsa,
        name: &str,
        alignment: u64,
        code: &[u8],
        relocs: Vec<ModuleReloc>,
    ) -> Self {
        Self {
            origin: None,
            code: code.to_vec(),
            alignment: alignment.max(isa.function_alignment().minimum.into()) as usize,
            relocs,
            cells_loaded: Vec::new(),
            unwind: None,
            returns: Vec::new(),
            symbol: Symbol::new(name),
            first_line: None,
            tag: 0,
            attachments: Vec::new(),
            frame: FrameLayout::default(),
            moved_calls: MovedCalls::default(),
            landing: None,
            stack_maps: Vec::new(),
            heap_words: BTreeMap::new(),
        }
    }

    /// Takes the function that `context` has just compiled.
    pub(super) fn from_compiled(
        compiler: &Compiler,
        id: FuncId,
        context: &Context,
    ) -> ModuleResult<Self> {
        let isa = compiler.isa();
        let compiled = context.compiled_code().expect("the caller has compiled the function");
        let buffer = &compiled.buffer;
        let relocs = buffer.relocs().iter();
        let relocs = relocs.map(|reloc| ModuleReloc::from_mach_reloc(reloc, &context.func, id));
        let mut definition =
            Self::from_bytes(isa, "", buffer.alignment.into(), buffer.data(), relocs.collect());
        let signature = context.func.signature.clone();
        definition.origin = Some(Origin { id, signature, isa: compiler.isa.clone() });
        definition.moved_calls = MovedCalls::align(&mut definition.code, &mut definition.relocs);
        definition.frame = FrameLayout::of(&context.func, compiled);
        definition.symbol.lines =
            line_table(buffer.get_srclocs_sorted().iter().map(|range| (range.start, range.loc)));
        let maps = buffer.user_stack_maps().iter();
        definition.stack_maps =
            maps.map(|(offset, span, map)| (*offset as usize, map_slots(map, *span))).collect();
        match compiler
            .describes_unwinding
            .then(|| compiled.create_unwind_info(isa))
            .transpose()?
            .flatten()
        {
            Some(UnwindInfo::SystemV(unwind)) => {
                definition.unwind = Some(unwind);
                definition.returns = arch::returns(&definition.code).collect();
            }
            Some(UnwindInfo::WindowsX64(unwind)) => definition.append_unwind_info(&unwind),
            _ => {}
        }
        Ok(definition)
    }

    fn append_unwind_info(&mut self, unwind: &winx64::UnwindInfo) {
        // With a trap, so that a last call returns into the function.
        let end = (self.code.len() + 1).next_multiple_of(4);
        self.code.resize(end, arch::TRAP[0]);
        self.code.resize(end + unwind.emit_size(), 0);
        unwind.emit(&mut self.code[end..]);
        self.symbol.function_table = vec![FunctionRow::new(0..end as u32, end as u32)];
    }

    /// Moves the relocated code, and all that goes with it, into `region`.
    pub(super) fn fill(mut self, isa: &dyn TargetIsa, region: &mut Region) -> ModuleResult<()> {
        if let Some(unwind) = self.unwind {
            let mut frame = unwind.to_fde(Address::Constant(region.address().0 as u64));
            for offset in self.returns {
                arch::describe_return(offset, &mut frame);
            }
            self.symbol.eh_frame = eh_frame(isa, frame)?;
        }
        // The prologue has no location of its own. It gets a row even if it is empty, since a
        // breakpoint by name goes to the second.
        if let Some(line) = self.first_line {
            self.symbol.lines.insert(0, LineRow { offset: 0, line });
        }
        region.write(0, &self.code).map_err(error::from_cache)?;
        region.describe(self.symbol);
        region.tag(self.tag);
        if let Some(mut landing) = self.landing {
            landing.move_sites(|offset| self.moved_calls.return_offset(offset));
            for (register, offset) in self.frame.saved {
                landing.saves(register, offset);
            }
            region.land_at(landing).map_err(error::from_cache)?;
        }
        if region.core.store.config.walker == Walker::Precise {
            for (offset, slots) in self.stack_maps {
                let Some(offset) = self.moved_calls.return_offset(offset) else { continue };
                region.stack_map(offset, slots).map_err(error::from_cache)?;
            }
        }
        if !self.attachments.is_empty() {
            region.attach(self.attachments);
        }
        for entry in &self.cells_loaded {
            region.calls_through(entry);
        }
        Ok(())
    }
}

/// Cranelift counts from the stack pointer, which lies `span` bytes below the frame pointer. A value that is wider
/// than a word is taken for several references, and one that is narrower than half for none.
fn map_slots(map: &UserStackMap, span: u32) -> Vec<MapSlot> {
    let mut slots = Vec::new();
    for (ty, offset) in map.entries() {
        let at = offset.wrapping_sub(span).cast_signed();
        match ty.bytes().cast_signed() {
            4 => slots.push(MapSlot::Half(at)),
            bytes => slots.extend((0..bytes / 8).map(|word| MapSlot::Word(at + word * 8))),
        }
    }
    slots
}

/// The offsets at which the line changes. Instructions with no location continue the line before.
fn line_table(locations: impl Iterator<Item = (u32, SourceLoc)>) -> Vec<LineRow> {
    let known = locations.filter(|(_, location)| !location.is_default());
    let mut lines: Vec<_> =
        known.map(|(offset, location)| LineRow { offset, line: location.bits() }).collect();
    lines.dedup_by_key(|row| row.line);
    lines
}

/// A complete `.eh_frame` section that holds only `frame`.
pub(super) fn eh_frame(isa: &dyn TargetIsa, frame: FrameDescriptionEntry) -> ModuleResult<Vec<u8>> {
    let unsupported = || CodegenError::Unsupported("System V unwind information".to_owned());
    let mut table = FrameTable::default();
    let common = table.add_cie(isa.create_systemv_cie().ok_or_else(unsupported)?);
    table.add_fde(common, frame);
    let mut section = EhFrame(EndianVec::new(gimli::LittleEndian));
    table.write_eh_frame(&mut section).map_err(|error| ModuleError::Backend(error.into()))?;
    let mut bytes = section.0.into_vec();
    // An entry of length zero ends the section.
    bytes.extend([0; 4]);
    Ok(bytes)
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Definition").field("name", &self.symbol.name).finish_non_exhaustive()
    }
}
