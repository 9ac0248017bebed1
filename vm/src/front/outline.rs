//! The first pass: which functions there are.

use std::collections::HashMap;

use super::diagnostic::Problem;
use super::lexer::{Token, TokenKind, Tokens};
use crate::limits;
use crate::program::FunctionId;

pub(super) struct Header<'a> {
    pub(super) name: Token<'a>,
    pub(super) parameters: Vec<&'a str>,
    /// Positioned at the body's opening brace.
    pub(super) body: Tokens<'a>,
}

#[derive(Default)]
pub(super) struct Outline<'a> {
    /// Indexed by [`FunctionId`].
    pub(super) headers: Vec<Header<'a>>,
    ids: HashMap<&'a str, FunctionId>,
}

impl<'a> Outline<'a> {
    pub(super) fn read(text: &'a str) -> Result<Self, Problem> {
        let mut outline = Self::default();
        let mut tokens = Tokens::new(text)?;
        while tokens.next.kind != TokenKind::End {
            if !tokens.accept("fn")? {
                return Err(tokens.expected("`fn`"));
            }
            let name = tokens.name()?;
            let parameters = parameters(&mut tokens)?;
            outline.add(Header { name, parameters, body: tokens })?;
            // Functions do not nest, so the next `fn` starts one. The second pass matches braces.
            while tokens.next.kind != TokenKind::End && !tokens.next.is("fn") {
                tokens.take()?;
            }
        }
        Ok(outline)
    }

    /// The function of this name, and its arity.
    pub(super) fn find(&self, name: &str) -> Option<(FunctionId, usize)> {
        let id = *self.ids.get(name)?;
        Some((id, self.headers[id.0 as usize].parameters.len()))
    }

    fn add(&mut self, header: Header<'a>) -> Result<(), Problem> {
        let Token { text: name, span, .. } = header.name;
        if self.headers.len() == limits::FUNCTIONS {
            let limit = limits::FUNCTIONS;
            return Err(span.problem(format!("more functions than the limit of {limit}")));
        }
        if let Some(earlier) = self.ids.insert(name, FunctionId(self.headers.len() as u32)) {
            let line = self.headers[earlier.0 as usize].name.line;
            return Err(span.problem(format!("`{name}` is already defined on line {line}")));
        }
        self.headers.push(header);
        Ok(())
    }
}

fn parameters<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<&'a str>, Problem> {
    let mut parameters = Vec::new();
    while tokens.another_item(parameters.is_empty())? {
        let Token { text: name, span, .. } = tokens.name()?;
        if parameters.len() == limits::PARAMETERS {
            let limit = limits::PARAMETERS;
            return Err(span.problem(format!("more parameters than the limit of {limit}")));
        }
        if parameters.contains(&name) {
            return Err(span.problem(format!("there is already a parameter `{name}`")));
        }
        parameters.push(name);
    }
    Ok(parameters)
}
