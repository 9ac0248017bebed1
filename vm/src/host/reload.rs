//! Live reload: a running program takes its functions from a new text of its source.
//!
//! The new text is checked and compared with the old while the program runs. Then all the changes
//! are made in one brief stop, so that new code never calls old.
//!
//! No call can reach a replaced definition, and each frame shows the [`Revision`] that it runs, so
//! the walk that cycles use finds which ones have been left for good. They cannot be attached to
//! bodies instead: an interpreted frame holds a definition but no body, and a summary lists only
//! bodies. Besides, they must go even where the cache runs no cycles.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use parking_lot::Mutex;
use stackwalk::{Frame, WalkOptions};

use crate::front::Program;
use crate::limits;
use crate::program::{Definition, DefinitionId, FunctionId, Functions, Marker, Revision, Tag};
use crate::report::{Error, list};
use crate::runtime::{Code, Machine};

/// What [`Vm::reload`](crate::Vm::reload) did, by the names of functions. It displays as one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reload {
    /// Their code has changed.
    pub redefined: Vec<Arc<str>>,
    /// They are new.
    pub added: Vec<Arc<str>>,
    /// They do the same as before, on other lines.
    pub moved: Vec<Arc<str>>,
    /// They have gone from the source. Old frames and handles can still call them.
    pub deleted: Vec<Arc<str>>,
}

impl fmt::Display for Reload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { redefined, added, moved, deleted } = self;
        let kinds =
            [("redefined", redefined), ("added", added), ("deleted", deleted), ("moved", moved)];
        let clause = |(verb, names): &(&str, &Vec<Arc<str>>)| {
            let names: Vec<_> = names.iter().map(|name| format!("`{name}`")).collect();
            (!names.is_empty()).then(|| format!("{verb} {}", list(&names)))
        };
        let clauses: Vec<_> = kinds.iter().filter_map(clause).collect();
        f.write_str(&if clauses.is_empty() { "nothing changed".into() } else { clauses.join("; ") })
    }
}

#[derive(Default)]
pub(super) struct Reloads {
    /// This is the reload lock, which is taken before the compiler's.
    superseded: Mutex<Superseded>,
    any: AtomicBool,
}

/// The definitions that reloads have replaced, and that frames may still be running.
type Superseded = Vec<(Revision, DefinitionId)>;

/// What a reload is about to do.
#[derive(Default)]
struct Plan {
    report: Reload,
    additions: Vec<Definition>,
    replacements: Vec<(FunctionId, Definition)>,
    /// Those of the replacements that change the code, and not only its lines.
    edited: HashSet<FunctionId>,
    /// Whether each function that exists already is in the new text.
    present: Vec<bool>,
}

impl Reloads {
    pub(super) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(super) fn reload(&self, machine: &Machine, program: Program) -> Result<Reload, Error> {
        let code = &machine.code;
        machine.inspect(|options| {
            // Held throughout: only a reload replaces or frees a definition.
            let mut superseded = self.superseded.lock();
            let revision = unused_revision(&code.functions, &superseded);
            let mut plan = plan(&code.functions, program, revision)?;
            let report = mem::take(&mut plan.report);
            let apply = |_: &mut _| apply(code, plan, &mut superseded);
            code.with_compiler(|_| code.cache.registry().stop_the_world(options, apply))
                .map_err(Error::system)?;
            // Relaxed: the flag guards no data.
            self.any.store(true, Relaxed);
            free_unused(code, &mut superseded, options);
            Ok(report)
        })
    }
}

/// With none left, sharing one is safe: it only keeps bytecode for longer.
fn unused_revision(functions: &Functions, superseded: &Superseded) -> Revision {
    // SAFETY: only a reload frees a definition, and this one holds the reload lock.
    let written = functions.iter().map(|it| unsafe { it.written().get() }.revision);
    let used: HashSet<_> = written.chain(superseded.iter().map(|&(it, _)| it)).collect();
    (0..Revision::COUNT as u16).map(Revision).find(|it| !used.contains(it)).unwrap_or_default()
}

