//! The tutorial shows what its programs print.

#[path = "../../codecache/examples/tutorial.rs"]
mod tutorial;

use crate::repository::{PAGES, root};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, thread};

const RUST: &str = "codecache/examples/tutorial.rs";
const C: &str = "codecache/capi/examples/tutorial.c";

/// The blocks of the manual that show some program's output, each after that program's path.
fn shown() -> impl Iterator<Item = (&'static str, &'static str)> {
    let blocks = PAGES.iter().flat_map(|it| &it.blocks);
    blocks.filter_map(|it| Some((it.marker.strip_prefix("output of ")?, it.text.as_str())))
}

fn shown_for(program: &str) -> String {
    shown().filter(|(path, _)| *path == program).map(|(_, text)| text).collect()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn rust_tutorial_prints_what_its_page_shows() {
    const IS_CHILD: &str = "EXUVIA_RUN_TUTORIAL";
    // It sets the program's output apart from that of the test harness.
    const FENCE: &str = "=====\n";
    if env::var_os(IS_CHILD).is_some() {
        print!("{FENCE}");
        tutorial::main().unwrap();
        print!("{FENCE}");
        return;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1");
    assert_eq!(output_of(&mut child).split(FENCE).nth(1).unwrap(), shown_for(RUST));
}

#[test]
fn c_tutorial_prints_what_its_page_shows() {
    let folder = tempfile::tempdir().unwrap();
    let [library, program] = ["libexuvia.so.0", "tutorial"].map(|name| folder.path().join(name));
    symlink(env::current_exe().unwrap().with_file_name("libexuvia_capi.so"), &library).unwrap();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.current_dir(root()).args([C, "-std=c11", "-pthread", "-Icodecache/capi/include"]);
    output_of(cc.arg(library).arg("-o").arg(&program));
    let printed = output_of(Command::new(program).env("LD_LIBRARY_PATH", folder.path()));
    assert_eq!(printed, shown_for(C));
}

#[test]
fn no_page_shows_the_output_of_another_program() {
    let unchecked = shown().map(|(path, _)| path).filter(|it| ![RUST, C].contains(it));
    assert_eq!(Vec::from_iter(unchecked), [""; 0]);
}
