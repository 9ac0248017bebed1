//! Expressions, statements and calls, compiled and interpreted.

use crate::support::{prints_everywhere, prints_in_all_modes, repeated};

const EDGES: [i64; 11] = [0, 1, -1, 2, -7, 10, 63, 64, 65, i64::MAX, i64::MIN];

#[test]
fn binary_operators_agree_with_rust_at_the_edges() {
    type Reference = fn(i64, i64) -> i64;
    let operators: [(&str, Reference); 18] = [
        ("*", i64::wrapping_mul),
        ("/", i64::wrapping_div),
        ("%", i64::wrapping_rem),
        ("+", i64::wrapping_add),
        ("-", i64::wrapping_sub),
        ("<<", |a, b| a << b.rem_euclid(64)),
        (">>", |a, b| a >> b.rem_euclid(64)),
        ("&", |a, b| a & b),
        ("^", |a, b| a ^ b),
        ("|", |a, b| a | b),
        ("==", |a, b| (a == b).into()),
        ("!=", |a, b| (a != b).into()),
        ("<", |a, b| (a < b).into()),
        ("<=", |a, b| (a <= b).into()),
        (">", |a, b| (a > b).into()),
        (">=", |a, b| (a >= b).into()),
        ("&&", |a, b| (a != 0 && b != 0).into()),
        ("||", |a, b| (a != 0 || b != 0).into()),
    ];
    let edge = repeated(EDGES.len(), |i| format!("if i == {i} {{ return {}; }}", EDGES[i]));
    let mut source = format!("fn edge(i) {{ {edge} }}\n");
    let (mut calls, mut expected) = (String::new(), String::new());
    for (index, (operator, reference)) in operators.into_iter().enumerate() {
        // The right side both as a variable and as a constant, for which the JIT has short cuts.
        let rights = EDGES.into_iter().enumerate();
        let rights: Vec<_> = rights.filter(|&(_, b)| b != 0 || !"/%".contains(operator)).collect();
        let prints =
            rights.iter().map(|(i, b)| format!("print(a {operator} edge({i}), a {operator} {b});"));
        source += &format!("fn op{index}(a) {{ {} }}\n", prints.collect::<String>());
        calls += &format!("for i in 0..{} {{ op{index}(edge(i)); }}\n", EDGES.len());
        for a in EDGES {
            expected.extend(rights.iter().map(|&(_, b)| format!("{0} {0}\n", reference(a, b))));
        }
    }
    prints_in_all_modes(&format!("{source} fn main() {{ {calls} }}"), &expected);
}

#[test]
fn precedence_and_literals_are_rusts() {
    prints_in_all_modes(
        "fn main() {
            print(1 + 2 * 3, (1 + 2) * 3, 10 - 4 - 3, 100 / 10 / 5, 1 << 2 + 1, 6 & 3 << 1);
            print(1 | 2 ^ 3 & 2, 2 | 1 == 3, 1 || 0 && 0, 1 < 2 && 2 < 3, (1 < 2) == 1);
            print(-2 * -3, - -4, !0, !5, !!5, !0 + 1, -7 / 2, -7 % 2);
            print(1_000, 0xff, 0xDead_beef, 007, 0xffff_ffff_ffff_ffff, -9223372036854775808);
        }",
        "7 9 3 2 8 6\n1 1 1 1 1\n6 4 1 0 1 2 -3 -1\n1000 255 3735928559 7 -1 -9223372036854775808\n",
    );
}

#[test]
fn constant_that_spells_an_epilogue_is_left_alone() {
    prints_in_all_modes(
        "fn f(x) { if 0 { return 1; } return x + 0xc35dec8948; } fn main() { print(f(0)); }",
        &format!("{}\n", 0xc3_5dec_8948_i64),
    );
}

#[test]
fn evaluation_is_left_to_right_and_logic_is_lazy() {
    prints_in_all_modes(
        "fn say(x) { print(x); return x; }
         fn pair(a, b) { return a - b; }
         fn main() {
            print(pair(say(1), say(2)) * say(3));
            print(say(0) && say(4), say(5) || say(6));
            let x = 0;
            x = 1 && x;
            for i in say(7)..say(9) { x += 1; }
            print(x);
         }",
        "1\n2\n3\n-3\n0\n5\n0 1\n7\n9\n2\n",
    );
}

#[test]
fn scopes_shadow_and_end() {
    prints_in_all_modes(
        "fn value() { return 1; }
         fn spin() { return 2; }
         fn main() {
            let x = value();
            let x = x + 10;
            if x { let x = x + 100; x -= 1; print(x); }
            { let value = 5; let done = 6; print(value, done); }
            let y = x;
            y += 1;
            print(x, y, value(), spin());
         }",
        "110\n5 6\n11 12 1 2\n",
    );
}

