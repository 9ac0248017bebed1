//! The one compiled function, in machine code so that this package need not build a compiler:
//!
//! ```text
//! fn gather(task) {
//!     let list = [];
//!     while let Some(n) = receive(task) { list = cons(task, n, list); }
//!     total(list, CONSTANT)
//! }
//! ```

use codecache::roots::MapSlot;
use codecache::{CodeAddr, CodeCache, Entry, Error, Region};

use crate::cells::List;
use crate::{Gather, cons, receive, total};

const EXITS: [usize; 3] = [96, 96 + Region::EXIT_LEN, 96 + 2 * Region::EXIT_LEN];
const CONSTANT: usize = EXITS[2] + Region::EXIT_LEN;
const LIST: MapSlot = MapSlot::Word(-16);

#[derive(Default)]
struct Assembler(Vec<u8>);

impl Assembler {
    /// Gives where the instruction ends.
    fn emit(&mut self, bytes: &[u8]) -> usize {
        self.0.extend(bytes);
        self.0.len()
    }

    /// As `emit`, for one that ends with the distance to `target`.
    fn relative(&mut self, opcode: &[u8], target: usize) -> usize {
        let end = self.emit(opcode) + 4;
        self.emit(&(target as i32 - end as i32).to_le_bytes())
    }
}

/// Publishes a version in which `CONSTANT` is the list that `constant` gives.
pub fn publish(
    cache: &CodeCache,
    entry: &Entry<Gather>,
    constant: impl FnOnce() -> List,
) -> Result<(), Error> {
    let mut code = Assembler::default();
    code.emit(&[0x55, 0x48, 0x89, 0xe5]); // push rbp; mov rbp, rsp
    let again = code.emit(&[0x57, 0x6a, 0]); // push rdi; push 0
    code.emit(&[0x48, 0x8b, 0x7d, 0xf8]); // mov rdi, [rbp - 8]
    let after_receive = code.relative(&[0xe8], EXITS[0]);
    code.emit(&[0x48, 0x8b, 0x55, 0xf0]); // mov rdx, [rbp - 16]
    let branch = code.emit(&[0x48, 0x85, 0xc0, 0x74, 0]); // test rax, rax; jz done
    code.emit(&[0x48, 0x8b, 0x7d, 0xf8, 0x48, 0x89, 0xc6]); // mov rdi, [rbp - 8]; mov rsi, rax
    code.relative(&[0xe8], EXITS[1]);
    code.emit(&[0x48, 0x89, 0x45, 0xf0]); // mov [rbp - 16], rax
    let done = code.relative(&[0xe9], again);
    code.0[branch - 1] = (done - branch) as u8;
    code.emit(&[0x48, 0x89, 0xd7]); // mov rdi, rdx
    code.relative(&[0x48, 0x8b, 0x35], CONSTANT); // mov rsi, [CONSTANT]
    code.relative(&[0xe8], EXITS[2]);
    code.emit(&[0xc9, 0xc3]); // leave; ret

    let mut region = cache.reserve(CONSTANT + size_of::<List>(), 16)?;
    region.write(0, &code.0)?;
    for (exit, host) in EXITS.into_iter().zip([receive as *const (), cons as _, total as _]) {
        region.write_exit(exit, CodeAddr(host.addr()), 0)?;
    }
    // The list is dead across the other two calls.
    region.stack_map(after_receive, [LIST])?;
    // No safepoint lies between this allocation and the publishing.
    region.write(CONSTANT, &constant().to_ne_bytes())?;
    region.heap_word(CONSTANT)?;
    // SAFETY: it has the entry's type, keeps a frame pointer, and calls the host through exits.
    unsafe { cache.publish(entry, region) }.map(drop)
}
