//! Small cells for task records and stack copies.
//!
//! The global allocator would take a million of these from whichever arena belongs to the thread at
//! hand, grow it a page at a time, and keep it afterwards. Here all carriers share the blocks, each
//! takes cells in batches through a [`Magazine`], and empty blocks go back to the system.
//!
//! A slab writes only to a free cell's first word, and its memory stays mapped until it is dropped.
//! So in a slab with one cell size, the rest of any cell may be read at any time: it holds what its
//! last user left, or zeros.

use std::collections::BTreeSet;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use stackwalk::sync::plain::Mutex;

use crate::error::{Error, Result};
use crate::sys::{Chunk, GRANULE, release_pages};

const BLOCK: usize = GRANULE;
/// The part of a block that its [`BlockHeader`] keeps from the cells: one cache line.
const HEADER: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
const CHUNK: usize = 8 * HUGE_PAGE;
/// The most cells that move between a magazine and its slab at once.
pub(crate) const BATCH: usize = 32;

/// An allowance of bytes that several slabs share. Only a count, so it orders nothing.
pub(crate) struct Budget {
    limit: usize,
    spent: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, spent: AtomicUsize::new(0) })
    }

    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        let within_limit = |spent: usize| spent.checked_add(bytes).filter(|&sum| sum <= self.limit);
        let outcome = self.spent.try_update(Relaxed, Relaxed, within_limit);
        outcome.map(drop).map_err(|_| Error::MemoryLimit { limit: self.limit })
    }

    pub(crate) fn refund(&self, bytes: usize) {
        self.spent.fetch_sub(bytes, Relaxed);
    }
}

/// The address of a block, a multiple of [`BLOCK`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Block(usize);

/// The start of a block in use. The slab's lock guards it.
struct BlockHeader {
    /// Cells that were given back, linked through their first word.
    free: Option<NonNull<u8>>,
    /// The offset from which no cell has been handed out yet.
    frontier: usize,
    lent: usize,
}

impl Block {
    fn holding(cell: NonNull<u8>) -> Self {
        Self(cell.addr().get() & !(BLOCK - 1))
    }

    fn at(self, offset: usize) -> NonNull<u8> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.0 + offset)).expect("blocks are mapped")
    }

    fn header(self) -> NonNull<BlockHeader> {
        self.at(0).cast()
    }
}

impl BlockHeader {
    fn is_full(&self, cell_size: usize) -> bool {
        self.free.is_none() && self.frontier + cell_size > BLOCK
    }
}

#[derive(Default)]
struct Blocks {
    chunks: Vec<Chunk>,
    in_use: BTreeSet<Block>,
    /// The blocks in use that have room, by cell size. Filling the lowest lets the others drain.
    partial: BTreeSet<(usize, Block)>,
    /// Unused, but still backed by pages.
    empty: BTreeSet<Block>,
    unbacked: BTreeSet<Block>,
    cells_lent: usize,
}

impl Blocks {
    fn open(&mut self, cell_size: usize) -> Result<Block> {
        if self.empty.is_empty() && self.unbacked.is_empty() {
            self.map_chunk()?;
        }
        let block = self.empty.pop_first().or_else(|| self.unbacked.pop_first());
        let block = block.expect("a chunk has blocks");
        // SAFETY: the block is mapped and unused.
        unsafe { block.header().write(BlockHeader { free: None, frontier: HEADER, lent: 0 }) };
        self.in_use.insert(block);
        self.partial.insert((cell_size, block));
        Ok(block)
    }

    fn map_chunk(&mut self) -> Result<()> {
        let chunk = Chunk::map(CHUNK + HUGE_PAGE)?;
        let start = chunk.start().next_multiple_of(HUGE_PAGE);
        // Page faults are most of the cost of a million tasks, but a small program should stay small.
        let small_pages = if self.chunks.is_empty() { HUGE_PAGE } else { 0 };
        chunk.prefer_huge_pages(start + small_pages..start + CHUNK);
        self.unbacked.extend((start..start + CHUNK).step_by(BLOCK).map(Block));
        self.chunks.push(chunk);
        Ok(())
    }
}

/// The shared store behind the magazines.
pub(crate) struct Slab {
    blocks: Mutex<Blocks>,
    budget: Arc<Budget>,
}

impl Slab {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        Self { blocks: Mutex::default(), budget }
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The cells in use or in a magazine.
    pub(crate) fn cells_lent(&self) -> usize {
        self.blocks.lock().cells_lent
    }

    /// Every cell that is in use now, among others that are not. All must have this size.
    pub(crate) fn cells(&self, cell_size: usize) -> impl Iterator<Item = NonNull<u8>> {
        let blocks: Vec<Block> = self.blocks.lock().in_use.iter().copied().collect();
        blocks.into_iter().flat_map(move |block| {
            (HEADER..=BLOCK - cell_size).step_by(cell_size).map(move |offset| block.at(offset))
        })
    }

    /// Gives the pages of the empty blocks back to the system.
    pub(crate) fn trim(&self) {
        // One huge page's worth per turn of the lock, so that no carrier waits long.
        loop {
            let mut blocks = self.blocks.lock();
            let Some(&Block(start)) = blocks.empty.first() else { return };
            let mut end = start;
            while blocks.empty.remove(&Block(end)) {
                blocks.unbacked.insert(Block(end));
                end += BLOCK;
                if end.is_multiple_of(HUGE_PAGE) {
                    break;
                }
            }
            // SAFETY: the blocks have no cell in use, and the lock keeps it so.
            unsafe { release_pages(start..end) };
        }
    }

