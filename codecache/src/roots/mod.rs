//! For a runtime with a garbage collector: roots on stacks, references from code, and references to code.
//!
//! | to | use |
//! | --- | --- |
//! | scan the stacks | a [`Collector`] of the cache's [registry](crate::CodeCache::registry) |
//! | make that precise | [`Region::stack_map`](crate::Region::stack_map) and [`CodeCache::stack_maps`](crate::CodeCache::stack_maps) |
//! | free code in the same walk | [`CodeCache::reclaim_during`](crate::CodeCache::reclaim_during) |
//! | trace the references in code | [`Region::heap_word`](crate::Region::heap_word) and [`CodeCache::heap_words`](crate::CodeCache::heap_words) |
//! | keep code that the heap refers to | [`Config::code_roots`](crate::Config::code_roots) and [`CodeCache::note_stored`](crate::CodeCache::note_stored) |
//!
//! `docs/roots.md` is the manual.

mod maps;
mod words;

pub use crate::config::CodeRoots;
pub(crate) use maps::stack_maps;
pub use stackwalk::roots::*;
pub(crate) use words::heap_words;
