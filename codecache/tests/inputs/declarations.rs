//! Any bytes, read as declarations of sites, words, exits, stack maps and landings, against the documented rules.

use crate::bench::{Bench, code_at};
use codecache::roots::MapSlot;
use codecache::{CallSite, CodeAddr, DataWord, Entry, Error, Landing, Region, Register, Target};
use std::collections::BTreeSet;
use std::ops::Range;

#[cfg(target_arch = "x86_64")]
mod machine {
    /// The region is filled with it: a call and a jump where the rules allow them, and one where they do not.
    pub(super) const PATTERN: [u8; 8] = [0xe8, 0, 0, 0xe9, 0xe8, 0, 0, 0];
    pub(super) const SITES: [usize; 2] = [0, 3];
    pub(super) const SITE_LEN: usize = 5;
    pub(super) const INSTRUCTION_ALIGNMENT: usize = 1;
    pub(super) const REGISTERS: u8 = 16;
    pub(super) const FRAME_REGISTERS: &[u8] = &[4, 5];
}

#[cfg(target_arch = "aarch64")]
mod machine {
    /// The region is filled with it: `bl`, and `nop`.
    pub(super) const PATTERN: [u8; 8] = 0xd503_201f_9400_0000_u64.to_le_bytes();
    pub(super) const SITES: [usize; 1] = [0];
    pub(super) const SITE_LEN: usize = 4;
    pub(super) const INSTRUCTION_ALIGNMENT: usize = 4;
    pub(super) const REGISTERS: u8 = 32;
    pub(super) const FRAME_REGISTERS: &[u8] = &[29, 30, 31];
}

/// It goes on with zeros.
struct Input<'a>(std::slice::Iter<'a, u8>);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    /// Mostly a small one, often aligned. The others would wrap round, or pass for small if they were cut to 32 bits.
    fn offset(&mut self) -> usize {
        let (kind, small) = (self.byte(), usize::from(self.byte()));
        match kind % 16 {
            0..10 => small / 8 * 8,
            10..14 => small,
            14 => usize::MAX - small,
            _ => (1 << 32) + small,
        }
    }

    fn distance(&mut self) -> i32 {
        let (kind, small) = (self.byte(), i32::from(self.byte().cast_signed()));
        match kind % 8 {
            0..6 => small / 8 * 8,
            6 => small,
            _ => i32::MIN.wrapping_add(small),
        }
    }

    fn some<T>(&mut self, mut one: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.byte() % 4).map(|_| one(self)).collect()
    }
}

struct Subject {
    region: Region,
    len: usize,
    /// The bytes that the cache may change.
    declared: Vec<Range<usize>>,
    /// Those that no longer have the pattern.
    exits: Vec<Range<usize>>,
    stack_maps: BTreeSet<usize>,
    sites: Vec<CallSite>,
    words: Vec<DataWord>,
    counts: [u32; 2],
}

