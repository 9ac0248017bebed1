//! The stretches in which a walk keeps a carrier from its own work.

use crate::id::CarrierId;
use std::time::{Duration, Instant};

/// One stretch in which a walk kept a carrier from its own work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pause {
    /// Who was kept.
    pub carrier: CarrierId,
    /// By what.
    pub kind: PauseKind,
    /// From when.
    pub began: Instant,
    /// For how long.
    pub duration: Duration,
}

impl Pause {
    /// A pause that `began` then and ends now.
    pub fn since(began: Instant, carrier: CarrierId, kind: PauseKind) -> Self {
        Self { carrier, kind, began, duration: began.elapsed() }
    }
}

/// What kept a carrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PauseKind {
    /// It reported its own stacks.
    Handshake,
    /// The world was stopped.
    Stop,
    /// It reported a stack before mounting it.
    Barrier,
    /// It waited for a walker to finish reading one of its stacks.
    Claim,
    /// A signal suspended it.
    Interrupt,
    /// It waited for a cycle to make room for new code.
    Space,
    /// It [left its core](crate::WalkOptions::make_way_after) to the walk.
    Courtesy,
}
