//! Finds out what a panic would meet on the running stack, without raising one.
//!
//! Nothing can stop an unwinding from aborting the process once it has begun. So a fiber that is dropped
//! first reads the tables that the unwinder would read.

use std::hint::black_box;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::OnceLock;

use stackwalk::sync::PerProcess;

use crate::sys::{Callee, Handlers, Link, for_each_frame};

/// What would become of a panic that was raised here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Forecast {
    /// It would run every destructor, and reach the catch in the fiber's entry.
    Unwinds,
    /// A frame would catch it earlier, or has tables that cannot be read.
    Uncertain,
    Aborts,
}

/// `link` is that of the running stack.
pub(super) fn forecast(link: &Link) -> Forecast {
    let (mut is_caught, mut doubts) = (false, 0);
    let mut reaches_entry = false;
    // Recursion repeats one function.
    let mut last_searched = std::ptr::null();
    let cannot_unwind = cannot_unwind();
    for_each_frame(&mut |frame| {
        if link.is_older_than_entry(frame.sp) {
            reaches_entry = true;
            return Break(());
        }
        // SAFETY: the frame is one of our callers'.
        match unsafe { Action::of(&frame.handlers) } {
            Action::Catch => (is_caught, doubts) = (true, doubts + 1),
            Action::Unknown => doubts += 1,
            _ if is_caught => {}
            Action::Terminate { .. } => return Break(()),
            Action::Cleanup { code } if code.as_ptr() != last_searched => {
                last_searched = code.as_ptr();
                match cannot_unwind {
                    Some(callee) if callee.is_called_in(code) => return Break(()),
                    Some(_) => {}
                    None => doubts += 1,
                }
            }
            Action::Cleanup { .. } | Action::Pass => {}
        }
        Continue(())
    });
    match (reaches_entry, is_caught) {
        // The entry's own catch is one.
        (true, _) if doubts == 1 => Forecast::Unwinds,
        (false, false) => Forecast::Aborts,
        _ => Forecast::Uncertain,
    }
}

/// What Rust calls to abort, when a panic is about to leave an `extern "C"` function.
///
/// Such a function runs its destructors first, so its table shows an ordinary cleanup, and only this
/// call in its code tells the two apart. The callee has no stable name, so it is read from a sample.
fn cannot_unwind() -> Option<Callee> {
    #[inline(never)]
    extern "C" fn sample(inside: &mut &mut dyn FnMut()) {
        inside();
    }

    static FOUND: PerProcess<OnceLock<Option<Callee>>> = PerProcess::new();
    if let Some(&found) = FOUND.get().get() {
        return found;
    }
    let mut found = None;
    let mut look = || {
        for_each_frame(&mut |frame| {
            // SAFETY: the frame is one of our callers'.
            let Action::Terminate { pad } = (unsafe { Action::of(&frame.handlers) }) else {
                return Continue(());
            };
            // SAFETY: this landing pad does nothing but call, after a notice to any sanitizer.
            found = unsafe {
                let first = Callee::of_first_call(pad);
                let second = || first.and_then(|(_, rest)| Callee::of_first_call(rest));
                if cfg!(feature = "sanitizer") { second() } else { first }.map(|(it, _)| it)
            };
            Break(())
        });
    };
    black_box(sample as extern "C" fn(&mut &mut dyn FnMut()))(&mut (&mut look as _));
    *FOUND.get().get_or_init(|| found)
}

/// What the unwinder would do in one frame.
enum Action<'a> {
    Pass,
    /// Run destructors in this function.
    Cleanup {
        code: &'a [u8],
    },
    Catch,
    /// Abort, by running the code at `pad` if there is any.
    Terminate {
        pad: &'a [u8],
    },
    Unknown,
}

