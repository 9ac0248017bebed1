//! The frames of every stack, for a dump. Each distinct frame is decoded once, and each distinct stack kept once.

use std::collections::HashMap;
use std::ops::ControlFlow;

use codecache::BodyId;
use stackwalk::{Frame, StackId, StackInfo, World};

use crate::program::{decode_frame, is_word};
use crate::report::{Error, GuestFrame, Path, Step};
use crate::runtime::{Code, Machine};

/// How many stacks and frames are kept between two looks at the process's memory.
const KEPT_PER_CHECK: usize = 1 << 17;

/// An index into [`Walked::paths`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PathId(u32);

/// What a frame stands for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) frame: Option<GuestFrame>,
    pub(super) body: Option<BodyId>,
}

#[derive(Default)]
pub(super) struct Walked {
    /// What the steps of the paths refer to.
    pub(super) places: Vec<Place>,
    paths: Vec<Path>,
    ids: HashMap<Path, PathId>,
    /// By [`StackId::slot`]. Only those that have frames.
    stacks: Vec<Option<(StackId, PathId)>>,
    pub(super) on_carriers: HashMap<StackId, StackInfo>,
}

impl Walked {
    pub(super) fn walk(machine: &Machine, world: &mut World) -> Result<Self, Error> {
        let Code { functions, cache, .. } = &machine.code;
        let decode = |frame: Frame, is_hold: bool| Place {
            // SAFETY: the world stays stopped while `world` is borrowed, so no reload can walk or free.
            frame: unsafe { decode_frame(functions, cache, frame) }.filter(|_| !is_hold),
            body: frame.code().and_then(|pc| cache.lookup(pc)).map(|it| it.body),
        };
        // Two return addresses on one line make different frames but decode alike.
        let (mut by_frame, mut by_place) = (HashMap::new(), HashMap::new());
        let (mut walked, mut kept, mut outcome) = (Self::default(), 0, Ok(()));
        world.walk_all_stack_frames(|stack, frames| {
            let (places, mut has_frames) = (&mut walked.places, false);
            let step = |&frame: &Frame| {
                let is_hold = !stack.interrupted && is_word(frame);
                let index = *by_frame.entry((frame, is_hold)).or_insert_with(|| {
                    *by_place.entry(decode(frame, is_hold)).or_insert_with_key(|place| {
                        places.push(place.clone());
                        places.len() - 1
                    })
                });
                has_frames |= places[index].frame.is_some();
                Step::Frame(index)
            };
            let path = frames.iter().map(step).collect();
            if has_frames {
                let (slot, id) = (stack.id.slot(), walked.keep(path));
                walked.stacks.resize(walked.stacks.len().max(slot + 1), None);
                walked.stacks[slot] = Some((stack.id, id));
            }
            if stack.carrier.is_some() {
                walked.on_carriers.insert(stack.id, *stack);
            }
            kept += 1 + frames.len();
            if kept >= KEPT_PER_CHECK {
                (kept, outcome) = (0, (machine.check_memory)());
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        outcome.map(|()| walked)
    }

    fn keep(&mut self, path: Path) -> PathId {
        *self.ids.entry(path).or_insert_with_key(|path| {
            self.paths.push(path.clone());
            PathId(self.paths.len() as u32 - 1)
        })
    }

    /// `None` if the stack has no frames.
    pub(super) fn path_of(&self, stack: StackId) -> Option<PathId> {
        let (found, id) = (*self.stacks.get(stack.slot())?)?;
        (found == stack).then_some(id)
    }

    /// The path through `stacks`, each of which has resumed the next.
    pub(super) fn path_through(&mut self, stacks: impl Iterator<Item = StackId>) -> PathId {
        let chain: smallvec::SmallVec<[_; 2]> =
            stacks.filter_map(|stack| self.path_of(stack)).collect();
        if let [only] = chain[..] {
            return only;
        }
        let steps = chain
            .iter()
            .rev()
            .flat_map(|&id| std::iter::once(Step::Resumer).chain(self.path(id).steps()));
        self.keep(steps.skip(1).collect())
    }

    pub(super) fn path(&self, id: PathId) -> &Path {
        &self.paths[id.0 as usize]
    }

    /// Frees all that only `path_of` and `path_through` need.
    pub(super) fn forget_stacks(&mut self) {
        (self.ids, self.stacks) = Default::default();
    }
}