    /// Adds between one and `count` cells to `cells`.
    fn lend(&self, cell_size: usize, count: usize, cells: &mut Vec<NonNull<u8>>) -> Result<()> {
        let mut blocks = self.blocks.lock();
        let block = match blocks.partial.range((cell_size, Block(0))..).next() {
            Some(&(size, block)) if size == cell_size => block,
            _ => {
                self.budget.spend(BLOCK)?;
                blocks.open(cell_size).inspect_err(|_| self.budget.refund(BLOCK))?
            }
        };
        // SAFETY: the block is in use, and we hold the lock.
        let header = unsafe { block.header().as_mut() };
        for _ in 0..count {
            if let Some(cell) = header.free {
                // SAFETY: `take_back` wrote the link.
                header.free = unsafe { cell.cast().read() };
                cells.push(cell);
            } else {
                cells.push(block.at(header.frontier));
                header.frontier += cell_size;
            }
            header.lent += 1;
            blocks.cells_lent += 1;
            if header.is_full(cell_size) {
                blocks.partial.remove(&(cell_size, block));
                break;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The cells came from this slab with this size, and nobody uses them.
    unsafe fn take_back(&self, cell_size: usize, cells: impl Iterator<Item = NonNull<u8>>) {
        let mut blocks = self.blocks.lock();
        for cell in cells {
            let block = Block::holding(cell);
            // SAFETY: the block is in use, for it lent this cell, and we hold the lock.
            let header = unsafe { block.header().as_mut() };
            if header.is_full(cell_size) {
                blocks.partial.insert((cell_size, block));
            }
            // SAFETY: the cell is ours again.
            unsafe { cell.cast().write(header.free.replace(cell)) };
            header.lent -= 1;
            blocks.cells_lent -= 1;
            if header.lent == 0 {
                blocks.partial.remove(&(cell_size, block));
                blocks.in_use.remove(&block);
                blocks.empty.insert(block);
                self.budget.refund(BLOCK);
            }
        }
    }
}

/// One thread's spare cells of one size: fewer than two batches. It serves one slab for life.
pub(crate) struct Magazine {
    cells: Vec<NonNull<u8>>,
    cell_size: usize,
    batch: usize,
}

// SAFETY: the cells are unused memory, which belongs to no thread.
unsafe impl Send for Magazine {}

impl Magazine {
    /// Cells are aligned to the largest power of two, up to 64, that divides `cell_size`.
    pub(crate) fn new(cell_size: usize) -> Self {
        assert!(cell_size.is_multiple_of(size_of::<usize>()), "a free cell holds a link");
        Self { cells: Vec::new(), cell_size, batch: (BLOCK / 4 / cell_size).clamp(1, BATCH) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self, slab: &Slab) -> Result<NonNull<u8>> {
        if self.cells.is_empty() {
            self.refill(slab)?;
        }
        Ok(self.cells.pop().expect("the slab lent a cell"))
    }

    #[cold]
    fn refill(&mut self, slab: &Slab) -> Result<()> {
        slab.lend(self.cell_size, self.batch, &mut self.cells)?;
        // Fresh cells then go out in the order of their addresses, which the processor prefetches.
        self.cells.reverse();
        Ok(())
    }

    /// # Safety
    /// The cell came from `slab` with this magazine's size, and nobody uses it any more.
    #[inline]
    pub(crate) unsafe fn give(&mut self, slab: &Slab, cell: NonNull<u8>) {
        self.cells.push(cell);
        if self.cells.len() == 2 * self.batch {
            // SAFETY: every cell here is an unused one of `slab`. The oldest are the coldest.
            unsafe { slab.take_back(self.cell_size, self.cells.drain(..self.batch)) };
        }
    }

    pub(crate) fn flush(&mut self, slab: &Slab) {
        if !self.cells.is_empty() {
            // SAFETY: the cells are spare ones of the one slab that this magazine serves.
            unsafe { slab.take_back(self.cell_size, self.cells.drain(..)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_never_overlap_and_all_blocks_come_back() {
        let slab = Slab::new(Budget::new(usize::MAX));
        let mut magazines = [32, 416, 4096].map(Magazine::new);
        let mut random = fastrand::Rng::with_seed(7);
        let mut live: Vec<(usize, &mut [u8], u8)> = Vec::new();
        for step in 0..40_000 {
            if step < 20_000 && (live.is_empty() || random.u8(..3) > 0) {
                let (class, mark) = (random.usize(..magazines.len()), random.u8(..));
                let cell = magazines[class].take(&slab).unwrap();
                let cell = NonNull::slice_from_raw_parts(cell, magazines[class].cell_size);
                // SAFETY: the cell is ours, if the slab is right.
                let bytes = unsafe { &mut *cell.as_ptr() };
                bytes.fill(mark);
                live.push((class, bytes, mark));
            } else if !live.is_empty() {
                let (class, bytes, mark) = live.swap_remove(random.usize(..live.len()));
                assert_eq!(bytes, vec![mark; bytes.len()]);
                // SAFETY: it came from this magazine.
                unsafe { magazines[class].give(&slab, NonNull::from(bytes).cast()) };
            }
            if step % 1000 == 0 {
                slab.trim();
            }
        }
        magazines.iter_mut().for_each(|magazine| magazine.flush(&slab));
        assert_eq!(slab.cells_lent(), 0);
        assert_eq!(slab.cells(32).count(), 0);
        assert_eq!(slab.budget.spent.load(Relaxed), 0);
    }
}
