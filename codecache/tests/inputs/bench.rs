//! A cache with room for the body under test between two others, which nothing may change.

use codecache::{CodeAddr, CodeCache, Config, Entry, Region, Walker};

const NEIGHBOUR: [u8; 60] = [0x5a; _];

pub(crate) struct Bench {
    pub(crate) cache: CodeCache,
    pub(crate) neighbours: [(Entry, CodeAddr); 2],
}

impl Bench {
    /// `describe` is given each neighbour before it is published.
    pub(crate) fn new(len: usize, describe: impl Fn(&mut Region)) -> (Self, Region) {
        thread_local!(static CACHE: CodeCache = {
            let mut config = Config::default();
            (config.capacity, config.walker, config.threshold) = (1 << 20, Walker::Precise, None);
            CodeCache::new(config).unwrap()
        });
        let cache = CACHE.with(CodeCache::clone);
        // What a failure has left, while it is being shrunk.
        cache.reclaim().unwrap();
        let neighbour = || {
            let (entry, mut region) = (cache.entry(), cache.reserve(NEIGHBOUR.len(), 16).unwrap());
            let address = region.address();
            region.write(0, &NEIGHBOUR).unwrap();
            describe(&mut region);
            // SAFETY: it is never called.
            unsafe { cache.publish(&entry, region) }.unwrap();
            (entry, address)
        };
        let (before, region, after) = (neighbour(), cache.reserve(len, 16).unwrap(), neighbour());
        (Self { neighbours: [before, after], cache }, region)
    }

    /// Comes once the body under test has been retired or dropped.
    pub(crate) fn finish(self) {
        let Self { cache, neighbours } = self;
        cache.reclaim().unwrap();
        for (_entry, address) in neighbours {
            // SAFETY: its entry keeps it.
            assert_eq!(unsafe { code_at(address, NEIGHBOUR.len()) }, NEIGHBOUR);
        }
        cache.reclaim().unwrap();
        assert_eq!((cache.stats().used_bytes, cache.stats().pad_bytes), (0, 0));
    }
}

/// # Safety
/// The bytes are those of a body that has not been freed.
pub(crate) unsafe fn code_at(address: CodeAddr, len: usize) -> Vec<u8> {
    // SAFETY: code can be read.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address.0), len) }
        .to_vec()
}
