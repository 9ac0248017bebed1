//! Expressions and calls.
//!
//! Each method gives the slot that holds its value: a variable's own, or else the first one that
//! was free. No expression can assign, so reading a variable late is the same as reading it early.

use super::Parser;
use super::diagnostic::Problem;
use super::lexer::{Token, TokenKind};
use crate::program::{Args, BinaryOp, Builtin, FunctionId, Op, Slot, UnaryOp};
use crate::report::wrong_count;

#[derive(Clone, Copy)]
enum Infix {
    Strict(BinaryOp),
    /// `&&` or `||`: the right side is skipped when the truth of the left is this.
    Lazy(bool),
}

const COMPARISON: u8 = 3;

/// An infix operator and how tightly it binds.
fn infix(token: Token<'_>) -> Option<(Infix, u8)> {
    use BinaryOp::*;
    let (op, precedence) = match token.text {
        "||" => return Some((Infix::Lazy(true), 1)),
        "&&" => return Some((Infix::Lazy(false), 2)),
        "==" => (Eq, COMPARISON),
        "!=" => (Ne, COMPARISON),
        "<" => (Lt, COMPARISON),
        "<=" => (Le, COMPARISON),
        ">" => (Gt, COMPARISON),
        ">=" => (Ge, COMPARISON),
        "|" => (Or, 4),
        "^" => (Xor, 5),
        "&" => (And, 6),
        "<<" => (Shl, 7),
        ">>" => (Shr, 7),
        "+" => (Add, 8),
        "-" => (Sub, 8),
        "*" => (Mul, 9),
        "/" => (Div, 9),
        "%" => (Rem, 9),
        _ => return None,
    };
    Some((Infix::Strict(op), precedence))
}

/// What a name refers to. Variables shadow functions, and functions shadow built-ins.
enum Meaning {
    Variable(Slot),
    Function(FunctionId, usize),
    Builtin(Builtin, usize),
    Print,
    Assert,
}

impl<'a> Parser<'a> {
    pub(super) fn expression(&mut self) -> Result<Slot, Problem> {
        self.operators_above(0)
    }

    pub(super) fn expression_in_new_slot(&mut self) -> Result<Slot, Problem> {
        let free = self.code.free_slot();
        let src = self.expression()?;
        let dst = self.result_in(free)?;
        if src != dst {
            self.code.emit(self.tokens.last.line, Op::Move { dst, src });
        }
        Ok(dst)
    }

    pub(super) fn constant(&mut self, value: i64) -> Result<Slot, Problem> {
        let dst = self.code.take_slot(self.tokens.last.span)?;
        self.code.emit(self.tokens.last.line, Op::Const { dst, value });
        Ok(dst)
    }

    /// Gives back the slots of an operation's operands, from `free` on, and takes one for its value.
    fn result_in(&mut self, free: Slot) -> Result<Slot, Problem> {
        self.code.release_from(free);
        self.code.take_slot(self.tokens.last.span)
    }

    fn operators_above(&mut self, floor: u8) -> Result<Slot, Problem> {
        let free = self.code.free_slot();
        let mut lhs = self.operand()?;
        let mut previous = 0;
        while let Some((infix, precedence)) = infix(self.tokens.next)
            && precedence > floor
        {
            let Token { line, span, .. } = self.tokens.take()?;
            if precedence == COMPARISON && previous == COMPARISON {
                return Err(span.problem("comparisons cannot be chained: use `&&` or parentheses"));
            }
            previous = precedence;
            match infix {
                Infix::Strict(op) => {
                    let rhs = self.operators_above(precedence)?;
                    self.code.emit(line, Op::Binary { op, dst: free, lhs, rhs });
                }
                Infix::Lazy(decided_by) => {
                    self.code.emit(line, Op::Unary { op: UnaryOp::Truth, dst: free, src: lhs });
                    let decided = self.code.branch(line, free, decided_by);
                    self.code.release_from(free);
                    let src = self.operators_above(precedence)?;
                    self.code.emit(line, Op::Unary { op: UnaryOp::Truth, dst: free, src });
                    self.code.land([decided]);
                }
            }
            lhs = self.result_in(free)?;
        }
        Ok(lhs)
    }

    fn operand(&mut self) -> Result<Slot, Problem> {
        let token = self.tokens.next;
        let free = self.code.free_slot();
        match (token.kind, token.text) {
            (TokenKind::Integer, _) => {
                self.tokens.take()?;
                self.constant(token.integer()?)
            }
            (TokenKind::Name, _) => {
                self.tokens.take()?;
                if self.tokens.next.is("(") { self.call(token) } else { self.value_of(token) }
            }
            (TokenKind::String, _) => {
                Err(token.span.problem("a string can only be an argument of `print` or `assert`"))
            }
            (_, "(") => {
                self.tokens.take()?;
                let value = self.nested(Self::expression)?;
                self.tokens.expect(")")?;
                Ok(value)
            }
            (_, "-" | "!") => {
                self.tokens.take()?;
                let src = self.nested(Self::operand)?;
                let op = if token.is("-") { UnaryOp::Negate } else { UnaryOp::Not };
                self.code.emit(token.line, Op::Unary { op, dst: free, src });
                self.result_in(free)
            }
            (_, "cont") => {
                self.tokens.take()?;
                let (callee, args) = self.deferred_call()?;
                self.code.emit(token.line, Op::Cont { dst: free, callee, args });
                self.result_in(free)
            }
            _ => Err(self.tokens.expected("an expression")),
        }
    }

