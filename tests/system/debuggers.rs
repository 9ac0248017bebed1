//! `--debug-info` under the real gdb and lldb.

use crate::support::{EXUVIA, Script};

#[derive(Clone, Copy, PartialEq)]
enum Debugger {
    Gdb,
    Lldb,
}

/// What a debugger said in answer to each command, in order.
struct Session {
    debugger: Debugger,
    replies: std::vec::IntoIter<String>,
}

impl Debugger {
    /// Runs the script with `--debug-info`. Apart from `hits`, which lists the breakpoints, the
    /// commands are ones that both debuggers know.
    fn run(self, script: &Script, options: &str, commands: &[&str]) -> Session {
        let (tool, prompt, option, hits, preamble): (_, _, _, _, &[_]) = match self {
            Self::Gdb => (
                "gdb",
                "\n+",
                "-ex",
                "info breakpoints",
                &["-ex", "set breakpoint pending on", "-ex", "set trace-commands on"],
            ),
            Self::Lldb => ("lldb", "\n(lldb) ", "-o", "breakpoint list", &[]),
        };
        let mut args = [&["--batch"], preamble].concat();
        for &command in commands {
            args.extend([option, if command == "hits" { hits } else { command }]);
        }
        args.push(if self == Self::Gdb { "--args" } else { "--" });
        args.extend([EXUVIA, "run", "test.exu", "--debug-info"]);
        args.extend(options.split(' '));

        let output = format!("\n{}", script.run_tool(tool, args));
        println!("{output}");
        let replies: Vec<_> = output.split(prompt).map(str::to_owned).collect();
        let ours = replies.len().checked_sub(commands.len()).expect("a reply to each command");
        Session { debugger: self, replies: Vec::from(&replies[ours..]).into_iter() }
    }
}

impl Session {
    /// The reply to the next `command`, passing over those before it.
    #[track_caller]
    fn reply(&mut self, command: &str) -> String {
        self.replies.find(|reply| reply.starts_with(command)).expect("the command was given")
    }

    /// The frames of the next `bt`: a guest's as `name:line`, and the others as they were shown.
    #[track_caller]
    fn backtrace(&mut self) -> Vec<String> {
        let reply = self.reply("bt");
        let frames = reply.lines().filter(|line| line.starts_with('#') || line.contains("frame #"));
        let shorten = |frame: &str| {
            let (before, line) = frame.split_once(" at test.exu:")?;
            let name = before.trim_end_matches(" ()").rsplit([' ', '`']).next()?;
            Some(format!("{name}:{line}"))
        };
        frames.map(|frame| shorten(frame).unwrap_or_else(|| frame.to_owned())).collect()
    }

    /// Asserts that the next `bt` starts with these frames.
    #[track_caller]
    fn is_in(&mut self, expected: &[&str]) {
        assert_eq!(self.backtrace()[..expected.len()], *expected);
    }

    /// How often each breakpoint was hit.
    #[track_caller]
    fn hits(&mut self) -> Vec<u32> {
        let count_after = |text: &str, label| {
            let counts = text.split(label).skip(1).map(|rest| rest.split_whitespace().next());
            counts.map(|count| count.unwrap().parse().unwrap()).collect::<Vec<u32>>()
        };
        if self.debugger == Debugger::Gdb {
            return count_after(&self.reply("info breakpoints"), "already hit ");
        }
        // lldb gives each a paragraph. Its total comes first, unless every location has been freed.
        let reply = self.reply("breakpoint list");
        let paragraphs = reply.trim_end().split("\n\n");
        paragraphs.map(|text| count_after(text, "hit count = ")[0]).collect()
    }
}

/// Three rounds of one call chain. After each, its code is recompiled and the old code freed.
const ROUNDS: &str = r#"fn leaf(n) {
    let doubled = n * 2;
    print("leaf", doubled);
    return doubled;
}
fn middle(n) {
    let value = leaf(n);
    print("middle", value);
    return value;
}
fn task(n, out) {
    let value = resume(cont middle(n), 0);
    send(out, value);
}
fn main() {
    let out = chan(0);
    for round in 1..4 {
        spawn task(round, out);
        assert(recv(out) == round * 2);
        recompile(leaf);
        recompile(middle);
        reclaim();
        assert(versions(leaf) == 1 && versions(middle) == 1);
    }
    print("finished");
}
"#;

