//! Tests that measure or limit the whole process.

use std::process::Command;
use std::{env, thread};

/// Runs the calling test again in a process of its own, where `test` is called.
pub fn in_own_process(test: impl FnOnce()) {
    in_own_process_with(&[], test);
}

/// As [`in_own_process`], with these environment variables set there.
pub fn in_own_process_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    const MARK: &str = "EXUVIA_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    let output = child.env(MARK, "1").envs(variables.iter().copied()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let passed = output.status.success() && report.contains("1 passed");
    assert!(passed, "{report}{}", String::from_utf8_lossy(&output.stderr));
}
