//! Reloads a C library 1,000 times, while threads run in it and fibers are parked inside it.
//!
//! With the argument `--dlclose` it closes each old copy at once instead, and crashes. It needs Linux, glibc and `cc`.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod host;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod library;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn main() -> host::Result {
    let is_control = std::env::args().any(|argument| argument == "--dlclose");
    host::run(
        tempfile::tempdir()?.path(),
        if is_control { host::unload_at_once } else { host::unload_later },
    )
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn main() -> Result<(), &'static str> {
    Err("this example needs Linux and glibc")
}

// CI emulates aarch64, where a test cannot run itself again.
#[cfg(all(test, target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
mod tests {
    use super::host;

    #[test]
    fn every_old_copy_is_unmapped_in_the_end() {
        testkit::in_own_process(|| super::main().unwrap());
    }

    #[test]
    fn closing_each_copy_at_once_crashes() {
        // A process that crashes cannot delete its folder, so it uses that of the one which started it.
        let outer = tempfile::tempdir().unwrap();
        testkit::faults(&[("PLUGIN_FOLDER", outer.path().to_str().unwrap())], || {
            std::fs::remove_dir(outer.path()).unwrap();
            host::run(std::env::var("PLUGIN_FOLDER").unwrap().as_ref(), host::unload_at_once)
                .unwrap();
        });
    }
}
