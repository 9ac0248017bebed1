//! Text to tokens.

use super::diagnostic::{Problem, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenKind {
    Name,
    Integer,
    String,
    /// A keyword or punctuation: its text says which.
    Symbol,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) kind: TokenKind,
    pub(super) text: &'a str,
    pub(super) span: Span,
    pub(super) line: u32,
}

const KEYWORDS: [&str; 12] = [
    "fn", "let", "if", "else", "while", "for", "in", "break", "continue", "return", "spawn", "cont",
];

/// Reads tokens on demand. A copy is a bookmark.
#[derive(Clone, Copy)]
struct Lexer<'a> {
    text: &'a str,
    offset: usize,
    line: u32,
}

impl<'a> Lexer<'a> {
    fn next(&mut self) -> Result<Token<'a>, Problem> {
        let previous_end = self.offset;
        self.skip_blanks();
        let rest = &self.text[self.offset..];
        let word = rest.bytes().take_while(|&c| c.is_ascii_alphanumeric() || c == b'_').count();
        let (kind, len) = match rest.as_bytes() {
            // What is missing at the end of a file is missing after its last token.
            [] => {
                let span = Span::new(previous_end, 0);
                return Ok(Token { kind: TokenKind::End, text: "", span, line: self.line });
            }
            [b'0'..=b'9', ..] => (TokenKind::Integer, word),
            _ if KEYWORDS.contains(&&rest[..word]) => (TokenKind::Symbol, word),
            _ if word > 0 => (TokenKind::Name, word),
            [b'"', ..] => (TokenKind::String, self.string_len(rest)?),
            [b'+' | b'-' | b'=' | b'!' | b'<' | b'>', b'=', ..] => (TokenKind::Symbol, 2),
            [a @ (b'<' | b'>' | b'&' | b'|' | b'.'), b, ..] if a == b => (TokenKind::Symbol, 2),
            [byte, ..] if b"(){},;=+-*/%<>&^|!".contains(byte) => (TokenKind::Symbol, 1),
            _ => return Err(self.stray_character(rest)),
        };
        let span = Span::new(self.offset, len);
        self.offset += len;
        Ok(Token { kind, text: &rest[..len], span, line: self.line })
    }

    fn skip_blanks(&mut self) {
        loop {
            let rest = &self.text[self.offset..];
            self.offset += match rest.as_bytes() {
                [b'\n', ..] => {
                    self.line += 1;
                    1
                }
                [b' ' | b'\t' | b'\r', ..] => 1,
                [b'/', b'/', ..] => rest.find('\n').unwrap_or(rest.len()),
                _ => return,
            };
        }
    }

    fn string_len(&self, rest: &str) -> Result<usize, Problem> {
        let mut escaped = false;
        for (index, byte) in rest.bytes().enumerate().skip(1) {
            match byte {
                b'\n' => break,
                b'"' if !escaped => return Ok(index + 1),
                _ => escaped = byte == b'\\' && !escaped,
            }
        }
        Err(Span::new(self.offset, 1).problem("this string is not closed on its line"))
    }

    fn stray_character(&self, rest: &str) -> Problem {
        let stray = rest.chars().next().unwrap_or_default();
        Span::new(self.offset, stray.len_utf8()).problem(format!("unexpected character {stray:?}"))
    }
}

impl Token<'_> {
    pub(super) fn is(&self, symbol: &str) -> bool {
        self.kind == TokenKind::Symbol && self.text == symbol
    }

    /// The value of an integer literal. Any 64 bits will do, since values wrap.
    pub(super) fn integer(&self) -> Result<i64, Problem> {
        let (digits, radix) = self.text.strip_prefix("0x").map_or((self.text, 10), |hex| (hex, 16));
        match u64::from_str_radix(&digits.replace('_', ""), radix) {
            Ok(value) => Ok(value.cast_signed()),
            Err(error) if *error.kind() == std::num::IntErrorKind::PosOverflow => {
                Err(self.span.problem("this integer does not fit in 64 bits"))
            }
            Err(_) => Err(self.span.problem("this is not a decimal or `0x` hexadecimal integer")),
        }
    }

    /// The value of a string literal.
    pub(super) fn string(&self) -> Result<String, Problem> {
        let mut value = String::new();
        let mut chars = self.text[..self.text.len() - 1].char_indices().skip(1);
        while let Some((index, c)) = chars.next() {
            value.push(match c {
                '\\' => match chars.next() {
                    Some((_, 'n')) => '\n',
                    Some((_, 't')) => '\t',
                    Some((_, c @ ('"' | '\\'))) => c,
                    _ => {
                        return Err(Span::new(self.span.start + index, 1)
                            .problem(r#"unknown escape: there are \n, \t, \" and \\"#));
                    }
                },
                _ => c,
            });
        }
        Ok(value)
    }
}

/// A lexer with one token of lookahead.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    lexer: Lexer<'a>,
    pub(super) next: Token<'a>,
    /// The token most recently taken.
    pub(super) last: Token<'a>,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Result<Self, Problem> {
        let mut lexer = Lexer { text, offset: 0, line: 1 };
        let next = lexer.next()?;
        Ok(Self { lexer, next, last: next })
    }

    pub(super) fn take(&mut self) -> Result<Token<'a>, Problem> {
        self.last = self.next;
        if self.next.kind != TokenKind::End {
            self.next = self.lexer.next()?;
        }
        Ok(self.last)
    }

    /// The token after `next`.
    pub(super) fn second(&self) -> Result<Token<'a>, Problem> {
        { self.lexer }.next()
    }

    /// Takes `symbol` if it comes next.
    pub(super) fn accept(&mut self, symbol: &str) -> Result<bool, Problem> {
        let found = self.next.is(symbol);
        if found {
            self.take()?;
        }
        Ok(found)
    }

    pub(super) fn expect(&mut self, symbol: &str) -> Result<Token<'a>, Problem> {
        if self.next.is(symbol) {
            return self.take();
        }
        let mut problem = self.expected(&format!("`{symbol}`"));
        if self.next.line > self.last.line {
            problem.span = Span::new(self.last.span.end, 0);
        }
        Err(problem)
    }

    pub(super) fn name(&mut self) -> Result<Token<'a>, Problem> {
        if self.next.kind == TokenKind::Name { self.take() } else { Err(self.expected("a name")) }
    }

    /// Takes what separates the items of a list in parentheses, and says whether one follows.
    pub(super) fn another_item(&mut self, is_first: bool) -> Result<bool, Problem> {
        if is_first {
            self.expect("(")?;
        } else if !self.next.is(")") && !self.accept(",")? {
            return Err(self.expected("`,` or `)`"));
        }
        Ok(!self.accept(")")?)
    }

    pub(super) fn expected(&self, what: &str) -> Problem {
        let found = match self.next.kind {
            TokenKind::End => "the end of the file".to_owned(),
            TokenKind::String => "a string".to_owned(),
            _ => format!("`{}`", self.next.text),
        };
        self.next.span.problem(format!("expected {what}, found {found}"))
    }
}