/// Changes nothing.
fn plan(functions: &Functions, program: Program, revision: Revision) -> Result<Plan, Error> {
    let mut plan = Plan { present: vec![false; functions.len()], ..Plan::default() };
    for (id, mut new) in functions.link(program.definitions) {
        new.revision = revision;
        let name = new.name.clone();
        let Some(present) = plan.present.get_mut(id.0 as usize) else {
            plan.report.added.push(name);
            plan.additions.push(new);
            continue;
        };
        *present = true;
        let function = functions.get(id);
        if new.arity != function.arity {
            return Err(Error::Arity { function: name, old: function.arity, new: new.arity });
        }
        // SAFETY: only a reload frees a definition, and this one holds the reload lock.
        let old = unsafe { function.written().get() };
        let is_edited = (&old.ops, &old.templates) != (&new.ops, &new.templates);
        let is_moved = (old.first_line, &old.lines) != (new.first_line, &new.lines);
        if function.is_deleted() {
            plan.report.added.push(name);
        } else if is_edited {
            plan.report.redefined.push(name);
        } else if is_moved {
            plan.report.moved.push(name);
        }
        plan.edited.extend(is_edited.then_some(id));
        plan.replacements.extend((is_edited || is_moved).then_some((id, new)));
    }

    let (value, most) = (functions.len() + plan.additions.len(), limits::FUNCTIONS);
    if value > most {
        let setting = "the number of functions, with those deleted,";
        return Err(Error::OutOfRange { setting, value, least: 1, most });
    }
    let gone = functions.iter().filter(|it| !plan.present[it.id.0 as usize]);
    plan.report.deleted = gone.filter(|it| !it.is_deleted()).map(|it| it.name.clone()).collect();
    Ok(plan)
}

/// The caller holds the reload lock and the compiler's.
fn apply(code: &Code, plan: Plan, superseded: &mut Superseded) {
    let functions = &code.functions;
    plan.additions.into_iter().for_each(|definition| code.add(definition));
    let mut successors = HashMap::new();
    for (id, definition) in plan.replacements {
        let (old, new) = functions.rewrite(functions.get(id), definition);
        // SAFETY: we hold the reload lock, and it is not yet listed to be freed.
        superseded.push((unsafe { old.get() }.revision, old));
        successors.insert(old, new);
    }
    for (function, present) in functions.iter().zip(plan.present) {
        function.set_deleted(!present);
        // One that `redefine` gave another's source follows that source, until it is edited itself.
        let edited = plan.edited.contains(&function.id).then(|| function.written());
        if let Some(new) = edited.or(successors.get(&function.current()).copied()) {
            function.set_source(new);
            function.entry.retire();
        }
    }
}

/// If the walk cannot be exact, the next reload tries again.
fn free_unused(code: &Code, superseded: &mut Superseded, options: &WalkOptions) {
    if superseded.is_empty() {
        return;
    }
    let (mut in_use, mut exact) = (vec![false; Revision::COUNT], true);
    let walked = code.cache.registry().walk_all_stack_frames(options, |stack, frames| {
        exact &= !stack.interrupted;
        for revision in frames.iter().filter_map(|&frame| revision_of(code, frame)) {
            in_use[revision.index()] = true;
        }
        ControlFlow::Continue(())
    });
    if walked.is_ok() && exact {
        for (_, source) in superseded.extract_if(.., |(it, _)| !in_use[it.index()]) {
            // SAFETY: no function has had it since before the walk. Every carrier has passed a
            // safepoint since, so only a frame could still be using it, and none is.
            unsafe { code.functions.free(source) };
        }
    }
}

fn revision_of(code: &Code, frame: Frame) -> Option<Revision> {
    match frame {
        Frame::Marker(word) => Some(Marker::decode(word).1),
        _ => Some(Tag::decode(code.cache.lookup(frame.code()?)?.tag).revision),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;
    use std::{io, thread};

    use super::*;
    use crate::report::dump::{Activity, Group};
    use crate::{Jit, Options, Vm};

    fn program(n: usize) -> Program {
        Program::parse("a.exu", format!("fn main() {{ sleep(1_000_000_000); return {n}; }}"))
            .unwrap()
    }

    #[test]
    fn only_bytecode_with_a_frame_outlasts_more_reloads_than_there_are_revisions() {
        for jit in [Jit::Off, Jit::Eager] {
            let options = Options { carriers: 1, jit, ..Options::default() };
            let vm = Vm::new(program(0), options).unwrap();
            let kept_after = |n| {
                vm.reload(program(n)).unwrap();
                vm.machine.code.functions.definitions_kept()
            };
            let kept: HashSet<_> = thread::scope(|scope| {
                scope.spawn(|| vm.run(&[], &mut io::sink()));
                let sleeps = |group: &Group| group.activity == Activity::Sleeping;
                while !vm.dump().unwrap().groups.iter().any(sleeps) {
                    thread::sleep(Duration::from_millis(1));
                }
                let kept = (1..=Revision::COUNT + 1).map(kept_after).collect();
                vm.interrupt();
                kept
            });
            assert_eq!(kept, HashSet::from([2]), "the frame's and the current one");
            assert_eq!(kept_after(0), 1);
        }
    }
}
