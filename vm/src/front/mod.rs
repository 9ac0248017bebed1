//! Source text to bytecode, in two passes and with no syntax tree. The first reads the functions'
//! headers, so that the second can resolve every name as it parses and emits each body.

#![forbid(unsafe_code)]

mod diagnostic;
mod emitter;
mod expression;
mod lexer;
mod outline;
mod statement;

use std::sync::Arc;

pub use diagnostic::SourceError;
use diagnostic::{Problem, Span};
use emitter::Emitter;
use lexer::Tokens;
use outline::Outline;

use crate::limits;
use crate::program::{Definition, FunctionId};
use crate::report::Error;

/// A checked program, ready for a [`Vm`](crate::Vm) to run.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) file: Arc<str>,
    /// Indexed by [`FunctionId`].
    pub(crate) definitions: Vec<Definition>,
    pub(crate) main: FunctionId,
}

impl Program {
    /// Checks `source`, which must be UTF-8. `file` names it in errors and backtraces.
    ///
    /// # Errors
    ///
    /// The first error in the source, or the first of the [`limits`] that it passes.
    pub fn parse(file: &str, source: impl AsRef<[u8]>) -> Result<Self, SourceError> {
        let source = source.as_ref();
        if source.len() > limits::SOURCE_BYTES {
            let limit = limits::SOURCE_BYTES >> 20;
            let message = format!("the source is larger than the limit of {limit} MiB");
            return Err(SourceError::new(file, "", Span::new(0, 0).problem(message)));
        }
        let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
        let text = str::from_utf8(source).map_err(|error| {
            let problem = Span::new(error.valid_up_to(), 0).problem("the source is not UTF-8 text");
            SourceError::new(file, &String::from_utf8_lossy(source), problem)
        })?;
        if let Some(nul) = text.find('\0') {
            let message = "the source is not UTF-8 text: it has a NUL byte, as UTF-16 does";
            return Err(SourceError::new(file, &text[..nul], Span::new(nul, 0).problem(message)));
        }
        // Otherwise a comment would swallow what an editor shows as the lines after it.
        if let Some((at, _)) =
            text.match_indices('\r').find(|&(at, _)| !text[at..].starts_with("\r\n"))
        {
            let message = "a carriage return with no line feed: lines must end in LF or CRLF";
            return Err(SourceError::new(file, &text[..at], Span::new(at, 0).problem(message)));
        }
        let (definitions, main) =
            translate(text).map_err(|problem| SourceError::new(file, text, problem))?;
        Ok(Self { file: file.into(), definitions, main })
    }

    /// Checks `args` against `main`, as [`Vm::run`](crate::Vm::run) will.
    ///
    /// # Errors
    ///
    /// [`Error::Arguments`] if `main` takes another number of them.
    pub fn check_arguments(&self, args: &[i64]) -> Result<(), Error> {
        Error::check_arguments(self.definitions[self.main.0 as usize].arity, args)
    }
}

fn translate(text: &str) -> Result<(Vec<Definition>, FunctionId), Problem> {
    let outline = Outline::read(text)?;
    let definitions = outline.headers.iter().map(|header| {
        Parser { outline: &outline, tokens: header.body, code: Emitter::default(), nesting: 0 }
            .function(header)
    });
    let definitions = definitions.collect::<Result<_, _>>()?;
    let main = outline.find("main");
    let (main, _) = main.ok_or_else(|| Span::new(0, 0).problem("there is no `fn main`"))?;
    Ok((definitions, main))
}

/// The second pass over one function.
struct Parser<'a> {
    outline: &'a Outline<'a>,
    tokens: Tokens<'a>,
    code: Emitter<'a>,
    nesting: usize,
}

impl Parser<'_> {
    /// Every recursion of the parser goes through here, which bounds its use of the stack.
    fn nested<T>(
        &mut self,
        parse: impl FnOnce(&mut Self) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        if self.nesting > limits::NESTING {
            let message = format!("this is nested deeper than the limit of {}", limits::NESTING);
            return Err(self.tokens.next.span.problem(message));
        }
        self.nesting += 1;
        let parsed = parse(self);
        self.nesting -= 1;
        parsed
    }
}
