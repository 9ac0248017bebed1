//! A generational copying collector for immutable lists.
//!
//! A cell is born in the nursery, is copied within it once, and then goes to the old space. A tail is never younger
//! than its cell, so no old cell points into the nursery.

use codecache::roots::{Collector, Revisit, Scan, ScanOptions};
use codecache::stackwalk::blocking;
use codecache::{CodeCache, Error};
use std::ops::Range;

/// The address of a cell, or zero for the empty list.
pub(crate) type List = usize;

/// What is left in a space that has been emptied. Compiled code reads this layout.
#[derive(Clone, Copy)]
#[repr(C)]
struct Cell {
    head: i64,
    tail: List,
}

const POISON: Cell = Cell { head: -1 << 40, tail: 0 };
/// The head of a cell whose tail says where it has gone.
const MOVED: i64 = i64::MIN;

struct Space {
    cells: Vec<Cell>,
    used: usize,
}

impl Space {
    fn new(cells: usize) -> Self {
        Self { cells: vec![POISON; cells], used: 0 }
    }

    fn range(&self) -> Range<usize> {
        let start = self.cells.as_ptr().expose_provenance();
        start..start + size_of_val(&*self.cells)
    }

    fn index_of(&self, list: List) -> Option<usize> {
        self.range().contains(&list).then(|| (list - self.range().start) / size_of::<Cell>())
    }

    fn push(&mut self, cell: Cell) -> List {
        self.cells[self.used] = cell;
        self.used += 1;
        self.range().start + (self.used - 1) * size_of::<Cell>()
    }

    fn poison(&mut self) {
        self.cells[..std::mem::take(&mut self.used)].fill(POISON);
    }
}

/// The space in use, and the empty one that it is copied to.
struct Generation {
    from: Space,
    to: Space,
}

impl Generation {
    fn new(cells: usize) -> Self {
        Self { from: Space::new(cells), to: Space::new(cells) }
    }

    fn flip(&mut self) {
        self.from.poison();
        std::mem::swap(&mut self.from, &mut self.to);
    }
}

pub(crate) struct Heap {
    cache: CodeCache,
    collector: Collector,
    nursery: Generation,
    old: Generation,
    /// How many of the nursery's first cells have survived a collection.
    aged: usize,
    /// How many stacks each young collection has read.
    pub(crate) stacks_read: Vec<usize>,
}

impl Heap {
    pub(crate) fn new(cache: &CodeCache, young_cells: usize, old_cells: usize) -> Self {
        Self {
            cache: cache.clone(),
            collector: Collector::new(cache.registry()),
            nursery: Generation::new(young_cells),
            old: Generation::new(old_cells),
            aged: 0,
            stacks_read: Vec::new(),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.nursery.from.used == self.nursery.from.cells.len()
    }

    pub(crate) fn cons(&mut self, head: i64, tail: List) -> List {
        self.nursery.from.push(Cell { head, tail })
    }

    /// A list of one cell, which only a full collection moves.
    pub(crate) fn constant(&mut self, head: i64) -> List {
        self.old.from.push(Cell { head, tail: 0 })
    }

    pub(crate) fn sum(&self, mut list: List) -> i64 {
        let mut total = 0;
        while list != 0 {
            let mut spaces = [&self.nursery.from, &self.old.from].into_iter();
            let cell = spaces.find_map(|space| Some(space.cells[space.index_of(list)?]));
            let Cell { head, tail } = cell.expect("every reference has followed its cell");
            (total, list) = (total + head, tail);
        }
        total
    }

    fn options(&self, heap: Vec<Range<usize>>) -> Result<ScanOptions, Error> {
        let mut options = ScanOptions::precise([self.cache.stack_maps()?]);
        (options.heap, options.stop) = (heap, true);
        Ok(options)
    }

    /// Empties the nursery. It reads only the stacks that have run, or still pointed there last time.
    pub(crate) fn collect_young(&mut self) -> Result<(), Error> {
        let options = self.options(vec![self.nursery.from.range()])?;
        let stacks = blocking(|| {
            let scan = self.collector.scan(&options)?;
            Ok::<_, Error>(self.move_roots(&scan, false))
        })?;
        self.stacks_read.push(stacks);
        self.nursery.flip();
        self.aged = self.nursery.from.used;
        Ok(())
    }

    /// Moves every live cell, and frees dead code in the same walk. Says how many bodies that was.
    pub(crate) fn collect_all(&mut self) -> Result<usize, Error> {
        let mut options = self.options(vec![self.nursery.from.range(), self.old.from.range()])?;
        options.all = true;
        let (cache, collector) = (self.cache.clone(), self.collector.clone());
        let (moved, cycle) = cache.reclaim_during(&collector, &options, |scan| {
            self.move_roots(scan, true);
            let mut patches = cache.patches();
            for (word, list) in cache.heap_words()? {
                // SAFETY: it is the same list, and no code runs meanwhile.
                unsafe { patches.set(word, self.forward(list as List, true) as u64) };
            }
            patches.apply()
        })?;
        self.nursery.flip();
        self.old.flip();
        self.aged = 0;
        moved.map(|()| cycle.freed)
    }

    /// Says how many stacks it has read.
    fn move_roots(&mut self, scan: &Scan<'_>, is_full: bool) -> usize {
        let mut stacks = 0;
        scan.visit(|_, roots| {
            stacks += 1;
            let mut revisit = Revisit::IfItRuns;
            for root in roots {
                let moved = self.forward(root.value(), is_full);
                // SAFETY: the list is the same.
                unsafe { scan.set(root, moved) };
                if self.nursery.to.range().contains(&moved) {
                    revisit = Revisit::NextTime;
                }
            }
            revisit
        });
        stacks
    }

    /// Copies a list, unless that has been done or it is to stay, and says where it now is.
    fn forward(&mut self, list: List, is_full: bool) -> List {
        let (is_young, index) =
            match (self.nursery.from.index_of(list), self.old.from.index_of(list)) {
                (Some(index), _) => (true, index),
                (_, Some(index)) if is_full => (false, index),
                _ => return list,
            };
        let Cell { head, tail } = self.generation(is_young).from.cells[index];
        if head == MOVED {
            return tail;
        }
        let cell = Cell { head, tail: self.forward(tail, is_full) };
        let moved = match (is_full, index < self.aged) {
            (true, _) => self.old.to.push(cell),
            (false, true) => self.old.from.push(cell),
            (false, false) => self.nursery.to.push(cell),
        };
        self.generation(is_young).from.cells[index] = Cell { head: MOVED, tail: moved };
        moved
    }

    fn generation(&mut self, is_young: bool) -> &mut Generation {
        if is_young { &mut self.nursery } else { &mut self.old }
    }
}
