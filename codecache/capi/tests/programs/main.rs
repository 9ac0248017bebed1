//! The C programs beside this file, built with `cc` against the shared library. `.ci/capi` builds them in every other
//! way, and the C++ ones.

// musl has no `swapcontext`.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

fn succeeds(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{out}{errors}", output.status);
}

/// `command` is a source file, and then any arguments.
fn passes(command: &str) {
    let (source, arguments) = command.split_once(' ').unwrap_or((command, ""));
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let [library, program] = ["libexuvia.so.0", "program"].map(|name| folder.path().join(name));
    symlink(env::current_exe().unwrap().with_file_name("libexuvia_capi.so"), &library).unwrap();
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.args(["-std=c11", "-O1", "-pthread", "-I"]).arg(package.join("include"));
    succeeds(cc.arg(package.join(source)).arg(library).arg("-o").arg(&program));

    // An emulator, with its arguments.
    let runner = env::var("EXUVIA_RUNNER").unwrap_or_default();
    let mut run = Command::new("env");
    run.args(runner.split_whitespace()).arg(program).args(arguments.split_whitespace());
    succeeds(run.env("LD_LIBRARY_PATH", folder.path()).current_dir(&folder));
}

#[test]
fn fibers_outlive_two_thousand_versions() {
    passes("examples/fibers.c");
}

#[test]
fn address_in_a_register_keeps_its_body_however_the_stack_is_left() {
    passes("tests/programs/registers.c");
}

#[test]
fn misuse_is_refused_with_its_reason() {
    passes("tests/programs/misuse.c");
}

#[test]
fn body_lives_exactly_while_it_is_held() {
    passes("tests/programs/lifetimes.c");
}

#[test]
fn code_is_patched_and_invalidated() {
    passes("tests/programs/changing.c");
}

#[test]
fn collector_finds_and_moves_its_roots() {
    passes("tests/programs/roots.c");
}

#[test]
fn observers_and_tools_hear_of_a_body() {
    passes("tests/programs/tools.c");
}

#[test]
fn calls_keep_errno_and_work_once_cancelled_and_in_a_keys_destructor() {
    passes("tests/programs/manners.c");
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "CI emulates this target, and qemu cannot fork beside busy threads"
)]
fn child_uses_the_tools_whatever_other_threads_held() {
    passes("tests/programs/manners.c forks");
}

#[test]
fn data_is_ordered_between_publishers_callers_and_collectors() {
    passes("tests/programs/ordering.c");
}

#[test]
fn locals_are_found_on_every_kind_of_stack() {
    passes("tests/programs/checkers.c");
}

#[test]
fn signed_return_address_is_never_replaced() {
    passes("tests/programs/signing.c");
}

#[test]
fn thread_may_end_or_jump_inside_any_scope() {
    passes("tests/programs/thread_life.c");
}

#[test]
fn snippets_of_the_manual_do_what_it_says() {
    passes("tests/programs/manual.c");
}

#[test]
fn hello_gets_its_answer() {
    passes("examples/hello.c");
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "CI emulates this target, and qemu's own thread cannot be examined"
)]
fn freed_function_outlives_the_threads_and_fibers_inside_it() {
    passes("tests/programs/allocator.c");
}

#[test]
fn inline_functions_call_the_library_only_when_they_must() {
    passes("tests/programs/inlined.c");
}

#[test]
fn call_asks_nothing_of_its_thread_or_fiber() {
    passes("tests/programs/calls.c");
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "CI emulates this target, and qemu's own thread cannot be examined"
)]
fn any_memory_is_handed_over_and_finished_code_is_rewritten() {
    passes("tests/programs/memory.c");
}
