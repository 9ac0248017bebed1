//! The programs that run on the VM and on other runtimes alike.

use super::sum_below;
use crate::format::grouped;
use crate::job::{Job, Program};
use crate::peers::Peer;

/// The most that any of the runtimes takes for a parked task.
pub(super) const BYTES_PER_TASK: u64 = 3_200;

pub(super) const STOP_THE_WORLD: &str = "--reclaim stop-the-world";

#[rustfmt::skip]
pub(super) const GO: &Peer = &Peer {
    name: "Go",
    checks: &[&["go", "version"]],
    how_to_get: "put `go` on PATH (conda-forge: go-nocgo; Debian: golang)",
    build: &[&["go", "build", "-o", "{out}/peers", "peers.go"]],
    run: &["{out}/peers"],
};

#[rustfmt::skip]
pub(super) const HOTSPOT: &Peer = &Peer {
    name: "HotSpot",
    checks: &[&["java", "--version"], &["javac", "--release", "21", "--version"]],
    how_to_get: "put `java` and `javac` of JDK 21 or later on PATH (conda-forge: openjdk)",
    build: &[&["javac", "-d", "{out}", "Peers.java"]],
    run: &["java", "-cp", "{out}", "Peers"],
};

#[rustfmt::skip]
pub(super) const BEAM: &Peer = &Peer {
    name: "BEAM",
    checks: &[&[
        "erl", "-noshell", "-eval", "io:put_chars(erlang:system_info(system_version)), halt().",
    ]],
    how_to_get: "put `erl` and `erlc` on PATH (conda-forge or Debian: erlang)",
    build: &[&["erlc", "-o", "{out}", "peers.erl"]],
    run: &["erl", "+P", "4000000", "-noshell", "-pa", "{out}", "-run", "peers", "main"],
};

/// A job that the guest language and the peers both have, and the answer that all must give.
pub(super) struct Workload {
    pub(super) name: &'static str,
    pub(super) file: &'static str,
    pub(super) size: u64,
    pub(super) answer: u64,
}

impl Workload {
    pub(super) fn skynet(size: u64) -> Self {
        Self { name: "skynet", file: "examples/skynet.exu", size, answer: sum_below(size) }
    }

    pub(super) fn parked(size: u64) -> Self {
        let answer = sum_below(size) + 3 * size;
        Self { name: "parked", file: "examples/parked.exu", size, answer }
    }

    pub(super) fn fib(size: u64) -> Self {
        let (answer, _) = (0..size).fold((0, 1), |(this, next), _| (next, this + next));
        Self { name: "fib", file: "examples/fib.exu", size, answer }
    }

    pub(super) fn ours(&self) -> Job {
        Job::new(Program::Guest(self.file), self.size, Some(self.answer))
    }

    pub(super) fn on(&self, peer: &'static Peer) -> Job {
        Job::new(Program::Peer(peer), self.name, Some(self.answer)).with(self.size)
    }

    pub(super) fn title(&self) -> String {
        format!("{} {}", self.name, grouped(self.size))
    }
}
