//! Benchmarks beside Go, HotSpot, BEAM and AsmJit.
