//! `--watch`, with the ways in which editors save.

use std::fs;
use std::os::unix::fs::symlink;

use crate::live::Live;
use crate::support::{Finished, Script};

/// Prints each new value of `value()`, and ends at 0.
fn ticker(value: &str) -> String {
    format!(
        "fn main() {{
            let last = 0;
            while 1 {{
                let now = value();
                if now == 0 {{ return; }}
                if now != last {{ print(now); last = now; }}
                sleep(1);
            }}
        }}
        fn value() {{ return {value}; }}\n"
    )
}

const REDEFINED: &str = "reloaded test.exu: redefined `value`";
const REFUSED: &str = "test.exu was not reloaded; the program runs on unchanged";

fn start(script: &Script) -> Live {
    let mut live = Live::start(script, "--watch");
    live.prints("1");
    live
}

/// Unlike a write in place, it shows the watcher no empty file however slow this machine is.
fn save_by_rename(script: &Script, name: &str, text: &str) {
    fs::write(script.path("new"), text).unwrap();
    fs::rename(script.path("new"), script.path(name)).unwrap();
}

#[test]
fn saves_in_place_and_by_rename_are_both_seen() {
    let script = Script::new(ticker("1"));
    let mut live = start(&script);
    for value in ["2", "3"] {
        save_by_rename(&script, "test.exu", &ticker(value));
        live.prints(value);
        assert_eq!(live.says(""), format!("{REDEFINED}\n"));
    }
    fs::write(script.path("test.exu"), ticker("4")).unwrap();
    live.prints("4");
    fs::write(script.path("test.exu"), ticker("zero()") + "fn zero() {}").unwrap();
    assert_eq!(live.end().0, Some(0));
}

#[test]
fn half_written_wrong_or_missing_file_is_reported_and_changes_nothing() {
    let script = Script::new(ticker("1"));
    let mut live = start(&script);

    let text = ticker("2");
    save_by_rename(&script, "test.exu", &text[..text.len() - 4]);
    assert!(live.says(REFUSED).contains("--> test.exu:10:"));

    save_by_rename(&script, "test.exu", &ticker("3").replace("main()", "main(n)"));
    let arity = "error: the arity of `main` cannot change from 0 to 1 while the program runs";
    assert_eq!(live.says(REFUSED), format!("{arity}\n{REFUSED}\n"));

    fs::remove_file(script.path("test.exu")).unwrap();
    assert!(live.says("waiting for it").starts_with("error: cannot watch test.exu: No such file"));

    save_by_rename(&script, "test.exu", &ticker("4"));
    live.prints("4");
    live.says(REDEFINED);
}

#[test]
fn symlink_is_followed_also_when_it_is_pointed_elsewhere() {
    let script = Script::new(ticker("1"));
    fs::create_dir(script.path("real")).unwrap();
    fs::rename(script.path("test.exu"), script.path("real/a.exu")).unwrap();
    symlink("real/a.exu", script.path("test.exu")).unwrap();
    let mut live = start(&script);

    save_by_rename(&script, "real/a.exu", &ticker("2"));
    live.prints("2");

    fs::write(script.path("real/b.exu"), ticker("3")).unwrap();
    symlink("real/b.exu", script.path("link")).unwrap();
    fs::rename(script.path("link"), script.path("test.exu")).unwrap();
    live.prints("3");
}

#[test]
fn parked_task_finishes_in_the_old_code_which_is_then_freed() {
    let source = |age: &str, go: u8| {
        format!(
            r#"fn worker(c) {{ send(c, 0); recv(c); print("{age}"); send(c, 0); }}
               fn go() {{ return {go}; }}
               fn main() {{
                 let c = chan(0);
                 spawn worker(c); recv(c); print(1);
                 while !go() {{ sleep(1); }}
                 compile(worker); print(versions(worker));
                 send(c, 0); recv(c);
                 while versions(worker) > 1 {{ sleep(1); }}
                 spawn worker(c); recv(c); send(c, 0); recv(c);
               }}"#
        )
    };
    let script = Script::new(source("old", 0));
    let mut live = Live::start(&script, "--watch --jit eager --verify");
    live.prints("1");
    save_by_rename(&script, "test.exu", &source("new", 1));
    ["2", "old", "new"].into_iter().for_each(|line| live.prints(line));
    assert_eq!(live.end().0, Some(0));
}

#[test]
fn only_a_regular_file_can_be_watched() {
    let run = Finished::of(&mut Script::new("").exuvia("run /dev/stdin --watch"));
    run.failed(2, "cannot watch /dev/stdin: it is not a regular file");
}
