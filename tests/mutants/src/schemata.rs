//! Rewrites a source file so that it has all its mutants, each behind a switch. `a + b` becomes
//!
//! ```text
//! (if !is_on(18) { if !is_on(17) { a + b } else { (a) - (b) } } else { (a) * (b) })
//! ```
//!
//! The original comes first, so that the compiler blames a mutant whose type differs. Operands keep their grouping.

use crate::mutant::{Genre, Mutant, Position};
use anyhow::Result;
use proc_macro2::Span;
use std::iter::Peekable;
use std::ops::Range;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{BinOp, Expr, ReturnType};

type Bytes = Range<usize>;
/// Each after the number of its mutant.
pub(crate) type Places = Vec<(usize, Bytes)>;

/// A rewritten file.
#[derive(Default)]
pub(crate) struct Schema {
    pub(crate) text: String,
    /// Where each mutant's own code lies.
    pub(crate) mutations: Places,
    /// Where each mutant's switch lies, with both its sides. The inner ones come first.
    pub(crate) switches: Places,
    /// The mutants that cannot compile, where the compiler would not point at them, and why.
    pub(crate) malformed: Vec<(usize, &'static str)>,
}

pub(crate) fn rewrite(source: &str, mutants: &[&Mutant]) -> Result<Schema> {
    let mut finder = Finder { source, mutants, sites: Vec::new(), malformed: Vec::new() };
    finder.visit_file(&syn::parse_file(source)?);
    // The sort is stable, so of two sites with the same bytes the outer stays first.
    finder.sites.sort_by_key(|it| (it.bytes.start, usize::MAX - it.bytes.end));
    let schema = Schema { malformed: finder.malformed, ..Schema::default() };
    let mut writer = Writer { source, sites: finder.sites.into_iter().peekable(), schema };
    writer.copy(0..source.len());
    Ok(writer.schema)
}

/// A piece of source that has mutants.
struct Site {
    bytes: Bytes,
    form: Form,
    /// The number and the code of each mutant.
    mutations: Vec<(usize, String)>,
}

enum Form {
    Expression,
    /// The body of a function.
    Body,
    /// The body of a function that returns `impl Iterator`.
    Iterator,
    /// An operator that cannot panic. Its mutants count as reached only where they give another result.
    Pure {
        left: Bytes,
        operator: String,
        right: Bytes,
    },
    /// The pattern of an arm, which its mutant skips.
    Pattern,
}

struct Finder<'a> {
    source: &'a str,
    mutants: &'a [&'a Mutant],
    sites: Vec<Site>,
    malformed: Vec<(usize, &'static str)>,
}

impl<'a> Finder<'a> {
    fn text(&self, node: &impl Spanned) -> &'a str {
        &self.source[node.span().byte_range()]
    }

    fn at(&self, genre: Genre, span: Span) -> impl Iterator<Item = &'a Mutant> + use<'a> {
        let start = Position { line: span.start().line, column: span.start().column + 1 };
        self.mutants.iter().copied().filter(move |it| it.genre == genre && it.span.start == start)
    }

    /// `mutate` makes a mutant's code from its replacement.
    fn add(
        &mut self,
        mutants: impl Iterator<Item = &'a Mutant>,
        bytes: Bytes,
        form: Form,
        mutate: impl Fn(&str) -> String,
    ) {
        let mutations = Vec::from_iter(mutants.map(|it| (it.number, mutate(&it.replacement))));
        if !mutations.is_empty() {
            self.sites.push(Site { bytes, form, mutations });
        }
    }

    fn add_body(&mut self, signature: &syn::Signature, body: &syn::Block) {
        let Some(first) = body.stmts.first() else { return };
        let form = match &signature.output {
            ReturnType::Type(_, it) if self.text(it).starts_with("impl Iterator") => Form::Iterator,
            _ => Form::Body,
        };
        let braces = body.span().byte_range();
        let inside = braces.start + 1..braces.end - 1;
        self.add(self.at(Genre::FnValue, first.span()), inside, form, str::to_owned);
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_item_fn(&mut self, it: &syn::ItemFn) {
        self.add_body(&it.sig, &it.block);
        visit::visit_item_fn(self, it);
    }

    fn visit_impl_item_fn(&mut self, it: &syn::ImplItemFn) {
        self.add_body(&it.sig, &it.block);
        visit::visit_impl_item_fn(self, it);
    }

    fn visit_trait_item_fn(&mut self, it: &syn::TraitItemFn) {
        it.default.iter().for_each(|body| self.add_body(&it.sig, body));
        visit::visit_trait_item_fn(self, it);
    }

    fn visit_expr_binary(&mut self, it: &syn::ExprBinary) {
        use BinOp::{BitAnd, BitOr, BitXor, Ge, Gt, Le, Lt};
        let (mutants, bytes) =
            (self.at(Genre::BinaryOperator, it.op.span()), it.span().byte_range());
        if has_let(&it.left) || has_let(&it.right) {
            self.malformed.extend(mutants.map(|it| (it.number, "`||` in a chain with `let`")));
        } else if let Lt(_) | Le(_) | Gt(_) | Ge(_) | BitAnd(_) | BitOr(_) | BitXor(_) = it.op {
            let (left, right) = (it.left.span().byte_range(), it.right.span().byte_range());
            let form = Form::Pure { left, operator: self.text(&it.op).into(), right };
            self.add(mutants, bytes, form, |operator| format!("*left {operator} *right"));
        } else {
            let (left, right) = (self.text(&it.left), self.text(&it.right));
            self.add(mutants, bytes, Form::Expression, |new| format!("({left}) {new} ({right})"));
        }
        visit::visit_expr_binary(self, it);
    }

    fn visit_expr_unary(&mut self, it: &syn::ExprUnary) {
        let (mutants, operand) = (self.at(Genre::UnaryOperator, it.op.span()), self.text(&it.expr));
        self.add(mutants, it.span().byte_range(), Form::Expression, |_| operand.into());
        visit::visit_expr_unary(self, it);
    }

    fn visit_expr_match(&mut self, it: &syn::ExprMatch) {
        let has_default =
            it.arms.iter().any(|arm| self.text(&arm.pat) == "_" && arm.guard.is_none());
        for arm in &it.arms {
            let deletion = self.at(Genre::MatchArm, arm.span());
            if has_default {
                self.add(deletion, arm.pat.span().byte_range(), Form::Pattern, str::to_owned);
            } else {
                self.malformed.extend(deletion.map(|it| (it.number, "the match needs this arm")));
            }
            if let Some((_, guard)) = &arm.guard {
                let mutants = self.at(Genre::MatchArmGuard, guard.span());
                self.add(mutants, guard.span().byte_range(), Form::Expression, str::to_owned);
            }
        }
        visit::visit_expr_match(self, it);
    }

    fn visit_expr_struct(&mut self, it: &syn::ExprStruct) {
        let (source, whole) = (self.source, it.span().byte_range());
        for field in it.fields.pairs() {
            let cut = field.span().byte_range();
            let rest =
                |_: &str| [&source[whole.start..cut.start], &source[cut.end..whole.end]].concat();
            self.add(
                self.at(Genre::StructField, field.span()),
                whole.clone(),
                Form::Expression,
                rest,
            );
        }
        visit::visit_expr_struct(self, it);
    }
}