    fn meaning(&self, name: Token<'a>) -> Result<Meaning, Problem> {
        let text = name.text;
        (self.code.variable(text).map(Meaning::Variable))
            .or_else(|| self.outline.find(text).map(|(id, arity)| Meaning::Function(id, arity)))
            .or_else(|| Builtin::named(text).map(|(id, arity)| Meaning::Builtin(id, arity)))
            .or((text == "print").then_some(Meaning::Print))
            .or((text == "assert").then_some(Meaning::Assert))
            .ok_or_else(|| name.span.problem(format!("there is no variable or function `{text}`")))
    }

    fn value_of(&mut self, name: Token<'a>) -> Result<Slot, Problem> {
        match self.meaning(name)? {
            Meaning::Variable(slot) => Ok(slot),
            Meaning::Function(function, _) => {
                let dst = self.code.take_slot(name.span)?;
                self.code.emit(name.line, Op::Function { dst, function });
                Ok(dst)
            }
            _ => Err(name.span.problem(format!("the built-in `{}` can only be called", name.text))),
        }
    }

    fn call(&mut self, name: Token<'a>) -> Result<Slot, Problem> {
        let dst = self.code.free_slot();
        let op = match self.meaning(name)? {
            Meaning::Variable(callee) => {
                Op::CallValue { dst, callee, args: self.arguments(name, None)? }
            }
            Meaning::Function(function, arity) => {
                Op::Call { dst, function, args: self.arguments(name, Some(arity))? }
            }
            Meaning::Builtin(builtin, arity) => {
                Op::Builtin { dst, builtin, args: self.arguments(name, Some(arity))? }
            }
            Meaning::Print => self.print()?,
            Meaning::Assert => self.assert()?,
        };
        self.code.emit(name.line, op);
        if matches!(op, Op::Print { .. } | Op::Assert { .. }) {
            self.code.emit(name.line, Op::Const { dst, value: 0 });
        }
        self.result_in(dst)
    }

    /// The callee and the arguments after `spawn` or `cont`.
    pub(super) fn deferred_call(&mut self) -> Result<(Slot, Args), Problem> {
        let name = self.tokens.name()?;
        let arity = match self.meaning(name)? {
            Meaning::Function(_, arity) => Some(arity),
            _ => None,
        };
        Ok((self.value_of(name)?, self.arguments(name, arity)?))
    }

    fn arguments(&mut self, callee: Token<'a>, arity: Option<usize>) -> Result<Args, Problem> {
        let mut args = Args { first: self.code.free_slot(), count: 0 };
        while self.tokens.another_item(args.count == 0)? {
            self.nested(Self::expression_in_new_slot)?;
            args.count += 1;
        }
        match arity {
            Some(arity) if arity != usize::from(args.count) => {
                Err(callee.span.problem(wrong_count(callee.text, arity, args.count.into())))
            }
            _ => Ok(args),
        }
    }

    fn print(&mut self) -> Result<Op, Problem> {
        let mut args = Args { first: self.code.free_slot(), count: 0 };
        let (mut pieces, mut piece) = (Vec::new(), String::new());
        let mut is_first = true;
        while self.tokens.another_item(is_first)? {
            if !std::mem::take(&mut is_first) {
                piece.push(' ');
            }
            if self.tokens.next.kind == TokenKind::String {
                piece += &self.tokens.take()?.string()?;
            } else {
                self.nested(Self::expression_in_new_slot)?;
                args.count += 1;
                pieces.push(std::mem::take(&mut piece));
            }
        }
        pieces.push(piece + "\n");
        Ok(Op::Print { template: self.code.template(pieces), args })
    }

    fn assert(&mut self) -> Result<Op, Problem> {
        self.tokens.expect("(")?;
        let condition = self.nested(Self::expression)?;
        let mut message = "assertion failed".to_owned();
        if self.tokens.another_item(false)? {
            if self.tokens.next.kind != TokenKind::String {
                return Err(self.tokens.expected("a string"));
            }
            message = format!("{message}: {}", self.tokens.take()?.string()?);
            self.tokens.accept(",")?;
            self.tokens.expect(")")?;
        }
        Ok(Op::Assert { condition, template: self.code.template(vec![message]) })
    }
}
