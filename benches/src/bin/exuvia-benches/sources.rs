//! Guest programs of any size, for measuring the compiler, and stacks that are not alike.

use std::fmt;
use std::io::{self, Write};

use crate::format::grouped;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// This many ten-line functions, which call each other as a binary tree.
    Functions(u64),
    /// One function with this many `if` statements.
    Branches(u64),
    /// This many tasks, each parked at the end of its own path through a thousand functions.
    Paths(u64),
}

const PATH_FUNCTIONS: u64 = 1_000;
/// A task is one to this many calls deep.
const LONGEST_PATH: u64 = 12;

impl Source {
    pub(crate) fn title(self) -> String {
        match self {
            Self::Functions(count) => format!("{} functions", grouped(count)),
            Self::Branches(count) => format!("a function of {} branches", grouped(count)),
            Self::Paths(count) => format!("{} parked on mixed paths", grouped(count)),
        }
    }

    /// What the program prints.
    pub(crate) fn answer(self) -> u64 {
        match self {
            Self::Functions(count) | Self::Branches(count) => count * (count + 1) / 2,
            Self::Paths(count) => (0..count).map(|task| task + task % LONGEST_PATH).sum(),
        }
    }

    pub(crate) fn write(self, mut out: impl Write) -> io::Result<()> {
        match self {
            Self::Paths(count) => return paths(out, count),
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

/// It times the first cycle, and then releases the tasks.
fn paths(mut out: impl Write, tasks: u64) -> io::Result<()> {
    for n in 0..PATH_FUNCTIONS {
        writeln!(out, "fn f{n}(path, depth, ready, gate) {{")?;
        writeln!(out, "    if depth == 0 {{ send(ready, 1); return recv(gate); }}")?;
        for turn in 0..4 {
            let next = (4 * n + turn) % PATH_FUNCTIONS;
            writeln!(
                out,
                "    if (path & 3) == {turn} {{ return 1 + f{next}(path >> 2, depth - 1, ready, gate); }}"
            )?;
        }
        writeln!(out, "}}")?;
    }
    let listed: String =
        (0..PATH_FUNCTIONS).map(|n| format!("    compile(f{n}); send(starts, f{n});\n")).collect();
    writeln!(
        out,
        "fn sleeper(f, task, ready, gate, results) {{
    send(results, f((task * 6364136223846793005) >> 24, task % {LONGEST_PATH}, ready, gate));
}}

fn start(starts, ready, gate, results) {{
    for task in 0..{tasks} {{
        let f = recv(starts);
        send(starts, f);
        spawn sleeper(f, task, ready, gate, results);
    }}
}}

fn release(gate) {{
    for i in 0..{tasks} {{ send(gate, i); }}
}}

fn main() {{
    let starts = chan({PATH_FUNCTIONS});
{listed}    let ready = chan(1024);
    let gate = chan(1024);
    let results = chan(1024);
    spawn start(starts, ready, gate, results);
    for i in 0..{tasks} {{ recv(ready); }}
    sleep(200);
    let began = nanos();
    reclaim();
    print(\"cycle_ns\", nanos() - began);
    spawn release(gate);
    let sum = 0;
    for i in 0..{tasks} {{ sum += recv(results); }}
    print(sum);
}}"
    )?;
    out.flush()
}

/// The name of its file.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Functions(count) => write!(f, "functions_{count}.exu"),
            Self::Branches(count) => write!(f, "branches_{count}.exu"),
            Self::Paths(count) => write!(f, "paths_{count}.exu"),
        }
    }
}
