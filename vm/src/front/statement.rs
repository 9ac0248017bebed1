//! Functions, blocks and statements.

use super::Parser;
use super::diagnostic::Problem;
use super::emitter::{ForwardJump, LoopExits};
use super::lexer::{Token, TokenKind};
use super::outline::Header;
use crate::program::{BinaryOp, Definition, Op, Slot, Target};

impl<'a> Parser<'a> {
    pub(super) fn function(mut self, header: &Header<'a>) -> Result<Definition, Problem> {
        for parameter in &header.parameters {
            let slot = self.code.take_slot(header.name.span)?;
            self.code.bind(parameter, slot);
        }
        self.block()?;
        let src = self.constant(0)?;
        self.code.emit(self.tokens.last.line, Op::Return { src });
        if self.tokens.next.kind != TokenKind::End && !self.tokens.next.is("fn") {
            return Err(self.tokens.expected("`fn`"));
        }
        Ok(self.code.finish(header))
    }

    fn block(&mut self) -> Result<(), Problem> {
        self.nested(|this| {
            let open = this.tokens.expect("{")?;
            let scope = this.code.open_scope();
            while !this.tokens.accept("}")? {
                if this.tokens.next.kind == TokenKind::End {
                    return Err(open.span.problem("this `{` is never closed"));
                }
                this.statement()?;
            }
            this.code.close_scope(scope);
            Ok(())
        })
    }

    fn statement(&mut self) -> Result<(), Problem> {
        let first = self.tokens.next;
        let free = self.code.free_slot();
        match first.text {
            "let" => return self.declaration(),
            "{" => self.block()?,
            "if" => self.conditional()?,
            "while" => self.while_loop()?,
            "for" => self.for_loop()?,
            "fn" => {
                return Err(first.span.problem("expected `}` before `fn`: functions do not nest"));
            }
            _ => {
                self.simple_statement(first)?;
                self.tokens.expect(";")?;
            }
        }
        self.code.release_from(free);
        Ok(())
    }

    fn simple_statement(&mut self, first: Token<'a>) -> Result<(), Problem> {
        match first.text {
            "break" | "continue" => {
                self.tokens.take()?;
                let jump = self.code.jump(first.line);
                let outside = || first.span.problem(format!("`{}` outside a loop", first.text));
                let exits = self.code.loops.last_mut().ok_or_else(outside)?;
                if first.is("break") { &mut exits.breaks } else { &mut exits.continues }.push(jump);
            }
            "return" => {
                self.tokens.take()?;
                let is_bare = self.tokens.next.is(";");
                let src = if is_bare { self.constant(0)? } else { self.expression()? };
                self.code.emit(first.line, Op::Return { src });
            }
            "spawn" => {
                self.tokens.take()?;
                let (callee, args) = self.deferred_call()?;
                self.code.emit(first.line, Op::Spawn { callee, args });
            }
            _ if first.kind == TokenKind::Name
                && matches!(self.tokens.second()?.text, "=" | "+=" | "-=") =>
            {
                self.assignment()?;
            }
            _ => _ = self.expression()?,
        }
        Ok(())
    }

    fn declaration(&mut self) -> Result<(), Problem> {
        self.tokens.take()?;
        let name = self.tokens.name()?;
        self.tokens.expect("=")?;
        let slot = self.expression_in_new_slot()?;
        self.tokens.expect(";")?;
        self.code.bind(name.text, slot);
        Ok(())
    }

    fn assignment(&mut self) -> Result<(), Problem> {
        let name = self.tokens.take()?;
        let dst = self.code.variable(name.text).ok_or_else(|| {
            name.span.problem(format!("there is no variable `{}` to assign to", name.text))
        })?;
        let operator = self.tokens.take()?;
        let src = self.expression()?;
        let op = match operator.text {
            "+=" => Op::Binary { op: BinaryOp::Add, dst, lhs: dst, rhs: src },
            "-=" => Op::Binary { op: BinaryOp::Sub, dst, lhs: dst, rhs: src },
            _ => Op::Move { dst, src },
        };
        self.code.emit(operator.line, op);
        Ok(())
    }

    /// Takes a keyword and its condition. The jump is for when the condition fails.
    fn condition(&mut self) -> Result<ForwardJump, Problem> {
        let keyword = self.tokens.take()?;
        let free = self.code.free_slot();
        let condition = self.expression()?;
        self.code.release_from(free);
        Ok(self.code.branch(keyword.line, condition, false))
    }

    fn conditional(&mut self) -> Result<(), Problem> {
        let mut to_end = Vec::new();
        loop {
            let otherwise = self.condition()?;
            self.block()?;
            let line = self.tokens.last.line;
            if !self.tokens.accept("else")? {
                to_end.push(otherwise);
                break;
            }
            to_end.push(self.code.jump(line));
            self.code.land([otherwise]);
            if !self.tokens.next.is("if") {
                self.block()?;
                break;
            }
        }
        self.code.land(to_end);
        Ok(())
    }

    fn while_loop(&mut self) -> Result<(), Problem> {
        let line = self.tokens.next.line;
        let head = self.code.here();
        let finished = self.condition()?;
        self.loop_body(line, head, finished, None)
    }

    fn for_loop(&mut self) -> Result<(), Problem> {
        let line = self.tokens.take()?.line;
        let name = self.tokens.name()?;
        self.tokens.expect("in")?;
        let counter = self.expression_in_new_slot()?;
        self.tokens.expect("..")?;
        let end = self.expression_in_new_slot()?;

        // The body gets a copy of the counter, so assigning to it does not steer the loop.
        let scope = self.code.open_scope();
        let copy = self.code.take_slot(name.span)?;
        self.code.bind(name.text, copy);
        let head = self.code.here();
        self.code.emit(line, Op::Binary { op: BinaryOp::Lt, dst: copy, lhs: counter, rhs: end });
        let finished = self.code.branch(line, copy, false);
        self.code.emit(line, Op::Move { dst: copy, src: counter });
        self.loop_body(line, head, finished, Some(counter))?;
        self.code.close_scope(scope);
        Ok(())
    }

    fn loop_body(
        &mut self,
        line: u32,
        head: Target,
        finished: ForwardJump,
        counter: Option<Slot>,
    ) -> Result<(), Problem> {
        self.code.loops.push(LoopExits { breaks: vec![finished], continues: Vec::new() });
        self.block()?;
        let exits = self.code.loops.pop().expect("pushed above");
        self.code.land(exits.continues);
        if let Some(dst) = counter {
            let one = self.code.take_slot(self.tokens.last.span)?;
            self.code.emit(line, Op::Const { dst: one, value: 1 });
            self.code.emit(line, Op::Binary { op: BinaryOp::Add, dst, lhs: dst, rhs: one });
        }
        self.code.emit(line, Op::Loop { target: head });
        self.code.land(exits.breaks);
        Ok(())
    }
}
