//! Errors that are found before the run, and the forms that a source file may take.

use crate::support::{Finished, Script};

#[test]
fn source_error_gives_its_place_and_shows_the_line() {
    let script = Script::new("fn main() {\n    print(1);\n    print(\"é\", nope);\n}\n");
    for command in ["run test.exu", "check test.exu"] {
        let run = Finished::of(&mut script.exuvia(command));
        run.failed(2, "error: there is no variable or function `nope`");
        run.failed(2, "test.exu:3:16");
        run.failed(2, "3 |     print(\"é\", nope);\n  |                ^^^^");
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn each_mistake_is_named_and_placed() {
    for (source, column, message) in [
        ("", 1, "there is no `fn main`"),
        ("let x = 1;", 1, "expected `fn`, found `let`"),
        ("fn main() {} }", 14, "expected `fn`, found `}`"),
        ("fn main() {", 11, "never closed"),
        ("fn main(", 9, "expected a name, found the end of the file"),
        ("fn main() { fn f() {} }", 13, "functions do not nest"),
        ("fn main() {} fn main() {}", 17, "`main` is already defined on line 1"),
        ("fn main(a, a) {}", 12, "already a parameter `a`"),
        ("fn main() { let x = 1\n}", 22, "expected `;`, found `}`"),
        ("fn main() { let x = ; }", 21, "expected an expression"),
        ("fn main() { let x = x; }", 21, "no variable or function `x`"),
        ("fn main() { { let x = 1; } x = 2; }", 28, "no variable `x` to assign to"),
        ("fn main() { main = 1; }", 13, "no variable `main` to assign to"),
        ("fn main() { main(1); }", 13, "`main` takes 0 arguments, but was given 1"),
        ("fn main() { spawn main(1); }", 19, "`main` takes 0 arguments, but was given 1"),
        ("fn main() { send(1); }", 13, "`send` takes 2 arguments, but was given 1"),
        ("fn main() { spawn yield(); }", 19, "the built-in `yield` can only be called"),
        ("fn main() { break; }", 13, "`break` outside a loop"),
        ("fn main() { 1 < 2 < 3; }", 19, "cannot be chained"),
        ("fn main() { let s = \"a\"; }", 21, "only be an argument of `print` or `assert`"),
        ("fn main() { assert(1, 2); }", 23, "expected a string"),
        ("fn main() { print(1 2); }", 21, "expected `,` or `)`"),
        ("fn main() { print(\"a); }", 19, "not closed"),
        ("fn main() { print(\"\\é\"); }", 20, "unknown escape"),
        ("fn main() { 18446744073709551616; }", 13, "does not fit in 64 bits"),
        ("fn main() { 0x; }", 13, "not a decimal or `0x` hexadecimal integer"),
        ("fn main() { 12ab; }", 13, "not a decimal or `0x` hexadecimal integer"),
        ("fn main() { 1 § 2; }", 15, "unexpected character '§'"),
    ] {
        let error = exuvia::Program::parse("test.exu", source).expect_err(source);
        assert_eq!((error.line, error.column), (1, column), "{error}");
        assert!(error.message.contains(message), "{error}");
    }
}

#[test]
fn check_runs_nothing() {
    Finished::of(&mut Script::new("fn main(n) { print(1 / 0); }").exuvia("check test.exu"))
        .printed("");
}

const CLEAN: &str = "// ¡ünïcode ✓!\nfn main() {\n    print(\"✓ é\");\n    assert(0);\n} // end\n";

#[test]
fn line_endings_marks_and_tabs_change_nothing() {
    let clean = Script::new(CLEAN).run("");
    clean.failed(1, "at main (test.exu:4)");
    assert_eq!(clean.stdout, "✓ é\n");
    for source in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("    ", "\t"),
        CLEAN.trim_end().to_owned(),
    ] {
        let run = Script::new(&source).run("");
        assert_eq!((&run.stdout, &run.stderr), (&clean.stdout, &clean.stderr), "{source:?}");
    }
}

#[test]
fn lone_carriage_return_is_refused_and_hides_no_code_in_a_comment() {
    let run = Script::new("fn main() { // greet\rprint(1);\n}").run("");
    run.failed(2, "lines must end in LF or CRLF");
    run.failed(2, "test.exu:1:21");
}

#[test]
fn other_encodings_are_named_as_the_cause() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let latin1 = b"fn main() {\n  print(\"caf\xe9\");\n}".to_vec();
    for (source, place) in [
        (utf16("\u{feff}fn main() {}"), "test.exu:1:1"),
        (utf16("fn main() {}"), "test.exu:1:2"),
        (latin1, "test.exu:2:13"),
    ] {
        let run = Script::new(source).run("");
        run.failed(2, "UTF-8");
        run.failed(2, place);
    }
}

#[test]
fn error_on_a_huge_line_shows_only_its_surroundings() {
    let run = Script::new(format!("fn main() {{ {} nope; }}", "1;".repeat(100_000))).run("");
    run.failed(2, "test.exu:1:200014");
    assert!(run.stderr.len() < 1000, "{} bytes", run.stderr.len());
}
