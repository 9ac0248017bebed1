//! The handle of a whole cache. `crate::cache` and the features give it its methods.

use crate::reclaim::Core;
use std::fmt;
use std::sync::Arc;

/// A bounded store of machine code that frees each body once nothing can run it.
///
/// Clones share one cache. Its memory is unmapped when the last clone, [`Entry`](crate::Entry),
/// [`Pin`](crate::Pin) and [`Region`](crate::Region) have gone.
///
/// [The front page](crate) shows it as an allocator. A runtime that cooperates publishes each [`Region`](crate::Region)
/// under an [`Entry`](crate::Entry) instead. Publishing another body there *retires* the first, and a cycle frees it once no
/// stack will return into it.
///
/// ```
/// use codecache::{CodeCache, Config};
///
/// # #[cfg(target_arch = "x86_64")]
/// # fn returning(n: u8) -> [u8; 6] { [0xb8, n, 0, 0, 0, 0xc3] }
/// # #[cfg(target_arch = "aarch64")]
/// # fn returning(n: u8) -> [u8; 8] { (0xd65f03c0_52800000 | (n as u64) << 5).to_le_bytes() }
/// let cache = CodeCache::new(Config::default())?;
/// let answer = cache.entry::<extern "C" fn() -> u32>();
///
/// for version in [41, 42] {
///     let code = returning(version); // your compiler
///     let mut region = cache.reserve(code.len(), 16)?;
///     region.write(0, &code)?;
///     // SAFETY: the code is a complete function of the entry's type.
///     unsafe { cache.publish(&answer, region) }?;
/// }
///
/// assert_eq!(cache.attach(|carrier| answer.call(carrier, ()))?, Some(42));
/// assert_eq!(cache.reclaim()?.freed, 1);
/// # Ok::<(), codecache::Error>(())
/// ```
///
/// Threads that run that code [attach](Self::attach) to the cache, and coroutines register their stacks with its
/// [`registry`](Self::registry). The cost of a cycle then follows the stacks that ran since the last one, not the stacks
/// that exist.
///
/// [Publishing](Self::publish) is the one `unsafe` step, by which you promise to keep [the contract](crate::choosing#the-contract).
#[derive(Clone)]
pub struct CodeCache {
    pub(crate) core: Arc<Core>,
}

impl fmt::Debug for CodeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
