//! Patching: changing published code while other cores run it. docs/calls.md is the manual.

use super::caches::{Owner, exuvia_cache};
use super::entries::exuvia_entry;
use super::prelude::*;
use super::regions::exuvia_region;
use codecache::{CallSite, DataWord, Target};

/// How many spare bytes a call site needs for its veneer.
pub const EXUVIA_VENEER_LENGTH: size_t = 16;

const _: () = assert!(CallSite::VENEER_LEN <= EXUVIA_VENEER_LENGTH);

/// A direct call or jump that has been declared. It keeps nothing alive.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct exuvia_call_site {
    pub body: exuvia_body,
    pub offset: size_t,
}

/// Eight bytes of a body that have been declared. It keeps nothing alive.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct exuvia_data_word {
    pub body: exuvia_body,
    pub offset: size_t,
}

/// Where a call site leads. Set one field, and leave the others zero; or set `body` and `host`, to lead into a body.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct exuvia_target {
    /// One body, which lives as long as the site leads to it.
    pub body: exuvia_body,
    /// Wherever this entry's cell leads, from now on.
    pub entry: Handle<exuvia_entry>,
    /// Code outside the cache, which outlives every call of it. Beside `body`, it is an offset from that body's start.
    pub host: usize,
}

/// A change to a call site.
#[repr(C)]
pub struct exuvia_site_patch {
    pub site: exuvia_call_site,
    pub target: exuvia_target,
}

/// A change to a data word.
#[repr(C)]
pub struct exuvia_word_patch {
    pub word: exuvia_data_word,
    pub value: u64,
}

impl exuvia_target {
    fn translate(self, owner: Owner) -> Result<Target> {
        match (self.body.serial, self.entry.number(), self.host) {
            (1.., 0, 0) => Ok(self.body.id()?.into()),
            (1.., 0, offset) => Ok(Target::Within(self.body.id()?, offset)),
            (0, 1.., 0) => {
                let entry = self.entry.get()?;
                owner.check(entry.owner, "the target").map(|()| (&entry.entry).into())
            }
            (0, 0, 1..) => Ok(Target::Host(CodeAddr(self.host))),
            _ => {
                Err(bad_argument("a target has exactly one of a body, an entry and a host address"))
            }
        }
    }
}

impl From<DataWord> for exuvia_data_word {
    fn from(word: DataWord) -> Self {
        Self { body: exuvia_body::of(word.body()), offset: word.offset() }
    }
}

/// Declares that the call or jump which has been written at `offset` leads to `target`, and can be changed. The spare
/// bytes at `veneer`, a multiple of 8, are the cache's.
/// On x86-64 the instruction is a `call` or `jmp` with a 32-bit displacement, and `(offset + 1) % 8` is at most 4. On
/// aarch64 it is a `bl` or a `b`.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_call_site(
    region: Handle<exuvia_region>,
    offset: size_t,
    veneer: size_t,
    target: exuvia_target,
    site: Out<exuvia_call_site>,
) -> exuvia_status {
    guard(|| {
        let exuvia_region { region, owner, .. } = region.get_mut()?;
        let declared = region.call_site(offset, veneer, target.translate(*owner)?)?;
        site.set(exuvia_call_site { body: exuvia_body::of(declared.body()), offset });
        Ok(())
    })
}

/// Declares that the 8 bytes at `offset`, a multiple of 8, can be changed. The code loads them with one instruction.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_data_word(
    region: Handle<exuvia_region>,
    offset: size_t,
    word: Out<exuvia_data_word>,
) -> exuvia_status {
    guard(|| Ok(region.get_mut()?.region.data_word(offset).map(|it| word.set(it.into()))?))
}

/// Makes the changes, for the price of one system call. Once it returns, every core has them all. Each site and word is
/// as its declaration gave it, and one whose body has been freed is passed over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_patch(
    cache: Handle<exuvia_cache>,
    sites: *const exuvia_site_patch,
    site_count: size_t,
    words: *const exuvia_word_patch,
    word_count: size_t,
) -> exuvia_status {
    guard(|| {
        let cache = &cache.get()?.cache;
        let mut patches = cache.patches();
        // SAFETY: the header asks for that many of each, as they were declared, and for changes that keep the contract.
        unsafe {
            for &exuvia_site_patch { site, target } in list(sites, site_count, "the list of sites")?
            {
                let site = CallSite::from_parts(site.body.id()?, site.offset);
                patches.point(site, target.translate(Owner::of(cache))?);
            }
            for &exuvia_word_patch { word, value } in list(words, word_count, "the list of words")?
            {
                patches.set(DataWord::from_parts(word.body.id()?, word.offset), value);
            }
        }
        Ok(patches.apply()?)
    })
}
