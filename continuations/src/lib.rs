//! Walkable continuations on guarded stacks, with a work-stealing scheduler, channels and timers.