#[test]
fn loops_break_continue_and_fix_their_bounds() {
    prints_everywhere(
        "fn test() {
            let n = 3;
            for i in 0..n { n += 10; print(i); i = 100; }
            for i in 5..5 { print(99); }
            for i in 5..-5 { print(99); }
            for i in 9223372036854775806..9223372036854775807 { print(i); }
            let total = 0;
            for i in 0..10 {
                if i % 2 { continue; }
                let j = 0;
                while 1 {
                    j += 1;
                    if j > i { break; } else if j == 2 { continue; }
                    total += j;
                }
                if i == 6 { break; }
            }
            while 1 { print(n, total); return; print(99); }
         }",
        "0\n1\n2\n9223372036854775806\n33 28\n",
    );
}

#[test]
fn functions_without_a_value_give_zero() {
    prints_in_all_modes(
        "fn main() { print(bare(), empty(), sign(-4), sign(0), sign(4), assert(1), yield()); }
         fn bare() { return; }
         fn empty() {}
         fn sign(x,) { if x < 0 { return -1; } else if x > 0 { return 1; } }",
        "0 0 -1 0 1 0 0\n",
    );
}

#[test]
fn function_values_can_be_called_spawned_and_continued() {
    prints_everywhere(
        "fn double(x) { return 2 * x; }
         fn apply(f, x) { return f(f(x)); }
         fn tell(out, x) { send(out, x); }
         fn test() {
            let f = double;
            let g = tell;
            let out = chan(0);
            spawn g(out, 4);
            print(apply(f, 3), resume(cont f(5), 0), recv(out), f == double, f == g);
         }",
        "12 10 4 1 0\n",
    );
}

#[test]
fn arguments_arrive_in_order_at_every_arity_and_between_tiers() {
    let (mut source, mut calls, mut expected) = (String::new(), String::new(), String::new());
    for arity in [1, 4, 5, 6, 7, 64] {
        let parameters = repeated(arity - 1, |i| format!(", p{i}"));
        let args = repeated(arity - 1, |i| format!(", {}", i + 1));
        let sum = repeated(arity - 1, |i| format!(" + p{i} * {}", i + 1));
        source += &format!(
            "fn f{arity}(out{parameters}) {{ send(out, 0{sum}); }}
             fn call{arity}(out) {{
                let f = f{arity};
                f{arity}(out{args});
                f(out{args});
                resume(cont f(out{args}), 0);
                spawn f(out{args});
                print(recv(out), recv(out), recv(out), recv(out));
             }}\n"
        );
        calls += &format!(
            "call{arity}(out); compile(call{arity}); call{arity}(out);
             compile(f{arity}); call{arity}(out); f{arity}(out{args}); print(recv(out));\n"
        );
        let answer: usize = (1..arity).map(|i| i * i).sum();
        expected +=
            &(format!("{answer} {answer} {answer} {answer}\n").repeat(3) + &format!("{answer}\n"));
    }
    prints_in_all_modes(&format!("{source} fn main() {{ let out = chan(4); {calls} }}"), &expected);
}

#[test]
fn many_variables_survive_calls_and_switches() {
    for count in [20, 100, 1500] {
        let lets = repeated(count, |i| format!("let v{i} = n + {i};"));
        let sum = repeated(count, |i| format!(" + v{i}"));
        let source = format!(
            "fn wide(n) {{ {lets} for i in 0..3 {{ yield(); v0 += 1; }} print(0{sum}); }}
             fn test() {{ wide(1); }}"
        );
        let source = format!("{source}\n{}", crate::support::PLACES[1]);
        prints_in_all_modes(&source, &format!("{}\n", count * (count + 1) / 2 + 3));
    }
}

#[test]
fn ten_thousand_frames_fit_on_every_stack() {
    prints_everywhere(
        "fn dive(n, a, b) {
            if n == 0 { yield(); return 0; }
            let c = a + b;
            let d = a - b;
            return 1 + dive(n - 1, c, d);
         }
         fn test() { print(dive(10000, 1, 2)); }",
        "10000\n",
    );
}

#[test]
fn print_joins_items_and_reads_escapes() {
    prints_in_all_modes(
        r#"fn main() { print(); print("", ""); print(1, "a\tb\n", -2, "\"\\", "// {} %d é"); }"#,
        "\n \n1 a\tb\n -2 \"\\ // {} %d é\n",
    );
}
