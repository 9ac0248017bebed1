//! How a frame of an invalidated body goes on in the interpreter.
//!
//! The compiled frame stays where it is, and an interpreted one replaces it in walks.

use std::slice;

use codecache::cranelift::Deoptimised;

use super::{Guest, interpreter};
use crate::program::{DefinitionId, FunctionId, Slot};

/// What the interpreter does once a call has returned.
///
/// The call's description has the value of each of `variables`, then the address of the other slots, and then the [`Guest`].
pub(crate) struct Point {
    /// The operation to go on with.
    pub(crate) next: usize,
    pub(crate) result: Option<Slot>,
    /// Those that may yet be read.
    pub(crate) variables: Box<[Slot]>,
}

/// The points of one body, by site.
pub(crate) struct Resumptions {
    pub(crate) function: FunctionId,
    pub(crate) source: DefinitionId,
    /// How many slots are variables. The others are always in the frame.
    pub(crate) variables: usize,
    pub(crate) points: Vec<Point>,
}

impl Resumptions {
    /// Gives the value of the whole call.
    ///
    /// # Safety
    ///
    /// `frame` is of the body that has these points.
    pub(crate) unsafe fn resume(&self, frame: &Deoptimised<'_>) -> i64 {
        let point = &self.points[frame.site() as usize];
        let [others, guest] = [0, 1].map(|index| frame.value(point.variables.len() + index));
        // SAFETY: the description is as `Point` says, and the body's pads show its revision to a reload.
        let (guest, definition, others) = unsafe {
            let definition = self.source.get();
            let others =
                slice::from_raw_parts(others as *const i64, definition.slots - self.variables);
            (&*(guest as *const Guest), definition, others)
        };
        interpreter::run_from(guest, self.function, definition, |slots| {
            slots[self.variables..definition.slots].copy_from_slice(others);
            for (slot, value) in point.variables.iter().zip(frame.values()) {
                slots[slot.index()] = value.cast_signed();
            }
            point.result.inspect(|slot| slots[slot.index()] = frame.result(0).cast_signed());
            point.next
        })
    }
}
