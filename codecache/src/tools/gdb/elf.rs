//! The in-memory ELF object that describes some bodies to a debugger.
//!
//! It is an executable that is "loaded" already: every address in it is final, and its text
//! has places and sizes but no bytes, since the debugger reads the code from the process.

use std::ops::Range;
use std::sync::Arc;

use gimli::write::{
    Address, AttributeValue, Dwarf, EndianVec, LineProgram, LineString, Sections, Unit,
};
use gimli::{Encoding, Format, LineEncoding, LittleEndian};
use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

use crate::eh_frame::without_end;
use crate::space::GRANULE;
use crate::symbol::{LineRow, Symbol};

const MACHINE: elf::Machine =
    if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };

const ENCODING: Encoding = Encoding { format: Format::Dwarf32, version: 4, address_size: 8 };

/// The cache follows every body with at least one trap instruction, which never runs.
const PADDING: u64 = if cfg!(target_arch = "x86_64") { 1 } else { 4 };

type Section = (&'static str, Vec<u8>);

/// The `len` bytes of code at `start`.
#[derive(Debug)]
pub(super) struct Function {
    pub(super) symbol: Arc<Symbol>,
    pub(super) start: u64,
    pub(super) len: u64,
}

/// `functions` are in order of address.
pub(super) fn describe(functions: &[Function]) -> Vec<u8> {
    let mut sections =
        dwarf(functions).expect("constant addresses and strings with no NUL can always be written");
    let frames = functions.iter().map(|function| without_end(&function.symbol.eh_frame));
    let frames = Vec::from_iter(frames).concat();
    if !frames.is_empty() {
        sections.push((".eh_frame", [&frames[..], &[0; 4]].concat()));
    }
    object(functions, &sections).expect("a string with no NUL can always be written")
}

/// A valid object that describes nothing.
pub(super) fn empty() -> Vec<u8> {
    describe(&[])
}

/// Strings end at a NUL in both formats.
fn escaped(text: &str) -> String {
    text.replace('\0', "\\0")
}

fn dwarf(functions: &[Function]) -> gimli::write::Result<Vec<Section>> {
    let (mut dwarf, mut directory) = (Dwarf::new(), None);
    for function in functions {
        if let Some(file) = function.symbol.file.as_deref().filter(|file| !file.is_empty()) {
            let directory = directory.get_or_insert_with(|| {
                std::env::current_dir().unwrap_or_default().into_os_string().into_encoded_bytes()
            });
            dwarf.units.add(unit(function, &escaped(file), directory.clone()));
        }
    }
    let mut written = Sections::new(EndianVec::new(LittleEndian));
    dwarf.write(&mut written)?;
    let mut sections = Vec::new();
    written.for_each_mut(|id, section| {
        sections.extend(Some((id.name(), section.take())).filter(|(_, bytes)| !bytes.is_empty()));
        gimli::write::Result::Ok(())
    })?;
    Ok(sections)
}

/// A compilation unit with one function. gdb finds a line table only through such a unit.
fn unit(&Function { ref symbol, start, len }: &Function, file: &str, directory: Vec<u8>) -> Unit {
    let name = &*escaped(&symbol.name);
    let path = || LineString::String(file.into());
    let working = LineString::String(directory.clone());
    let mut program =
        LineProgram::new(ENCODING, LineEncoding::default(), working, None, path(), None);
    let file_id = program.add_file(path(), program.default_directory(), None);
    program.begin_sequence(Some(Address::Constant(start)));
    let mut lines = symbol.lines.clone();
    lines.retain(|row| u64::from(row.offset) < len);
    lines.sort_by_key(|row| row.offset);
    for (index, &LineRow { offset, line }) in lines.iter().enumerate() {
        let row = program.row();
        (row.file, row.address_offset, row.line) = (file_id, offset.into(), line.into());
        // A breakpoint by name goes here, where the frame is complete.
        row.prologue_end = index == 1;
        program.generate_row();
    }
    // A breakpoint on a line with no code goes to the next line that has some, in whatever function.
    // That is wrong when the line's own function is not compiled yet, or no longer. So such a
    // breakpoint is given an earlier place to go: a row for the line before ours, in the padding.
    if let Some(first @ 2..) = lines.iter().map(|row| row.line).min()
        && len.is_multiple_of(PADDING)
    {
        let row = program.row();
        (row.address_offset, row.line) = (len, u64::from(first) - 1);
        program.generate_row();
    }
    program.end_sequence(len + PADDING);

    let mut unit = Unit::new(ENCODING, program);
    let root = unit.root();
    let function = unit.add(root, gimli::DW_TAG_subprogram);
    for (id, name, len) in [(root, file, len + PADDING), (function, name, len)] {
        let entry = unit.get_mut(id);
        entry.set(gimli::DW_AT_name, AttributeValue::String(name.into()));
        entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(start)));
        entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(len));
    }
    let root = unit.get_mut(root);
    root.set(gimli::DW_AT_comp_dir, AttributeValue::String(directory));
    // The language in which a function's name is taken as it stands.
    root.set(gimli::DW_AT_language, AttributeValue::Language(gimli::DW_LANG_C));
    let function = unit.get_mut(function);
    function.set(gimli::DW_AT_external, AttributeValue::Flag(true));
    if let Some(first) = lines.first() {
        function.set(gimli::DW_AT_decl_file, AttributeValue::FileIndex(Some(file_id)));
        function.set(gimli::DW_AT_decl_line, AttributeValue::Udata(first.line.into()));
    }
    unit
}

