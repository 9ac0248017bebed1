//! The carriers, by the numbers that the guest knows them by.

use std::sync::Arc;

use codecache::tools::Trace;
use parking_lot::Mutex;
use stackwalk::{Carrier, CarrierId, StackId};

/// The number of the carrier that runs `main`.
pub(crate) const MAIN: usize = 0;

#[derive(Clone, Copy)]
pub(crate) struct NumberedCarrier {
    pub(crate) number: usize,
    pub(crate) id: CarrierId,
    /// Its thread's own.
    pub(crate) stack: StackId,
}

pub(crate) struct Carriers {
    started: Mutex<Vec<NumberedCarrier>>,
    trace: Option<Arc<Trace>>,
}

impl Carriers {
    pub(crate) fn new(trace: Option<Arc<Trace>>) -> Self {
        Self { started: Mutex::default(), trace }
    }

    /// Each carrier calls this before it runs guest code.
    pub(crate) fn add(&self, number: usize, carrier: Carrier) {
        self.started.lock().push(NumberedCarrier {
            number,
            id: carrier.id(),
            stack: carrier.stack_id(),
        });
        if let Some(trace) = &self.trace {
            trace.name_carrier(carrier.id(), format!("carrier {number}"));
        }
    }

    pub(crate) fn list(&self) -> Vec<NumberedCarrier> {
        self.started.lock().clone()
    }
}