impl<'a> Action<'a> {
    /// # Safety
    /// The frame whose handlers these are outlasts the result.
    unsafe fn of(handlers: &Handlers) -> Self {
        match *handlers {
            Handlers::None => Self::Pass,
            // SAFETY: the frame keeps its function and that function's table.
            Handlers::Table { table, call, code } => unsafe {
                Self::look_up(Reader(table), call, &*code).unwrap_or(Self::Unknown)
            },
            Handlers::Unreadable => Self::Unknown,
        }
    }

    /// Reads a *language-specific data area*: a header, a table of call sites, and their chains of actions.
    ///
    /// # Safety
    /// `table` is at the start of one.
    unsafe fn look_up(mut table: Reader, call: usize, code: &'a [u8]) -> Option<Self> {
        const OMITTED: u8 = 0xff;
        // SAFETY: each read is of the field that the format has next.
        unsafe {
            // Otherwise the landing pads lie apart from the function.
            (table.byte() == OMITTED).then_some(())?;
            if table.byte() != OMITTED {
                let _offset_of_types = table.unsigned();
            }
            let (encoding, len) = (table.byte(), table.unsigned());
            let actions = table.0.add(len);
            while table.0 < actions {
                let [start, len, pad] = [(); 3].map(|()| table.offset(encoding));
                let (start, len, pad, chain) = (start?, len?, pad?, table.unsigned());
                if (start..start + len).contains(&call) {
                    return Some(match (pad, chain) {
                        (0, _) => Self::Pass,
                        (_, 0) => Self::Cleanup { code },
                        _ => Self::of_chain(Reader(actions.add(chain - 1)), pad, code),
                    });
                }
            }
        }
        // The compiler took the call for one that cannot unwind.
        Some(Self::Terminate { pad: &[] })
    }

    /// # Safety
    /// `chain` is at an action: a type's number, and the distance to the next action.
    unsafe fn of_chain(mut chain: Reader, pad: usize, code: &'a [u8]) -> Self {
        loop {
            // SAFETY: `chain` is at an action, and a distance that is not zero leads to another.
            unsafe {
                match chain.signed() {
                    0 => {}
                    1.. => return Self::Catch,
                    _ => return Self::Terminate { pad: code.get(pad..).unwrap_or_default() },
                }
                match Reader(chain.0).signed() {
                    0 => return Self::Cleanup { code },
                    distance => chain.0 = chain.0.offset(distance),
                }
            }
        }
    }
}

/// Each method requires that a field of its kind comes next.
struct Reader(*const u8);

impl Reader {
    unsafe fn byte(&mut self) -> u8 {
        let place = self.0;
        self.0 = place.wrapping_add(1);
        // SAFETY: the caller knows of the field.
        unsafe { place.read() }
    }

    /// A number in LEB128, and how many bits it has.
    unsafe fn number(&mut self) -> (usize, u32) {
        let (mut value, mut bits) = (0, 0);
        loop {
            // SAFETY: the number goes on until a byte says otherwise.
            let byte = unsafe { self.byte() };
            value |= usize::from(byte & 0x7f).unbounded_shl(bits);
            bits += 7;
            if byte & 0x80 == 0 {
                return (value, bits);
            }
        }
    }

    unsafe fn unsigned(&mut self) -> usize {
        // SAFETY: the contracts are the same.
        unsafe { self.number() }.0
    }

    unsafe fn signed(&mut self) -> isize {
        // SAFETY: the contracts are the same.
        let (value, bits) = unsafe { self.number() };
        let unused = usize::BITS.saturating_sub(bits);
        (value << unused).cast_signed() >> unused
    }

    /// `None` for an encoding that compilers do not use here.
    unsafe fn offset(&mut self, encoding: u8) -> Option<usize> {
        const ULEB128: u8 = 0x01;
        const UDATA4: u8 = 0x03;
        const SDATA4: u8 = 0x0b;
        // SAFETY: the field is as long as its encoding says.
        unsafe {
            match encoding {
                ULEB128 => Some(self.unsigned()),
                UDATA4 | SDATA4 => Some(u32::from_le_bytes([(); 4].map(|()| self.byte())) as usize),
                _ => None,
            }
        }
    }
}
