//! Leaves reserved address space out of a core dump.
//!
//! The kernel dumps a mapping whole once any of it is written, and marking a part splits it. Stacks
//! share one mapping and grow without telling us, so the parts can be chosen only at the crash.
//!
//! Marking them in advance would cost each stack two mappings.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::{io, ptr};

use stackwalk::internal::undisturbed;

/// Kept below each touched page, for a thread that goes deeper before the dump begins.
const MARGIN: usize = 32 << 10;
/// A shorter gap is not worth two more mappings.
const LEAST_GAP: usize = 128 << 10;
/// Leaves the other threads some of the default `vm.max_map_count` meanwhile.
const MOST_GAPS: usize = 30_000;

/// Too large for a signal stack.
struct Buffers {
    text: [u8; 4096],
    pages: [[u8; 8]; 4096],
}

/// Only ever tried, so nobody waits for it.
static BUFFERS: Mutex<Buffers> = Mutex::new(Buffers { text: [0; _], pages: [[0; _]; _] });

pub(in crate::sys) fn trim_core_dump() {
    if let Ok(mut buffers) = BUFFERS.try_lock() {
        // What was left out before a failure stays out, and the rest is dumped.
        _ = undisturbed(|| trim(&mut buffers));
    }
}

fn trim(Buffers { text, pages }: &mut Buffers) -> io::Result<()> {
    // Those of `/proc/self` are empty once the main thread has exited.
    let mut maps = File::open("/proc/thread-self/maps")?;
    let pagemap = File::open("/proc/thread-self/pagemap")?;
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut gaps = Gaps { pagemap, pages, page, left: MOST_GAPS };
    let (mut line, mut len, mut done) = ([0; 96], 0, 0);
    while let read @ 1.. = maps.read(text)? {
        for &byte in &text[..read] {
            if byte == b'\n' {
                // The list may go on with the pieces of a mapping that has just been split.
                if let Some(mapping) = private_memory(&line[..len]).filter(|it| it.end > done) {
                    gaps.exclude_within(mapping.start.max(done)..mapping.end)?;
                    done = mapping.end;
                }
                len = 0;
            } else if let Some(place) = line.get_mut(len) {
                *place = byte;
                len += 1;
            }
        }
    }
    Ok(())
}

/// The addresses in a line of `/proc/self/maps`, if they are private, writable and of no file.
fn private_memory(line: &[u8]) -> Option<Range<usize>> {
    let mut fields = line.utf8_chunks().next()?.valid().split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (access, inode) = (fields.next()?, fields.nth(2)?);
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    (access == "rw-p" && inode == "0").then_some(address(start)?..address(end)?)
}

struct Gaps<'a> {
    pagemap: File,
    pages: &'a mut [[u8; 8]],
    page: usize,
    left: usize,
}

impl Gaps<'_> {
    fn exclude_within(&mut self, mapping: Range<usize>) -> io::Result<()> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        /// A guard page counts as swapped too.
        const GUARD: u64 = 1 << 58;

        let (mut untouched_from, mut at) = (mapping.start, mapping.start);
        while at < mapping.end {
            let count = self.pages.len().min((mapping.end - at) / self.page);
            let entries = self.pages[..count].as_flattened_mut();
            self.pagemap.read_exact_at(entries, (at / self.page * 8) as u64)?;
            let mut index = 0;
            while index < count {
                // Most of the space is empty, and one comparison passes over much of it.
                static EMPTY: [[u8; 8]; 128] = [[0; _]; _];
                if index % EMPTY.len() == 0 && self.pages[index..count].starts_with(&EMPTY) {
                    index += EMPTY.len();
                    continue;
                }
                let entry = u64::from_ne_bytes(self.pages[index]);
                if entry & PRESENT_OR_SWAPPED != 0 && entry & GUARD == 0 {
                    let touched = at + index * self.page;
                    self.exclude(untouched_from..touched.saturating_sub(MARGIN.max(self.page)))?;
                    untouched_from = touched + self.page;
                }
                index += 1;
            }
            at += count * self.page;
        }
        self.exclude(untouched_from..mapping.end)
    }

    fn exclude(&mut self, gap: Range<usize>) -> io::Result<()> {
        if gap.len() < LEAST_GAP {
            return Ok(());
        }
        self.left = self.left.checked_sub(1).ok_or(io::ErrorKind::QuotaExceeded)?;
        let start = ptr::without_provenance_mut(gap.start);
        // SAFETY: the advice changes no memory. It is refused if another thread has unmapped the gap.
        unsafe { libc::madvise(start, gap.len(), libc::MADV_DONTDUMP) };
        Ok(())
    }
}
