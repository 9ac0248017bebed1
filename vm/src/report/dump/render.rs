//! A [`Dump`] as text. Its length follows the size of the program, not the number of its tasks.

use std::fmt;

use super::{Activity, Dump, Group, Owner, RetiredBody};

/// Of the groups with one owner and activity, this many are shown with their frames.
const STACKS_SHOWN: usize = 3;
const BODIES_SHOWN: usize = 8;
/// A longer list ends in "and 7 others".
const ITEMS_NAMED: usize = 4;

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = |limit| if f.alternate() { usize::MAX } else { limit };
        let mut lines = Vec::new();
        for alike in self.groups.chunk_by(|a, b| (&a.owner, a.activity) == (&b.owner, b.activity)) {
            let (shown, rest) = alike.split_at(alike.len().min(limit(STACKS_SHOWN)));
            for group in shown {
                lines.push(sentence(std::slice::from_ref(group)));
                if group.approximate {
                    lines.push("  (interrupted: frames may be missing or stale)".to_owned());
                }
                if group.backtrace.calls().next().is_some() {
                    lines.push(format!("{:#}", group.backtrace));
                }
            }
            if !rest.is_empty() {
                let stacks = counted(rest.len(), "other stack", "other stacks");
                lines.push(format!("{}, with {stacks}", sentence(rest)));
            }
        }
        if !self.idle_carriers.is_empty() {
            let verb = if self.idle_carriers.len() == 1 { "is" } else { "are" };
            lines.push(format!("{} {verb} idle", numbered("carrier", &self.idle_carriers)));
        }
        self.describe_retired(&mut lines, limit(BODIES_SHOWN));
        f.write_str(&lines.join("\n"))
    }
}

impl Dump {
    fn describe_retired(&self, lines: &mut Vec<String>, limit: usize) {
        let total = |bodies: &[&RetiredBody]| {
            let bytes: usize = bodies.iter().map(|body| body.bytes).sum();
            format!("{} ({bytes} bytes)", counted(bodies.len(), "retired body", "retired bodies"))
        };
        let (unheld, held): (Vec<_>, Vec<_>) =
            self.retired.iter().partition(|body| body.holders.is_empty());
        if held.is_empty() {
            lines.push("no retired body is held".to_owned());
        } else {
            lines.push(format!("{} still held:", total(&held)));
        }
        for RetiredBody { function, version, holders, .. } in held.iter().take(limit) {
            let groups: Vec<_> = holders.iter().map(|&index| &self.groups[index]).collect();
            let owners = groups.chunk_by(|a, b| a.owner == b.owner);
            let owners =
                owners.map(|same| subject(&same[0].owner, same.iter().map(|it| it.count).sum()));
            let owners = list(&Vec::from_iter(owners));
            lines.push(format!("  `{function}` version {version}, by {owners}"));
        }
        if held.len() > limit {
            lines.push(format!("  ... {} more", held.len() - limit));
        }
        if !unheld.is_empty() {
            lines.push(format!("{} held by nothing, for the next cycle to free", total(&unheld)));
        }
    }
}

/// Who `groups` are and what they do. They share an owner and an activity.
fn sentence(groups: &[Group]) -> String {
    let Group { owner, activity, .. } = &groups[0];
    let count = groups.iter().map(|group| group.count).sum();
    let mut places: Vec<_> = groups.iter().flat_map(|group| &group.places).copied().collect();
    places.sort_unstable();
    places.dedup();
    let (one, many, place) = match activity {
        Activity::Running => ("runs on", "run on", Some("carrier")),
        Activity::Blocking => ("blocks", "block", Some("carrier")),
        Activity::Runnable => ("is ready to run", "are ready to run", None),
        Activity::Sending => ("waits to send on", "wait to send on", Some("channel")),
        Activity::Receiving => ("waits to receive from", "wait to receive from", Some("channel")),
        Activity::Sleeping => ("sleeps", "sleep", None),
        Activity::Suspended => ("is suspended", "are suspended", None),
        Activity::Unstarted => ("has not started", "have not started", None),
    };
    let place = place.map(|noun| format!(" {}", numbered(noun, &places))).unwrap_or_default();
    format!("{} {}{place}", subject(owner, count), if count == 1 { one } else { many })
}

fn subject(owner: &Owner, count: usize) -> String {
    match owner {
        Owner::Main => "main".to_owned(),
        Owner::Task(function) => format!("{} of `{function}`", counted(count, "task", "tasks")),
        Owner::Continuation => counted(count, "continuation", "continuations"),
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn numbered(noun: &str, numbers: &[usize]) -> String {
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, list(numbers))
}

/// "a, b and c".
pub(crate) fn list(items: &[impl ToString]) -> String {
    let named = if items.len() > ITEMS_NAMED { ITEMS_NAMED - 1 } else { items.len() };
    let mut words: Vec<_> = items[..named].iter().map(ToString::to_string).collect();
    if named < items.len() {
        words.push(format!("{} others", items.len() - named));
    }
    match words.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => words.concat(),
    }
}
