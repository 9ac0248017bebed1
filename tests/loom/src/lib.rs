//! Loom models of the shipped reclamation protocol.
