//! Writes a valid program that ends, and whose behaviour does not depend on scheduling.
//!
//! It ends because loops are counted, a function calls only those written before it (or itself, a
//! fixed number of times), and each has a budget of steps. It is deterministic because handles never
//! reach arithmetic, and code that runs beside other code neither prints, redefines nor fails.

use std::fmt::Write;
use std::mem;

use super::choices::Choices;

/// Removing every occurrence leaves the same program on the same lines.
pub(super) const YIELD: &str = "yield();";

/// About the most statements that one call of a function may run, those of its callees included.
const BUDGET: usize = 4000;
/// A compile or a cycle counts as this many.
const JIT_COST: usize = 400;
const MOST_NESTING: usize = 3;

const OPERATORS: [&str; 18] = [
    "+", "-", "*", "/", "%", "<<", ">>", "&", "^", "|", "==", "!=", "<", "<=", ">", ">=", "&&",
    "||",
];
/// Around the number of argument registers, and near the limit.
const ARITIES: [usize; 12] = [0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 9, 62];

const PRELUDE: &str = "\
fn nonzero(x) { return x - !x; }
fn relay(out, k, value) { send(out, resume(k, value)); }
";

/// What a piece of code may do.
#[derive(Clone, Copy, Default)]
struct Rights {
    /// Nothing runs beside it, so it may print, redefine and fail.
    alone: bool,
    suspend: bool,
}

impl Rights {
    fn cover(self, needed: Self) -> bool {
        (self.alone || !needed.alone) && (self.suspend || !needed.suspend)
    }
}

/// Function `n` is written twice, with one arity and the same rights: as `f{n}` and as `twin{n}`.
#[derive(Clone, Copy)]
struct Function {
    number: usize,
    arity: usize,
    rights: Rights,
    cost: usize,
}

/// Where the next statement goes.
#[derive(Clone, Default)]
struct Context {
    rights: Rights,
    variables: Vec<String>,
    /// How often it may run in one call of its function.
    repeats: usize,
    nesting: usize,
    in_loop: bool,
    may_return: bool,
}

struct Writer<'a> {
    choices: Choices<'a>,
    text: String,
    functions: Vec<Function>,
    context: Context,
    /// The function being written, and what it has used of its budget.
    name: String,
    spent: usize,
    names: usize,
}

macro_rules! emit {
    ($writer:expr, $($line:tt)*) => {{
        let line = format!($($line)*);
        let indent = "    ".repeat($writer.context.nesting);
        writeln!($writer.text, "{indent}{line}").unwrap();
    }};
}

/// The program that `choices` stand for. Any bytes will do.
pub(crate) fn program(choices: &[u8]) -> String {
    let mut writer = Writer {
        choices: Choices::new(choices),
        text: PRELUDE.to_owned(),
        name: String::new(),
        functions: Vec::new(),
        context: Context::default(),
        spent: 0,
        names: 0,
    };
    for number in 0..1 + writer.choices.below(5) {
        writer.function(number);
    }
    writer.main();
    writer.text
}