fn guest_source_can_be_debugged_in_every_version(debugger: Debugger) {
    let round = ["bt", "list leaf", "next", "bt 1", "finish", "bt 1", "continue", "bt 1"];
    let mut commands = vec!["b leaf", "b test.exu:13", "run"];
    commands.extend([&round[..], &["continue"]].concat().repeat(3));
    commands.push("hits");
    let mut session = debugger.run(&Script::new(ROUNDS), "--carriers 1", &commands);

    for _ in 0..3 {
        let frames = session.backtrace();
        assert_eq!(frames[..2], ["leaf:2", "middle:7"]);
        // Through the base of the continuation, then that of the task, to the carrier's thread.
        let mut older = frames.iter();
        for frame in ["task:12", "continuations::scheduler", "start_thread"] {
            assert!(older.any(|shown| shown.contains(frame)), "no {frame} in {frames:#?}");
        }
        assert!(session.reply("list").contains(r#"print("leaf", doubled);"#));
        session.is_in(&["leaf:3"]);
        // The call is the last instruction of its line, or nearly.
        assert!(matches!(&*session.backtrace()[0], "middle:7" | "middle:8"));
        session.is_in(&["task:13"]);
    }
    assert!(session.reply("continue").contains("finished"));
    assert_eq!(session.hits(), [3, 3]);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_breaks_lists_steps_and_unwinds_in_every_version() {
    guest_source_can_be_debugged_in_every_version(Debugger::Gdb);
}

#[test]
#[ignore = "needs lldb"]
fn lldb_breaks_lists_steps_and_unwinds_in_every_version() {
    guest_source_can_be_debugged_in_every_version(Debugger::Lldb);
}

/// `first` is freed, and `second`, which is other code, takes its place.
const SUCCESSION: &str = r#"fn first(n) {
    return n + 1;
}
fn second(n) {
    return 0x7fff_ffff - n;
}
fn long(n) {
    print(n, n, n, n, n, n, n, n);
    return n;
}
fn main() {
    assert(first(1) == 2);
    redefine(first, long);
    reclaim();
    assert(second(2) == 0x7fff_fffd);
    print("finished");
}
"#;

fn reused_address_shows_and_runs_its_new_code(debugger: Debugger) {
    let commands = [
        "b test.exu:2",
        "b second",
        "run",
        "bt 2",
        "p/x $pc",
        "continue",
        "bt 2",
        "p/x $pc",
        "continue",
        "hits",
    ];
    let mut session = debugger.run(&Script::new(SUCCESSION), "--carriers 1", &commands);
    let [first, second] = [["first:2", "main:12"], ["second:5", "main:15"]].map(|frames| {
        session.is_in(&frames);
        let reply = session.reply("p/x");
        u64::from_str_radix(reply.rsplit("0x").next().unwrap().trim(), 16).unwrap()
    });
    assert_eq!(first, second, "the address was not reused");
    assert!(session.reply("continue").contains("finished"));
    assert_eq!(session.hits(), [1, 1]);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_leaves_no_breakpoint_behind_at_a_reused_address() {
    reused_address_shows_and_runs_its_new_code(Debugger::Gdb);
}

#[test]
#[ignore = "needs lldb"]
fn lldb_leaves_no_breakpoint_behind_at_a_reused_address() {
    reused_address_shows_and_runs_its_new_code(Debugger::Lldb);
}

/// A task is parked in `waiter` while that is recompiled and a cycle runs.
const PARKED: &str = r#"fn waiter(go) {
    send(go, 0);
    recv(go);
    print("woken");
    send(go, 0);
}
fn main() {
    let go = chan(0);
    spawn waiter(go);
    recv(go);
    recompile(waiter);
    reclaim();
    print("versions", versions(waiter));
    send(go, 0);
    recv(go);
}
"#;

fn breakpoint_set_late_is_hit_in_a_retired_body(debugger: Debugger) {
    let commands = ["b test.exu:14", "run", "b test.exu:4", "continue", "bt 1", "continue", "hits"];
    let mut session = debugger.run(&Script::new(PARKED), "--carriers 1", &commands);
    assert!(session.reply("run").contains("versions 2"));
    session.is_in(&["waiter:4"]);
    assert_eq!(session.hits(), [1, 1]);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_stops_a_parked_task_in_its_retired_body() {
    breakpoint_set_late_is_hit_in_a_retired_body(Debugger::Gdb);
}

#[test]
#[ignore = "needs lldb"]
fn lldb_stops_a_parked_task_in_its_retired_body() {
    breakpoint_set_late_is_hit_in_a_retired_body(Debugger::Lldb);
}

/// Four tasks make 100 calls of `leaf` in all, and sleep between them while the code is churned.
const CHURNED: &str = r#"fn leaf(n) {
    return n * 3;
}
fn task(out) {
    let sum = 0;
    for i in 0..25 { sum += leaf(i); sleep(1); }
    recompile(leaf);
    send(out, sum);
}
fn main() {
    let out = chan(0);
    for i in 0..4 { spawn task(out); }
    print("sum", recv(out) + recv(out) + recv(out) + recv(out));
}
"#;

fn no_hit_is_lost_under_churn(debugger: Debugger, never_stop: &str) {
    let options = "--carriers 2 --recompile-every 1ms --code-cache 4KiB --stats-json stats.json";
    let script = Script::new(CHURNED);
    let commands = ["b test.exu:2", never_stop, "b test.exu:11", "run", "continue", "hits"];
    let mut session = debugger.run(&script, options, &commands);
    assert!(session.reply("continue").contains("sum 3600"));
    assert_eq!(session.hits(), [100, 1]);
    assert!(script.stats().unwrap()["bodies_freed"] > 0);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_loses_no_hit_while_other_threads_recompile_and_free() {
    no_hit_is_lost_under_churn(Debugger::Gdb, "ignore 1 1000");
}

#[test]
#[ignore = "needs lldb"]
fn lldb_loses_no_hit_while_other_threads_recompile_and_free() {
    no_hit_is_lost_under_churn(Debugger::Lldb, "breakpoint modify --auto-continue true 1");
}

/// More functions than are described one by one. `f600` and `f601` share an object, and each line
/// `n + 1` defines `fn`. The last few wait for a batch.
fn crowd() -> Script {
    let functions = (0..760).map(|n| format!("fn f{n}(n) {{ return n + {n}; }}\n"));
    let calls = (0..760).map(|n| format!("f{n}(0); "));
    let (functions, calls) = (String::from_iter(functions), String::from_iter(calls));
    Script::new(format!(
        "{functions}fn main() {{ {calls}\n\
         f600(0); redefine(f600, f0); reclaim(); f600(0);\n\
         f601(0); f759(0); print(\"finished\"); }}\n"
    ))
}

fn bodies_in_a_batch_have_names_lines_and_frames(debugger: Debugger) {
    let commands = [
        "b test.exu:762",
        "run",
        "b f600",
        "b f601",
        "continue",
        "bt 2",
        "continue",
        "bt 2",
        "continue",
    ];
    let mut session = debugger.run(&crowd(), "--carriers 1", &commands);
    session.is_in(&["f600:601", "main:762"]);
    // Its object has been written again without its neighbour.
    session.is_in(&["f601:602", "main:763"]);
    assert!(session.reply("continue").contains("finished"));
}

#[test]
#[ignore = "needs gdb"]
fn gdb_breaks_and_unwinds_in_a_batch_before_and_after_a_free() {
    bodies_in_a_batch_have_names_lines_and_frames(Debugger::Gdb);
}

#[test]
#[ignore = "needs lldb"]
fn lldb_breaks_and_unwinds_in_a_batch_before_and_after_a_free() {
    bodies_in_a_batch_have_names_lines_and_frames(Debugger::Lldb);
}

#[test]
#[ignore = "needs gdb"]
fn gdb_stops_in_the_newest_of_many_bodies_when_they_are_unbatched() {
    let commands = ["set environment EXUVIA_GDB_UNBATCHED 1", "b f759", "run", "bt 2"];
    Debugger::Gdb.run(&crowd(), "--carriers 1", &commands).is_in(&["f759:760", "main:761"]);
}

#[test]
fn debug_info_and_jitdump_change_no_result() {
    let script = Script::new(ROUNDS);
    let expected = script.run("").success().to_owned();
    script.run("--debug-info --jitdump --verify").printed(&expected);
    // Churn can retire a body between the program's `reclaim` and its count.
    let uncounted = Script::new(ROUNDS.replace(") == 1", ") >= 1"));
    uncounted.run("--debug-info --jitdump --recompile-every 1ms --verify").printed(&expected);
}
