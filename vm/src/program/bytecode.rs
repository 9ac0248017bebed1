//! What the front end produces, and what the interpreter and the JIT both consume.
//!
//! Operations name the slots of a frame. Parameters come first, then variables, then the values of
//! the expression under way. Every slot is written before it is read.

#![forbid(unsafe_code)]

use std::sync::Arc;

/// A function's place in its program's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FunctionId(pub(crate) u32);

/// Which text of the program a definition came from. The first is 0, and a reload takes a number
/// that no definition has any more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Revision(pub(crate) u16);

impl Revision {
    /// As many as fit in 32 bits beside a [`FunctionId`].
    pub(crate) const COUNT: usize = (1 << 32) / crate::limits::FUNCTIONS;

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// One word of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub(crate) u16);

impl Slot {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// Adjacent slots that hold the arguments of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Args {
    pub(crate) first: Slot,
    pub(crate) count: u16,
}

impl Args {
    pub(crate) fn slots(self) -> impl ExactSizeIterator<Item = Slot> {
        (self.first.0..self.first.0 + self.count).map(Slot)
    }
}

/// The index of an operation in its function.
pub(crate) type Target = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub(crate) enum Op {
    Const { dst: Slot, value: i64 },
    /// The handle of a function.
    Function { dst: Slot, function: FunctionId },
    Move { dst: Slot, src: Slot },
    Unary { op: UnaryOp, dst: Slot, src: Slot },
    Binary { op: BinaryOp, dst: Slot, lhs: Slot, rhs: Slot },
    /// Jumps forward.
    Jump { target: Target },
    /// Jumps forward if the truth of `condition` is `when`.
    Branch { condition: Slot, when: bool, target: Target },
    /// Jumps backward, by way of a safepoint.
    Loop { target: Target },
    Call { dst: Slot, function: FunctionId, args: Args },
    CallValue { dst: Slot, callee: Slot, args: Args },
    Spawn { callee: Slot, args: Args },
    Cont { dst: Slot, callee: Slot, args: Args },
    Builtin { dst: Slot, builtin: Builtin, args: Args },
    /// Prints `args` between the pieces of a template.
    Print { template: u32, args: Args },
    /// Fails with a template as its message, unless `condition` holds.
    Assert { condition: Slot, template: u32 },
    Return { src: Slot },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnaryOp {
    Negate,
    Not,
    /// 1 for any value but 0.
    Truth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BinaryOp {
    Mul,
    Div,
    Rem,
    Add,
    Sub,
    Shl,
    Shr,
    And,
    Xor,
    Or,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl UnaryOp {
    pub(crate) fn apply(self, value: i64) -> i64 {
        match self {
            Self::Negate => value.wrapping_neg(),
            Self::Not => (value == 0).into(),
            Self::Truth => (value != 0).into(),
        }
    }
}

impl BinaryOp {
    /// Gives `None` for a division by zero.
    #[inline]
    pub(crate) fn apply(self, lhs: i64, rhs: i64) -> Option<i64> {
        Some(match self {
            Self::Div | Self::Rem if rhs == 0 => return None,
            Self::Mul => lhs.wrapping_mul(rhs),
            Self::Div => lhs.wrapping_div(rhs),
            Self::Rem => lhs.wrapping_rem(rhs),
            Self::Add => lhs.wrapping_add(rhs),
            Self::Sub => lhs.wrapping_sub(rhs),
            Self::Shl => lhs.wrapping_shl(rhs as u32),
            Self::Shr => lhs.wrapping_shr(rhs as u32),
            Self::And => lhs & rhs,
            Self::Xor => lhs ^ rhs,
            Self::Or => lhs | rhs,
            Self::Eq => (lhs == rhs).into(),
            Self::Ne => (lhs != rhs).into(),
            Self::Lt => (lhs < rhs).into(),
            Self::Le => (lhs <= rhs).into(),
            Self::Gt => (lhs > rhs).into(),
            Self::Ge => (lhs >= rhs).into(),
        })
    }
}

/// Hands the built-ins that take only integers to another macro, as `Variant name(parameters)`.
/// The front end takes names and arities from here, and the runtime its functions of those names.
macro_rules! with_builtins {
    ($consumer:ident) => {
        $consumer! {
            Chan chan(capacity),
            Send send(channel, value),
            Recv recv(channel),
            Yield r#yield(),
            Sleep sleep(ms),
            Block block(ms),
            Spin spin(ms),
            Resume resume(continuation, value),
            Suspend suspend(value),
            Done done(continuation),
            Free free(handle),
            Compile compile(function),
            Recompile recompile(function),
            Redefine redefine(function, source),
            Invalidate invalidate(function),
            Reclaim reclaim(),
            Versions versions(function),
            Nanos nanos(),
            Carrier carrier(),
        }
    };
}
pub(crate) use with_builtins;

macro_rules! declare_builtins {
    ($($variant:ident $name:ident($($parameter:ident),*),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Builtin {
            $($variant,)*
        }

        impl Builtin {
            /// The built-in of this name, and how many arguments it takes.
            pub(crate) fn named(name: &str) -> Option<(Self, usize)> {
                $(if name == stringify!($name).trim_start_matches("r#") {
                    return Some((Self::$variant, <[&str]>::len(&[$(stringify!($parameter)),*])));
                })*
                None
            }
        }
    };
}
with_builtins!(declare_builtins);

/// Text with a gap for an integer between each piece and the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Template(pub(crate) Box<[String]>);

impl Template {
    pub(crate) fn gaps(&self) -> usize {
        self.0.len() - 1
    }

    pub(crate) fn fill(&self, values: &[i64]) -> String {
        let mut text = self.0[0].clone();
        for (value, piece) in values.iter().zip(&self.0[1..]) {
            text += &value.to_string();
            text += piece;
        }
        text
    }
}

/// One function as it was written.
#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub(crate) name: Arc<str>,
    pub(crate) arity: usize,
    /// How many slots a frame needs.
    pub(crate) slots: usize,
    /// Ends in a `Return`.
    pub(crate) ops: Box<[Op]>,
    /// The source line of each operation.
    pub(crate) lines: Box<[u32]>,
    /// The line of `fn`.
    pub(crate) first_line: u32,
    pub(crate) templates: Box<[Template]>,
    pub(crate) has_loop: bool,
    pub(crate) revision: Revision,
}
