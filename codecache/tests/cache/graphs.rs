//! Random graphs of calls, which change between the slices of cycles, against a plain search.

use crate::support::*;
use codecache::{BodyId, CallSite, CodeAddr, CodeCache, Entry, Pin, Target};
use std::time::Duration;

/// What a call names: the body of this node, or its entry.
#[derive(Clone, Copy)]
enum Edge {
    Body(usize),
    Entry(usize),
}

/// One entry with its only body.
struct Node {
    body: BodyId,
    entry: Option<Entry<Constant>>,
    /// Whether its entry was dropped while it led there.
    is_last_of_its_entry: bool,
    pin: Option<Pin>,
    call: Option<Edge>,
    site: (CallSite, Option<Edge>),
    is_freed: Box<dyn Fn() -> bool>,
}

fn reachable(nodes: &[Node]) -> Vec<bool> {
    let is_root =
        |node: &Node| node.pin.is_some() || node.entry.as_ref().is_some_and(Entry::has_body);
    let mut pending = Vec::from_iter((0..nodes.len()).filter(|&n| is_root(&nodes[n])));
    let mut reached = vec![false; nodes.len()];
    while let Some(n) = pending.pop() {
        if !std::mem::replace(&mut reached[n], true) {
            pending.extend([nodes[n].call, nodes[n].site.1].into_iter().flatten().filter_map(
                |edge| match edge {
                    Edge::Body(callee) => Some(callee),
                    Edge::Entry(callee) => nodes[callee].is_last_of_its_entry.then_some(callee),
                },
            ));
        }
    }
    reached
}

fn new_node(cache: &CodeCache, nodes: &[Node], callee: Option<usize>, is_direct: bool) -> Node {
    let (mut region, site) = forwarding(cache, Target::Host(CodeAddr(1)));
    let call = callee.and_then(|n| match nodes[n].entry.as_ref().filter(|_| !is_direct) {
        Some(entry) => (!region.calls_through(entry).is_null()).then_some(Edge::Entry(n)),
        None => region.calls(nodes[n].body).ok().map(|_| Edge::Body(n)),
    });
    let (entry, is_freed) = (cache.entry(), Box::new(watch(&mut region)));
    // SAFETY: it is never called.
    let body = unsafe { cache.publish(&entry, region) }.unwrap();
    Node {
        body,
        entry: Some(entry),
        is_last_of_its_entry: false,
        pin: None,
        call,
        site: (site, None),
        is_freed,
    }
}

#[test]
fn slices_free_nothing_that_is_reachable_and_a_whole_cycle_frees_the_rest() {
    for seed in 0..30 {
        let (cache, mut random) = (cache(), fastrand::Rng::with_seed(seed));
        let mut nodes = vec![new_node(&cache, &[], None, true)];
        for _ in 0..1000 {
            let [a, b] =
                [(); 2].map(|()| random.usize(nodes.len().saturating_sub(60)..nodes.len()));
            match random.u8(..16) {
                0..3 => nodes.push(new_node(&cache, &nodes, Some(b), random.u8(..4) > 0)),
                3..8 => {
                    let (target, edge) =
                        match nodes[b].entry.as_ref().filter(|_| random.u8(..4) == 0) {
                            Some(entry) => (Target::from(entry), Edge::Entry(b)),
                            None => (nodes[b].body.into(), Edge::Body(b)),
                        };
                    // SAFETY: it is never called.
                    if unsafe { cache.patches().point(nodes[a].site.0, target).apply() }.is_ok() {
                        nodes[a].site.1 = Some(edge);
                    }
                }
                8..12 => _ = cache.retire(nodes[a].body),
                12 => {
                    nodes[a].is_last_of_its_entry |=
                        nodes[a].entry.take().is_some_and(|it| it.has_body())
                }
                13 => nodes[a].pin = cache.pin(nodes[a].body).ok().filter(|_| random.bool()),
                _ => _ = cache.advance(Duration::ZERO).unwrap(),
            }
            let mut both = nodes.iter().zip(reachable(&nodes));
            assert!(!both.any(|(node, is_reached)| is_reached && (node.is_freed)()), "seed {seed}");
        }
        cache.reclaim().unwrap();
        assert_eq!(
            Vec::from_iter(nodes.iter().map(|it| !(it.is_freed)())),
            reachable(&nodes),
            "seed {seed}"
        );
    }
}