fn has_let(condition: &Expr) -> bool {
    match condition {
        Expr::Let(_) => true,
        Expr::Binary(it) => has_let(&it.left) || has_let(&it.right),
        _ => false,
    }
}

struct Writer<'a> {
    source: &'a str,
    /// Those that have not been written, with each before those within it.
    sites: Peekable<std::vec::IntoIter<Site>>,
    schema: Schema,
}

impl Writer<'_> {
    fn push(&mut self, text: &str) {
        self.schema.text.push_str(text);
    }

    /// Writes this part of the source, with a switch at each site in it.
    fn copy(&mut self, mut bytes: Bytes) {
        while let Some(site) = self.sites.next_if(|it| it.bytes.end <= bytes.end) {
            self.push(&self.source[bytes.start..site.bytes.start]);
            let start = self.schema.text.len();
            self.switch(&site);
            let switch = start..self.schema.text.len();
            self.schema.switches.extend(site.mutations.iter().map(|it| (it.0, switch.clone())));
            bytes.start = site.bytes.end;
        }
        self.push(&self.source[bytes]);
    }

    fn switch(&mut self, site: &Site) {
        match &site.form {
            Form::Pattern => {
                self.copy(site.bytes.clone());
                self.push(&format!(" if !::mutant_switch::is_on({})", site.mutations[0].0));
            }
            Form::Pure { left, right, .. } => {
                self.push("(match (&(");
                self.copy(left.clone());
                self.push("), &(");
                self.copy(right.clone());
                self.push(")) { (left, right) => ");
                self.choice(site, &site.mutations);
                self.push("})");
            }
            Form::Expression | Form::Body | Form::Iterator => {
                self.push("(");
                self.choice(site, &site.mutations);
                self.push(")");
            }
        }
    }

    /// Writes an expression that chooses between the original and these of its mutations.
    fn choice(&mut self, site: &Site, mutations: &[(usize, String)]) {
        let Some(((number, code), others)) = mutations.split_last() else {
            return match &site.form {
                Form::Pure { operator, .. } => self.push(&format!("*left {operator} *right")),
                _ => self.copy(site.bytes.clone()),
            };
        };
        let (original, mutated, end) = match site.form {
            Form::Iterator => {
                ("::mutant_switch::Either::Original({", "::mutant_switch::Either::Mutated({", "})")
            }
            // Or `unsafe { a } == b` would begin with a statement.
            Form::Expression => ("(", "(", ")"),
            _ => ("", "", ""),
        };
        let differs = match &site.form {
            Form::Pure { operator, .. } => format!("(*left {operator} *right) != ({code}) && "),
            _ => String::new(),
        };
        self.push(&format!("if !({differs}::mutant_switch::is_on({number})) {{ {original}"));
        self.choice(site, others);
        self.push(&format!("{end} }} else "));
        let start = self.schema.text.len();
        self.push(&format!("{{ {mutated}{code}{end} }}"));
        self.schema.mutations.push((*number, start..self.schema.text.len()));
    }
}
