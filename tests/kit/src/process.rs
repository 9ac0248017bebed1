//! Tests that measure or limit the whole process.

use std::process::{Command, Output};
use std::{env, thread};

/// Runs the calling test again in a process of its own, where `test` is called.
pub fn in_own_process(test: impl FnOnce()) {
    in_own_process_with(&[], test);
}

/// As [`in_own_process`], with these environment variables set there.
pub fn in_own_process_with(variables: &[(&str, &str)], test: impl FnOnce()) {
    let Some(output) = alone(variables, test) else { return };
    let report = String::from_utf8_lossy(&output.stdout);
    let passed = output.status.success() && report.contains("1 passed");
    assert!(passed, "{report}{}", String::from_utf8_lossy(&output.stderr));
}

/// As [`in_own_process`], for a `test` that must abort after saying `message`.
pub fn aborts(message: &str, test: impl FnOnce()) {
    let Some(output) = alone(&[], || without_a_core(test)) else { return };
    let said = String::from_utf8_lossy(&output.stderr);
    #[cfg(unix)]
    let has_aborted =
        std::os::unix::process::ExitStatusExt::signal(&output.status) == Some(libc::SIGABRT);
    // An exception's code, where a test that fails gives 101.
    #[cfg(windows)]
    let has_aborted = output.status.code().is_some_and(|code| code < 0);
    assert!(has_aborted && said.contains(message), "{}: {said}", output.status);
}

/// As [`in_own_process_with`], for a `test` that must touch memory which has been unmapped.
pub fn faults(variables: &[(&str, &str)], test: impl FnOnce()) {
    // Or AddressSanitizer would report the fault, and exit.
    let variables = [variables, &[("ASAN_OPTIONS", "handle_segv=0")]].concat();
    let test = || {
        #[cfg(windows)]
        crate::windows::end_at_the_first_fault();
        without_a_core(test);
    };
    let Some(output) = alone(&variables, test) else { return };
    #[cfg(unix)]
    let has_faulted =
        std::os::unix::process::ExitStatusExt::signal(&output.status) == Some(libc::SIGSEGV);
    // Wine may keep only the low byte of the exception's code.
    #[cfg(windows)]
    let has_faulted =
        output.status.code().is_some_and(|code| [0xc000_0005, 5].contains(&(code as u32)));
    assert!(has_faulted, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

fn without_a_core(test: impl FnOnce()) {
    // SAFETY: the limit is valid for the call.
    #[cfg(unix)]
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })
    };
    test();
}

/// Gives what the child did, or `None` in the child.
fn alone(variables: &[(&str, &str)], test: impl FnOnce()) -> Option<Output> {
    const MARK: &str = "EXUVIA_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        test();
        return None;
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    Some(child.env(MARK, "1").envs(variables.iter().copied()).output().unwrap())
}
