//! Guest programs of any size, for measuring the compiler.

use std::fmt;
use std::io::{self, Write};

use crate::format::grouped;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// This many ten-line functions, which call each other as a binary tree.
    Functions(u64),
    /// One function with this many `if` statements.
    Branches(u64),
}

impl Source {
    pub(crate) fn title(self) -> String {
        match self {
            Self::Functions(count) => format!("{} functions", grouped(count)),
            Self::Branches(count) => format!("a function of {} branches", grouped(count)),
        }
    }

    /// What the program prints: either kind adds up the numbers from 1 to its size.
    pub(crate) fn answer(self) -> u64 {
        let (Self::Functions(count) | Self::Branches(count)) = self;
        count * (count + 1) / 2
    }

    pub(crate) fn write(self, mut out: impl Write) -> io::Result<()> {
        match self {
            Self::Functions(count) => (1..=count).try_for_each(|n| function(&mut out, n, count))?,
            Self::Branches(count) => {
                writeln!(out, "fn f1(x) {{\n    let sum = 0;")?;
                for n in 1..=count {
                    writeln!(
                        out,
                        "    if sum + x > {} {{ sum += {n}; }} else {{ x += 1; }}",
                        n - 1
                    )?;
                }
                writeln!(out, "    return sum;\n}}")?;
            }
        }
        writeln!(out, "fn main() {{ assert(compile(f1), \"it is compiled\"); print(f1(2)); }}")?;
        out.flush()
    }
}

fn function(out: &mut impl Write, n: u64, count: u64) -> io::Result<()> {
    let children = [2 * n, 2 * n + 1].into_iter().filter(|&child| child <= count);
    let calls: String = children.map(|child| format!(" + f{child}(x)")).collect();
    writeln!(
        out,
        "fn f{n}(x) {{
    let sum = 0;
    for i in 0..x {{
        if i % 2 == 0 {{
            sum += {n};
        }}
    }}
    return sum{calls};
}}
"
    )
}

/// The name of its file.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Functions(count) => write!(f, "functions_{count}.exu"),
            Self::Branches(count) => write!(f, "branches_{count}.exu"),
        }
    }
}
