//! A garbage collector's roots, from the same walk that finds code.
//!
//! A [`Collector`] remembers which stacks it has seen, so a [`Scan`] costs only what has run since. The scan
//! can stop the carriers or leave them running, and any number of threads can share it. `docs/collectors.md` is the manual.
//!
//! ```
//! use stackwalk::roots::{Collector, Revisit, ScanOptions};
//! use stackwalk::{Anchor, Registry, blocking};
//! use std::cell::Cell;
//!
//! let registry = Registry::new();
//! let collector = Collector::new(&registry);
//! let mut options = ScanOptions::precise([]);
//! (options.heap, options.stop) = (vec![0x1000..0x2000], true);
//!
//! registry.attach(|carrier| {
//!     let references = [Cell::new(0x1008), Cell::new(7)];
//!     let anchor = Anchor::roots(&references);
//!     // SAFETY: both lie on this stack until the pop.
//!     unsafe { carrier.anchors().push(&anchor) };
//!     let scanned = blocking(|| {
//!         let scan = collector.scan(&options)?;
//!         scan.visit(|_stack, roots| {
//!             // SAFETY: the object has been moved there.
//!             roots.iter().for_each(|root| unsafe { scan.set(root, root.value() + 0x1000) });
//!             Revisit::IfItRuns
//!         });
//!         Ok::<_, stackwalk::Error>(())
//!     });
//!     // SAFETY: it was pushed above.
//!     unsafe { carrier.anchors().pop(&anchor) };
//!     assert_eq!(references.map(Cell::into_inner), [0x2008, 7]);
//!     scanned
//! })??;
//! # Ok::<(), stackwalk::Error>(())
//! ```

mod again;
pub(crate) mod collector;
mod scan;

pub use crate::unwind::{MapSlot, Root, StackMaps};
pub use collector::{Collector, ScanOptions};
pub use scan::{Revisit, Scan};
