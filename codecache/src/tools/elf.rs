//! The in-memory ELF object that describes one body to a debugger.
//!
//! It is an executable that is "loaded" already: every address in it is final, and its `.text`
//! has a place and a size but no bytes, since the debugger reads the code from the process.

use std::os::unix::ffi::OsStringExt;

use gimli::write::{
    Address, AttributeValue, DwarfUnit, EndianVec, LineProgram, LineString, Sections,
};
use gimli::{Encoding, Format, LineEncoding, LittleEndian};
use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

use crate::symbol::{LineRow, Symbol};

const MACHINE: elf::Machine =
    if cfg!(target_arch = "x86_64") { elf::EM_X86_64 } else { elf::EM_AARCH64 };

const ENCODING: Encoding = Encoding { format: Format::Dwarf32, version: 4, address_size: 8 };

/// The cache follows every body with at least one trap instruction, which never runs.
const PADDING: u64 = if cfg!(target_arch = "x86_64") { 1 } else { 4 };

type Section = (&'static str, Vec<u8>);

/// Describes the `len` bytes of code at `start`.
pub(super) fn describe(symbol: &Symbol, start: u64, len: u64) -> Vec<u8> {
    // Strings end at a NUL in both formats.
    let name = symbol.name.replace('\0', "\\0");
    let mut sections = match symbol.file.as_deref() {
        Some(file) if !file.is_empty() => {
            dwarf(&name, &file.replace('\0', "\\0"), &symbol.lines, start, len)
                .expect("constant addresses and strings with no NUL can always be written")
        }
        _ => Vec::new(),
    };
    if !symbol.eh_frame.is_empty() {
        sections.push((".eh_frame", symbol.eh_frame.clone()));
    }
    object(Some((&name, start, len)), &sections)
        .expect("a string with no NUL can always be written")
}

/// A valid object that describes nothing.
pub(super) fn empty() -> Vec<u8> {
    object(None, &[]).expect("an empty object can always be written")
}

/// A compilation unit with one function. gdb finds a line table only through such a unit.
fn dwarf(
    name: &str,
    file: &str,
    lines: &[LineRow],
    start: u64,
    len: u64,
) -> gimli::write::Result<Vec<Section>> {
    let directory = std::env::current_dir().unwrap_or_default().into_os_string().into_vec();
    let path = || LineString::String(file.into());
    let working = LineString::String(directory.clone());
    let mut program =
        LineProgram::new(ENCODING, LineEncoding::default(), working, None, path(), None);
    let file_id = program.add_file(path(), program.default_directory(), None);
    program.begin_sequence(Some(Address::Constant(start)));
    let mut lines = lines.to_vec();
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

    let mut dwarf = DwarfUnit::new(ENCODING);
    dwarf.unit.line_program = program;
    let root = dwarf.unit.root();
    let function = dwarf.unit.add(root, gimli::DW_TAG_subprogram);
    for (id, name, len) in [(root, file, len + PADDING), (function, name, len)] {
        let entry = dwarf.unit.get_mut(id);
        entry.set(gimli::DW_AT_name, AttributeValue::String(name.into()));
        entry.set(gimli::DW_AT_low_pc, AttributeValue::Address(Address::Constant(start)));
        entry.set(gimli::DW_AT_high_pc, AttributeValue::Udata(len));
    }
    let unit = dwarf.unit.get_mut(root);
    unit.set(gimli::DW_AT_comp_dir, AttributeValue::String(directory));
    // The language in which a function's name is taken as it stands.
    unit.set(gimli::DW_AT_language, AttributeValue::Language(gimli::DW_LANG_C));
    let function = dwarf.unit.get_mut(function);
    function.set(gimli::DW_AT_external, AttributeValue::Flag(true));
    if let Some(first) = lines.first() {
        function.set(gimli::DW_AT_decl_file, AttributeValue::FileIndex(Some(file_id)));
        function.set(gimli::DW_AT_decl_line, AttributeValue::Udata(first.line.into()));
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

fn object(
    function: Option<(&str, u64, u64)>,
    sections: &[Section],
) -> object::write::Result<Vec<u8>> {
    let (name, start, len) = function.unwrap_or_default();
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    // The writer takes two passes, which must go in the same order: lay out, then write.
    writer.reserve_file_header();
    writer.reserve_program_headers(1);
    let text_name = writer.add_section_name(b".text");
    let text = writer.reserve_section_index();
    let mut placed = Vec::new();
    for (name, contents) in sections {
        writer.reserve_section_index();
        placed.push((
            writer.add_section_name(name.as_bytes()),
            writer.reserve(contents.len() as u64, 8),
        ));
    }
    writer.reserve_null_symbol_index();
    let symbol_name = (!name.is_empty()).then(|| writer.add_string(name.as_bytes()));
    if function.is_some() {
        writer.reserve_symbol_index(Some(text));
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
    writer.write_program_header(&ProgramHeader {
        p_type: elf::PT_LOAD,
        p_flags: elf::PF_R | elf::PF_X,
        p_offset: 0,
        p_vaddr: start,
        p_paddr: start,
        p_filesz: 0,
        p_memsz: len + PADDING,
        p_align: 1,
    });
    for (_, contents) in sections {
        writer.write_align(8);
        writer.write(contents);
    }
    writer.write_null_symbol();
    if function.is_some() {
        writer.write_symbol(&Sym {
            section: Some(text.0),
            st_name: writer.string_offset(symbol_name),
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
            st_other: Default::default(),
            st_shndx: Default::default(),
            st_value: start,
            st_size: len,
        });
    }
    writer.write_strtab();
    writer.write_shstrtab();
    writer.write_null_section_header();
    writer.write_section_header(&SectionHeader {
        sh_name: writer.section_name_offset(Some(text_name)),
        sh_type: elf::SHT_NOBITS,
        sh_flags: elf::SHF_ALLOC | elf::SHF_EXECINSTR,
        sh_addr: start,
        sh_size: len + PADDING,
        sh_addralign: 1,
        ..SectionHeader::default()
    });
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
