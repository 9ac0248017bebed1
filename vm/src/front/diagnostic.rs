//! Source errors, and how they are shown.

use codespan_reporting::diagnostic::{Diagnostic, Label};
use codespan_reporting::files::{Error, Files};
use codespan_reporting::term;

/// A range of bytes in the source.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) start: usize,
    pub(super) end: usize,
}

impl Span {
    pub(super) fn new(start: usize, len: usize) -> Self {
        Self { start, end: start + len }
    }

    pub(super) fn problem(self, message: impl Into<String>) -> Problem {
        Problem { span: self, message: message.into() }
    }
}

/// A source error that does not know its file yet.
#[derive(Debug)]
pub(super) struct Problem {
    pub(super) span: Span,
    pub(super) message: String,
}

/// The first error in a source file. It displays as `FILE:LINE:COLUMN` with the line shown.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", rendered.trim_end())]
#[non_exhaustive]
pub struct SourceError {
    /// What is wrong.
    pub message: String,
    /// The line, counted from 1.
    pub line: usize,
    /// The character in that line, counted from 1.
    pub column: usize,
    rendered: String,
}

impl SourceError {
    pub(super) fn new(file: &str, text: &str, Problem { span, message }: Problem) -> Self {
        /// How many bytes of a very long line to show on each side of the error.
        const CONTEXT: usize = 120;

        let line_start = text[..span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line_end = text[span.start..].find('\n').map_or(text.len(), |len| span.start + len);
        let line = text[..line_start].matches('\n').count() + 1;
        let column = text[line_start..span.start].chars().count() + 1;

        let start = text.ceil_char_boundary(line_start.max(span.start.saturating_sub(CONTEXT)));
        let end = text.floor_char_boundary(line_end.min(span.start + CONTEXT));
        let excerpt = Excerpt { file, text: &text[start..end], line, column };
        let label = Label::primary((), span.start - start..span.end.min(end) - start);
        let diagnostic = Diagnostic::error().with_message(&message).with_label(label);
        let config = term::Config { chars: term::Chars::ascii(), ..term::Config::default() };
        let rendered = term::emit_into_string(&config, &excerpt, &diagnostic)
            .expect("the label lies within the excerpt");
        Self { message, line, column, rendered }
    }
}

/// A part of one line, which reports the position of the error in the whole file.
struct Excerpt<'a> {
    file: &'a str,
    text: &'a str,
    line: usize,
    column: usize,
}

impl<'a> Files<'a> for Excerpt<'a> {
    type FileId = ();
    type Name = &'a str;
    type Source = &'a str;

    fn name(&self, (): ()) -> Result<&'a str, Error> {
        Ok(self.file)
    }

    fn source(&self, (): ()) -> Result<&'a str, Error> {
        Ok(self.text)
    }

    fn line_index(&self, (): (), _byte: usize) -> Result<usize, Error> {
        Ok(0)
    }

    fn line_number(&self, (): (), _index: usize) -> Result<usize, Error> {
        Ok(self.line)
    }

    fn column_number(&self, (): (), _index: usize, _byte: usize) -> Result<usize, Error> {
        Ok(self.column)
    }

    fn line_range(&self, (): (), _index: usize) -> Result<std::ops::Range<usize>, Error> {
        Ok(0..self.text.len())
    }
}
