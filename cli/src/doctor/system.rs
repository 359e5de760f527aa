//! What Linux shows in `/sys`, `/proc` and `/dev`.

use std::path::{Path, PathBuf};

/// The root of the file system, which tests replace.
pub struct System(pub PathBuf);

impl System {
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).exists()
    }

    /// A file's trimmed text, unless it is unreadable or empty.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = std::fs::read_to_string(self.path(path)).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The rest of the file's line that begins with `label`.
    pub fn field(&self, path: &str, label: &str) -> Option<String> {
        let text = self.read(path)?;
        text.lines().find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
    }

    /// A system that has just these files, for as long as the folder lives.
    #[cfg(test)]
    pub fn with(files: &[(&str, &str)]) -> (Self, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let system = Self(folder.path().canonicalize().unwrap());
        for (path, text) in files {
            std::fs::create_dir_all(system.path(path).parent().unwrap()).unwrap();
            std::fs::write(system.path(path), text).unwrap();
        }
        (system, folder)
    }
}