impl Writer<'_> {
    // Functions.

    fn function(&mut self, number: usize) {
        let arity = self.choices.pick(&ARITIES);
        let rights = Rights { alone: self.choices.one_in(3), suspend: self.choices.one_in(3) };
        let parameters: Vec<_> = (0..arity).map(|index| format!("p{index}")).collect();
        let list = parameters.join(", ");
        let mut cost = 0;
        for name in ["f", "twin"] {
            self.name = format!("{name}{number}");
            emit!(self, "fn {}({list}) {{", self.name);
            self.spent = 1;
            self.context = Context { rights, repeats: 1, may_return: true, ..Context::default() };
            self.nested(|this| {
                this.context.variables = parameters.clone();
                this.declare();
                this.statements(6);
                let result = this.context.variables.join(" * 31 + ");
                emit!(this, "return {result};");
                if this.choices.one_in(8) {
                    // Never run, but the JIT treats a function this long in another way.
                    emit!(this, "{}", "0;".repeat(2000));
                }
            });
            emit!(self, "}}");
            cost = cost.max(self.spent);
        }
        let call = format!("f{number}({list})");
        emit!(self, "fn task{number}(out, turns, {list}) {{");
        emit!(self, "    for turn in 0..turns {{ send(out, {call} + turn); }}\n}}");
        emit!(self, "fn deep{number}(depth, {list}) {{");
        emit!(self, "    if depth {{ return deep{number}(depth - 1, {list}) * 3 + depth; }}");
        emit!(self, "    return {call};\n}}");
        self.functions.push(Function { number, arity, rights, cost });
    }

    /// Reaches every function, whatever the statements between do.
    fn main(&mut self) {
        self.name = "main".to_owned();
        emit!(self, "fn main() {{");
        let rights = Rights { alone: true, suspend: false };
        self.context = Context { rights, repeats: 1, ..Context::default() };
        self.nested(|this| {
            this.declare();
            for function in this.functions.clone() {
                this.spent = 0;
                this.statements(3);
                if function.rights.suspend {
                    this.continuation(function, 3);
                } else {
                    let args = this.arguments(function);
                    this.absorb(&format!("f{}({args})", function.number));
                }
                emit!(this, "print({});", this.context.variables.join(", "));
            }
            emit!(this, "return {};", this.variable());
        });
        emit!(self, "}}");
    }

    /// Charges for `cost` at this point, if the budget allows.
    fn afford(&mut self, cost: usize) -> bool {
        let spent = self.spent + cost * self.context.repeats;
        if spent <= BUDGET {
            self.spent = spent;
        }
        spent <= BUDGET
    }

    /// A function that can be called `times` over with these rights.
    fn callee(&mut self, rights: Rights, times: usize) -> Option<Function> {
        let allowed: Vec<_> =
            self.functions.iter().copied().filter(|callee| rights.cover(callee.rights)).collect();
        let callee = (!allowed.is_empty()).then(|| self.choices.pick(&allowed))?;
        self.afford(callee.cost * times).then_some(callee)
    }

    // Statements.

    fn nested(&mut self, write: impl FnOnce(&mut Self)) {
        let outer = self.context.clone();
        self.context.nesting += 1;
        write(self);
        self.context = outer;
    }

    fn fresh(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}{}", self.names)
    }

    fn statements(&mut self, most: usize) {
        for _ in 0..self.choices.below(most + 1) {
            self.spent += self.context.repeats;
            self.statement();
        }
    }

    fn block(&mut self) {
        self.nested(|this| this.statements(4));
    }

    fn statement(&mut self) {
        let Context { rights, nesting, in_loop, may_return, .. } = self.context;
        let may_nest = nesting <= MOST_NESTING;
        match self.choices.below(20) {
            1 | 2 => self.declare(),
            3 | 4 => emit!(self, "{YIELD}"),
            5 | 6 if may_nest => self.conditional(),
            7 | 8 if may_nest => self.counted_loop(),
            9 if in_loop => {
                let leave = self.choices.pick(&["break", "continue"]);
                emit!(self, "if {} {{ {leave}; }}", self.expression(2));
            }
            10 if may_return && nesting > 1 => emit!(self, "return {};", self.expression(2)),
            11 if rights.alone => {
                emit!(self, "print({}, {});", self.expression(3), self.variable())
            }
            12 => self.call_through_variable(),
            13 | 14 if may_nest => self.tasks(),
            15 | 16 if may_nest => {
                let resumes = self.choices.below(5);
                if let Some(callee) = self.callee(Rights { suspend: true, ..rights }, 1) {
                    self.continuation(callee, resumes);
                }
            }
            17 | 18 if !self.functions.is_empty() && self.afford(JIT_COST) => self.change_code(),
            19 if self.choices.one_in(12) => {
                // More than the JIT keeps in registers.
                (0..50).for_each(|_| self.bind(0, false));
            }
            5.. if rights.suspend => {
                let value = self.expression(1);
                self.absorb(&format!("suspend({value})"));
            }
            _ => {
                let operator = self.choices.pick(&["+=", "-=", "="]);
                emit!(self, "{} {operator} {};", self.variable(), self.expression(3));
            }
        }
    }

    fn declare(&mut self) {
        let shadows = !self.context.variables.is_empty() && self.choices.one_in(5);
        self.bind(3, shadows);
    }

    fn bind(&mut self, depth: usize, shadows: bool) {
        let name = if shadows { self.variable() } else { self.fresh("v") };
        emit!(self, "let {name} = {};", self.expression(depth));
        self.context.variables.push(name);
    }

    /// Mixes `value` into a variable, so that the order of such values matters.
    fn absorb(&mut self, value: &str) {
        let variable = self.variable();
        emit!(self, "{variable} = {variable} * 33 + {value};");
    }

    fn conditional(&mut self) {
        emit!(self, "if {} {{", self.expression(2));
        self.block();
        if self.choices.one_in(4) {
            emit!(self, "}} else if {} {{", self.expression(2));
            self.block();
        }
        if self.choices.one_in(2) {
            emit!(self, "}} else {{");
            self.block();
        }
        emit!(self, "}}");
    }

    fn counted_loop(&mut self) {
        // The longest makes a callee hot halfway through.
        let turns = self.choices.pick(&[0, 1, 2, 3, 3, 7, 200]);
        let turns = if self.afford(4 * turns) { turns } else { 1 };
        let counter = self.fresh("i");
        let is_for = self.choices.one_in(2);
        if is_for {
            let first = self.choices.integer();
            emit!(self, "for {counter} in {first}..{} {{", first.wrapping_add(turns as i64));
        } else {
            emit!(self, "let {counter} = {turns};");
            emit!(self, "while {counter} && {} {{ {counter} -= 1;", self.expression(1));
        }
        self.nested(|this| {
            this.context.repeats *= turns.max(1);
            this.context.in_loop = true;
            // Assigning to the counter of a `for` does not steer it.
            this.context.variables.extend(is_for.then_some(counter));
            this.statements(4);
        });
        emit!(self, "}}");
    }

    fn call_through_variable(&mut self) {
        let Some(callee @ Function { number, .. }) = self.callee(self.context.rights, 1) else {
            return;
        };
        let name = self.fresh("g");
        emit!(self, "let {name} = f{number};");
        emit!(self, "if {} {{ {name} = twin{number}; }}", self.expression(1));
        let args = self.arguments(callee);
        self.absorb(&format!("{name}({args})"));
    }

    /// Spawns, runs statements beside the tasks, and receives all that they send.
    fn tasks(&mut self) {
        let (tasks, turns) = (1 + self.choices.below(4), 1 + self.choices.below(3));
        let Some(callee) = self.callee(Rights::default(), tasks * turns) else { return };
        let channel = self.fresh("c");
        emit!(self, "let {channel} = chan({});", self.choices.pick(&[0, 1, 16]));
        let outer = mem::take(&mut self.context.rights);
        for _ in 0..tasks {
            let args = self.arguments(callee);
            emit!(self, "spawn task{}({channel}, {turns}, {args});", callee.number);
        }
        emit!(self, "{{");
        self.nested(|this| {
            (this.context.in_loop, this.context.may_return) = (false, false);
            this.statements(2);
        });
        emit!(self, "}}");
        self.context.rights = outer;

        // Only one sender's values arrive in a fixed order.
        let (sum, weight) = (self.variable(), if tasks == 1 { 33 } else { 1 });
        let values = tasks * turns;
        emit!(self, "for _ in 0..{values} {{ {sum} = {sum} * {weight} + recv({channel}); }}");
        emit!(self, "free({channel});");
    }

    /// Resumes `callee` here or in another task, and may leave it unfinished.
    fn continuation(&mut self, callee: Function, resumes: usize) {
        let k = self.fresh("k");
        emit!(self, "let {k} = cont f{}({});", callee.number, self.arguments(callee));
        for _ in 0..resumes {
            emit!(self, "if !done({k}) {{");
            self.nested(|this| {
                let value = this.expression(1);
                if this.choices.one_in(3) {
                    emit!(this, "let out = chan(0);");
                    emit!(this, "spawn relay(out, {k}, {value});");
                    this.absorb("recv(out)");
                } else {
                    this.absorb(&format!("resume({k}, {value})"));
                }
                this.statements(1);
            });
            emit!(self, "}}");
        }
        if self.choices.one_in(2) {
            emit!(self, "free({k});");
        }
    }

    fn change_code(&mut self) {
        let number = self.choices.below(self.functions.len());
        match self.choices.below(5) {
            0 => emit!(self, "compile(f{number});"),
            1 | 2 if self.context.rights.alone => {
                let source = self.choices.pick(&["twin", "twin", "f"]);
                emit!(self, "redefine(f{number}, {source}{number});");
            }
            _ => emit!(self, "recompile({}); reclaim();", self.name),
        }
    }

    // Expressions.

    fn variable(&mut self) -> String {
        let variables = &self.context.variables;
        variables[variables.len() - 1 - self.choices.below(variables.len())].clone()
    }

    fn arguments(&mut self, callee: Function) -> String {
        let depth = usize::from(callee.arity < 8);
        (0..callee.arity).map(|_| self.expression(depth)).collect::<Vec<_>>().join(", ")
    }

    fn expression(&mut self, depth: usize) -> String {
        match self.choices.below(if depth == 0 { 3 } else { 10 }) {
            1 | 2 if !self.context.variables.is_empty() => self.variable(),
            3 => format!("{}{}", self.choices.pick(&["-", "!"]), self.expression(depth - 1)),
            4..=7 => self.binary(depth - 1),
            8 | 9 => self.call().unwrap_or_else(|| self.binary(depth - 1)),
            _ => self.choices.integer().to_string(),
        }
    }

    fn binary(&mut self, depth: usize) -> String {
        let operator = self.choices.pick(&OPERATORS);
        let (lhs, rhs) = (self.expression(depth), self.expression(depth));
        let may_fail = self.context.rights.alone && self.choices.one_in(8);
        if matches!(operator, "/" | "%") && !may_fail && !rhs.parse().is_ok_and(|n: i64| n != 0) {
            return format!("({lhs} {operator} nonzero({rhs}))");
        }
        format!("({lhs} {operator} {rhs})")
    }

    fn call(&mut self) -> Option<String> {
        let callee = self.callee(self.context.rights, 1)?;
        let args = self.arguments(callee);
        let depth = self.choices.pick(&[0, 0, 0, 3, 150]);
        Some(if depth > 0 && self.afford(depth) {
            format!("deep{}({depth}, {args})", callee.number)
        } else {
            format!("f{}({args})", callee.number)
        })
    }
}
