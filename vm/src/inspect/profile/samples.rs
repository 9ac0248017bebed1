//! A profile in memory: how much CPU time each guest stack took.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::time::Duration;

/// What ran a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Tier {
    Compiled,
    Interpreted,
    /// Not guest code. Its name is in brackets, which no guest function's can be.
    Runtime,
}

impl Tier {
    pub(super) const ALL: [Tier; 3] = [Tier::Compiled, Tier::Interpreted, Tier::Runtime];

    pub(super) fn name(self) -> &'static str {
        match self {
            Tier::Compiled => "compiled",
            Tier::Interpreted => "interpreted",
            Tier::Runtime => "runtime",
        }
    }
}

/// Where a frame was.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Site {
    pub(super) function: String,
    pub(super) tier: Tier,
    pub(super) line: Option<u32>,
}

impl Site {
    pub(super) fn runtime(name: &str) -> Site {
        Site { function: format!("[{name}]"), tier: Tier::Runtime, line: None }
    }
}

/// An index into [`Profile::sites`].
pub(super) type SiteId = u32;

/// The CPU time of one run, by guest stack.
///
/// Time in a built-in, or in compiling at a call, goes to the line that made the call. `[runtime]` is a carrier with no
/// guest frame, `[older frames]` is whatever lay beyond the youngest 128, and `[lost]` counts the samples that found their
/// buffer full. For pprof, the label `tier` says whether the youngest frame was compiled, interpreted or in the runtime.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The name of the source file.
    pub(super) file: String,
    /// The CPU time that one sample stands for.
    pub(super) period: Duration,
    /// The wall time over which the samples were taken.
    pub(super) duration: Duration,
    pub(super) sites: Vec<Site>,
    site_ids: HashMap<Site, SiteId>,
    /// Samples by stack, oldest frame first.
    pub(super) stacks: BTreeMap<Box<[SiteId]>, u64>,
}

impl Profile {
    pub(super) fn new(file: String, period: Duration) -> Profile {
        let (sites, site_ids, stacks) = Default::default();
        Profile { file, period, duration: Duration::ZERO, sites, site_ids, stacks }
    }

    /// Whether there is no sample, as when no carrier has used a whole period of CPU time.
    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    /// Credits `samples` to `stack`, given oldest frame first.
    pub(super) fn add(&mut self, stack: impl IntoIterator<Item = Site>, samples: u64) {
        let stack = stack.into_iter().map(|site| {
            *self.site_ids.entry(site).or_insert_with_key(|site| {
                self.sites.push(site.clone());
                (self.sites.len() - 1) as SiteId
            })
        });
        *self.stacks.entry(stack.collect()).or_default() += samples;
    }

    pub(super) fn site(&self, id: SiteId) -> &Site {
        &self.sites[id as usize]
    }

    pub(super) fn cpu_time(&self, samples: u64) -> Duration {
        Duration::from_nanos_u128(self.period.as_nanos() * u128::from(samples))
    }

    /// One line per stack, as in `main:3;work:12_[j] 57`. Flame graph tools take `_[j]` to mean
    /// compiled code.
    pub(super) fn write_folded(&self, mut out: impl Write) -> io::Result<()> {
        for (stack, samples) in &self.stacks {
            for (depth, site) in stack.iter().map(|&id| self.site(id)).enumerate() {
                write!(out, "{}{}", if depth == 0 { "" } else { ";" }, site.function)?;
                if let Some(line) = site.line {
                    write!(out, ":{line}")?;
                }
                if site.tier == Tier::Compiled {
                    write!(out, "_[j]")?;
                }
            }
            writeln!(out, " {samples}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// An interpreted `main` that spends three samples in `work` for each of its own.
    pub(in crate::inspect::profile) fn example(file: &str) -> Profile {
        let site = |name: &str, tier, line| Site { function: name.into(), tier, line: Some(line) };
        let main = site("main", Tier::Interpreted, 3);
        let mut profile = Profile::new(file.into(), Duration::from_millis(10));
        profile.add([main.clone(), site("work", Tier::Compiled, 12)], 20);
        profile.add([main.clone()], 20);
        profile.add([main.clone(), site("work", Tier::Compiled, 12)], 30);
        profile.add([main, site("work", Tier::Compiled, 13)], 10);
        profile.add([Site::runtime("scheduler")], 20);
        profile
    }

    #[test]
    fn equal_stacks_fold_into_one_line() {
        let mut text = Vec::new();
        example("a.exu").write_folded(&mut text).unwrap();
        let expected = "main:3 20\nmain:3;work:12_[j] 50\nmain:3;work:13_[j] 10\n[scheduler] 20\n";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }
}
