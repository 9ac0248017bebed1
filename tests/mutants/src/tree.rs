//! The project's files, and copies of them.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use walkdir::WalkDir;

#[derive(Clone)]
pub(crate) struct Tree {
    files: BTreeMap<PathBuf, Vec<u8>>,
    links: BTreeMap<PathBuf, PathBuf>,
}

impl Tree {
    /// Takes every file that git does not ignore.
    pub(crate) fn read(project: &Path) -> Result<Self> {
        let list = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
        let names = output(Command::new("git").args(list).current_dir(project))?;
        let (mut files, mut links) = (BTreeMap::new(), BTreeMap::new());
        for name in names.split_terminator('\0') {
            let path = project.join(name);
            if path.is_symlink() {
                links.insert(name.into(), path.read_link()?);
            // A copy lies within the project, so Cargo finds the original configuration.
            } else if path.exists() && name != ".cargo/config.toml" {
                files.insert(name.into(), fs::read(path)?);
            }
        }
        Ok(Self { files, links })
    }

    pub(crate) fn text(&self, name: impl AsRef<Path>) -> Result<&str> {
        let name = name.as_ref();
        let bytes = self.files.get(name).with_context(|| format!("{name:?} is missing"))?;
        Ok(str::from_utf8(bytes)?)
    }

    pub(crate) fn set(&mut self, name: impl Into<PathBuf>, text: String) {
        self.files.insert(name.into(), text.into());
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(PathBuf::as_path)
    }

    /// Touches no file that is already right, so that Cargo builds only what has changed.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        for entry in WalkDir::new(folder) {
            let entry = entry?;
            let is_wanted = self.files.contains_key(entry.path().strip_prefix(folder)?);
            if !is_wanted && !entry.file_type().is_dir() {
                fs::remove_file(entry.path())?;
            }
        }
        let place = |name: &Path| {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().expect("it lies in the folder")).map(|()| path)
        };
        for (name, bytes) in &self.files {
            let path = place(name)?;
            if !fs::read(&path).is_ok_and(|old| old == *bytes) {
                fs::write(path, bytes)?;
            }
        }
        for (name, target) in &self.links {
            std::os::unix::fs::symlink(target, place(name)?)?;
        }
        Ok(())
    }
}

/// What a command that must succeed has printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
