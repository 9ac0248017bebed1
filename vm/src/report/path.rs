//! A stack's frames as a byte or two each, so that a dump of many different stacks stays small beside them.

use std::sync::Arc;

/// One step along a [`Path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// A frame, by its index in a table of the distinct ones.
    Frame(usize),
    /// The frames that follow are of the stack that has resumed those before.
    Resumer,
}

/// Steps, youngest first, in LEB128.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Path(Arc<[u8]>);

const MORE: u8 = 0x80;

impl FromIterator<Step> for Path {
    fn from_iter<Steps: IntoIterator<Item = Step>>(steps: Steps) -> Self {
        let mut bytes = Vec::new();
        for step in steps {
            let mut number = match step {
                Step::Frame(index) => index + 1,
                Step::Resumer => 0,
            };
            while number >= MORE.into() {
                bytes.push(number as u8 | MORE);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
        Self(bytes.into())
    }
}

impl Path {
    pub(crate) fn steps(&self) -> impl Iterator<Item = Step> {
        self.0.split_inclusive(|byte| byte & MORE == 0).map(|bytes| {
            let number =
                bytes.iter().rfold(0, |number, byte| number << 7 | usize::from(byte & !MORE));
            number.checked_sub(1).map_or(Step::Resumer, Step::Frame)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_come_back_as_they_went_in() {
        let frames = [0, 126, 127, 128, 16_382, 16_383, 1 << 30].map(Step::Frame);
        let steps = [&frames[..], &[Step::Resumer], &frames].concat();
        assert_eq!(Vec::from_iter(Path::from_iter(steps.clone()).steps()), steps);
    }
}
