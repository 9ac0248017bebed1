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
/// # The contract
///
/// [Publishing](CodeCache::publish) is the one `unsafe` step. By it you promise:
///
/// 1. The region holds code that is sound to call as the entry's type: with any arguments, unless that
///    is an `unsafe fn`. Any
///    [unwind information](crate::Symbol::eh_frame) describes it truly.
/// 2. It runs only inside [`Entry::invoke`](crate::Entry::invoke), or on
///    carriers of this cache that are not blocked, on their own or registered stacks.
/// 3. A call into it keeps its return address undisguised, on its stack or in a callee-saved
///    register. Any other copy of its address is under a [`Pin`](crate::Pin) or a [hold](crate::Entry::hold), among the
///    [`Config::code_roots`](crate::Config::code_roots), or in a body that has declared it with [`Region::calls`](crate::Region::calls). One loaded from an [`EntryCell`](crate::EntryCell) is called
///    before the next safepoint, block or switch. If machine code has loaded it, it also stays undisguised in a register
///    or on the stack until then, since the thread may be [interrupted](crate::Config::interrupts) at any instruction.
/// 4. Whatever else it refers to outlives it: see [`Region::calls_through`](crate::Region::calls_through) and [`Region::attach`](crate::Region::attach).
///    So does the cache, for as long as the code may run. A region that it calls is published
///    before it runs.
/// 5. With [`Walker::Precise`](crate::Walker::Precise), it keeps frame pointers, and each call out of the cache that may
///    reach a safepoint goes through an [exit](crate::Region::write_exit), or pushes an [anchor](stackwalk::Anchor).
///    With [`Walker::Bracketed`](crate::Walker::Bracketed), it runs
///    only inside [`Entry::call`](crate::Entry::call), [`call!`](crate::call!) or a hold, on the same stack.
#[derive(Clone)]
pub struct CodeCache {
    pub(crate) core: Arc<Core>,
}

impl fmt::Debug for CodeCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