/// The stretches of memory that hold only these functions. Other objects describe what lies between.
fn text(functions: &[Function]) -> Vec<(Range<u64>, &[Function])> {
    let end = |function: &Function| function.start + function.len + PADDING;
    let runs = functions.chunk_by(|a, b| b.start <= end(a).next_multiple_of(GRANULE as u64));
    runs.map(|run| (run[0].start..end(&run[run.len() - 1]), run)).collect()
}

fn object(functions: &[Function], sections: &[Section]) -> object::write::Result<Vec<u8>> {
    let mut text = text(functions);
    if text.is_empty() {
        text.push((0..PADDING, &[]));
    }
    // gdb tells sections apart by name.
    let text_name = |index| if index == 0 { ".text".to_owned() } else { format!(".text.{index}") };
    let text_names: Vec<_> = (0..text.len()).map(text_name).collect();
    let names: Vec<_> = functions.iter().map(|function| escaped(&function.symbol.name)).collect();
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    // The writer takes two passes, which must go in the same order: lay out, then write.
    writer.reserve_file_header();
    writer.reserve_program_headers(text.len() as u32);
    let mut text_sections = Vec::new();
    for name in &text_names {
        text_sections
            .push((writer.add_section_name(name.as_bytes()), writer.reserve_section_index()));
    }
    let mut placed = Vec::new();
    for (name, contents) in sections {
        writer.reserve_section_index();
        placed.push((
            writer.add_section_name(name.as_bytes()),
            writer.reserve(contents.len() as u64, 8),
        ));
    }
    writer.reserve_null_symbol_index();
    let (mut symbols, mut names) = (Vec::new(), names.iter());
    for (&(_, run), &(_, section)) in text.iter().zip(&text_sections) {
        for (function, name) in run.iter().zip(&mut names) {
            let name = (!name.is_empty()).then(|| writer.add_string(name.as_bytes()));
            writer.reserve_symbol_index(Some(section));
            symbols.push((function, name, section));
        }
    }
    writer.reserve_symtab_section_index();
    writer.reserve_symtab();
    writer.reserve_strtab_section_index();
    writer.reserve_strtab()?;
    writer.reserve_shstrtab_section_index();
    writer.reserve_shstrtab()?;
    writer.reserve_section_headers();

    let header = FileHeader { e_type: elf::ET_EXEC, e_machine: MACHINE, ..FileHeader::default() };
    writer.write_file_header(&header)?;
    writer.write_align_program_headers();
    for (range, _) in &text {
        writer.write_program_header(&ProgramHeader {
            p_type: elf::PT_LOAD,
            p_flags: elf::PF_R | elf::PF_X,
            p_offset: 0,
            p_vaddr: range.start,
            p_paddr: range.start,
            p_filesz: 0,
            p_memsz: range.end - range.start,
            p_align: 1,
        });
    }
    for (_, contents) in sections {
        writer.write_align(8);
        writer.write(contents);
    }
    writer.write_null_symbol();
    for (function, name, section) in symbols {
        writer.write_symbol(&Sym {
            section: Some(section.0),
            st_name: writer.string_offset(name),
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
            st_other: Default::default(),
            st_shndx: Default::default(),
            st_value: function.start,
            st_size: function.len,
        });
    }
    writer.write_strtab();
    writer.write_shstrtab();
    writer.write_null_section_header();
    for ((range, _), (name, _)) in text.iter().zip(text_sections) {
        writer.write_section_header(&SectionHeader {
            sh_name: writer.section_name_offset(Some(name)),
            sh_type: elf::SHT_NOBITS,
            sh_flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
            sh_addr: range.start,
            sh_size: range.end - range.start,
            sh_addralign: 1,
            ..SectionHeader::default()
        });
    }
    for ((_, contents), (name, offset)) in sections.iter().zip(placed) {
        writer.write_section_header(&SectionHeader {
            sh_name: writer.section_name_offset(Some(name)),
            sh_type: elf::SHT_PROGBITS,
            sh_offset: offset,
            sh_size: contents.len() as u64,
            sh_addralign: 8,
            ..SectionHeader::default()
        });
    }
    writer.write_symtab_section_header(1);
    writer.write_strtab_section_header();
    writer.write_shstrtab_section_header();
    Ok(bytes)
}