/// Gives how many declarations were taken, and how many refused.
pub(crate) fn check(input: &[u8]) -> [u32; 2] {
    let mut input = Input(input.iter());
    let len = usize::from(input.byte());
    let (bench, mut region) = Bench::new(len, |_| ());
    region.write(0, &machine::PATTERN.repeat(32)[..len]).unwrap();
    let (declared, exits, stack_maps, sites, words, counts) = Default::default();
    let mut subject = Subject { region, len, declared, exits, stack_maps, sites, words, counts };
    while input.0.len() > 0 {
        match input.byte() % 8 {
            0..3 => subject.call_site(&mut input, &bench),
            3 => subject.word(&mut input),
            4 => subject.exit(&mut input),
            5 | 6 => subject.stack_map(&mut input),
            _ => subject.landing(&mut input),
        }
    }

    let Subject { mut region, declared, sites, words, counts, .. } = subject;
    let (entry, start): (Entry, _) = (bench.cache.entry(), region.address());
    let written = region.bytes_mut().unwrap().to_vec();
    // SAFETY: it is never called, and its entry keeps it while it is read.
    let patched = unsafe {
        bench.cache.publish(&entry, region).unwrap();
        let mut patches = bench.cache.patches();
        sites.iter().for_each(|&site| _ = patches.point(site, Target::Host(CodeAddr(1 << 46))));
        words.iter().for_each(|&word| _ = patches.set(word, u64::MAX));
        patches.apply().unwrap();
        code_at(start, len)
    };
    for at in (0..len).filter(|at| !declared.iter().any(|it| it.contains(at))) {
        assert_eq!(
            patched[at], written[at],
            "byte {at} has changed, and lies in none of {declared:?}"
        );
    }
    assert!(words.iter().all(|word| patched[word.offset()..][..8] == [0xff; 8]));
    assert_eq!(entry.invalidate().unwrap(), 1);
    bench.finish();
    counts
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Subject {
    fn expect<T>(&mut self, is_valid: bool, outcome: Result<T, Error>) -> Option<T> {
        self.counts[usize::from(!is_valid)] += 1;
        match outcome {
            Ok(value) if is_valid => Some(value),
            Err(Error::Declaration { .. }) if !is_valid => None,
            Ok(_) => panic!("a declaration that breaks a rule was taken"),
            Err(error) => panic!("{error}"),
        }
    }

    fn vacant(&self, offset: usize, len: usize) -> Option<Range<usize>> {
        let bytes = offset..offset.checked_add(len).filter(|&end| end <= self.len)?;
        (!self.declared.iter().any(|it| overlap(it, &bytes))).then_some(bytes)
    }

    fn vacant_words(&self, offset: usize, len: usize) -> Option<Range<usize>> {
        self.vacant(offset, len).filter(|_| offset.is_multiple_of(8))
    }

    fn call_site(&mut self, input: &mut Input<'_>, bench: &Bench) {
        let (offset, veneer, within) = (input.offset(), input.offset(), input.offset() / 4);
        let site = self.vacant(offset, machine::SITE_LEN);
        if site.as_ref().is_some_and(|site| self.exits.iter().any(|it| overlap(it, site))) {
            return;
        }
        let callee = bench.cache.lookup(bench.neighbours[0].1).unwrap();
        let is_entrance =
            within < callee.len && within.is_multiple_of(machine::INSTRUCTION_ALIGNMENT);
        let both =
            site.zip(self.vacant_words(veneer, CallSite::VENEER_LEN)).filter(|(site, jump)| {
                machine::SITES.contains(&(offset % 8)) && !overlap(site, jump) && is_entrance
            });
        let outcome = self.region.call_site(offset, veneer, Target::Within(callee.body, within));
        let site = self.expect(both.is_some(), outcome);
        self.sites.extend(site);
        self.declared.extend(both.into_iter().flat_map(<[_; 2]>::from));
    }

    fn word(&mut self, input: &mut Input<'_>) {
        let offset = input.offset();
        let declare = [Region::data_word, Region::heap_word][usize::from(input.byte() % 2)];
        let (bytes, outcome) = (self.vacant_words(offset, 8), declare(&mut self.region, offset));
        let word = self.expect(bytes.is_some(), outcome);
        self.words.extend(word);
        self.declared.extend(bytes);
    }

    fn exit(&mut self, input: &mut Input<'_>) {
        let (offset, arguments) = (input.offset(), input.offset().wrapping_mul(273));
        let bytes = self.vacant_words(offset, Region::EXIT_LEN).filter(|_| arguments <= 65_520);
        let outcome = self.region.write_exit(offset, CodeAddr(1 << 40), arguments);
        self.expect(bytes.is_some(), outcome);
        self.exits.extend(bytes);
    }

    fn stack_map(&mut self, input: &mut Input<'_>) {
        let (offset, slots) =
            (input.offset(), input.some(|it| (it.distance(), it.byte().is_multiple_of(2))));
        let is_slot = |&(at, is_word): &(i32, bool)| {
            at % if is_word { 8 } else { 4 } == 0 && !(0..16).contains(&at)
        };
        let is_valid = (1..=self.len).contains(&offset)
            && slots.iter().all(is_slot)
            && self.stack_maps.insert(offset);
        let slots = slots
            .iter()
            .map(|&(at, is_word)| if is_word { MapSlot::Word(at) } else { MapSlot::Half(at) });
        let outcome = self.region.stack_map(offset, slots);
        self.expect(is_valid, outcome);
    }

    fn landing(&mut self, input: &mut Input<'_>) {
        let mut landing = if input.byte().is_multiple_of(2) {
            Landing::calling(|_| ())
        } else {
            Landing::new(CodeAddr(1 << 40))
        };
        let (mut is_valid, mut sites) = (true, BTreeSet::new());
        for offset in input.some(Input::offset) {
            is_valid &= (1..=self.len).contains(&offset) && sites.insert(offset);
            landing.site(offset, 0);
        }
        for (number, is_vector, at) in
            input.some(|it| (it.byte() % 36, it.byte().is_multiple_of(2), it.distance()))
        {
            is_valid &= number < machine::REGISTERS
                && at < 0
                && (is_vector || !machine::FRAME_REGISTERS.contains(&number));
            landing.saves(
                if is_vector { Register::Vector(number) } else { Register::Integer(number) },
                at,
            );
        }
        let outcome = self.region.land_at(landing);
        self.expect(is_valid, outcome);
    }
}
