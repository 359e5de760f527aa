//! Remembering calibrations: one tuning file for each kind of job.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::Table;

/// What this process has measured, in case that it cannot write its files.
static MEASURED: Mutex<BTreeMap<u64, Table>> = Mutex::new(BTreeMap::new());

/// The place of one kind of job's calibration.
#[derive(Debug)]
pub struct Cache {
    key: u64,
    path: Option<PathBuf>,
}

impl Cache {
    /// The place in the user's cache folder. `kind` must hold all that the times depend on.
    pub fn of_user(kind: impl Hash) -> Self {
        let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let folder = named.filter(|it| it.is_absolute());
        Self::within(folder.or_else(|| Some(std::env::home_dir()?.join(".cache"))).as_deref(), kind)
    }

    fn within(folder: Option<&Path>, kind: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), kind).hash(&mut hasher);
        let key = hasher.finish();
        Self { key, path: folder.map(|it| it.join(format!("genever/auto/{key:016x}.json"))) }
    }

    /// Returns what is remembered. A file that cannot be used counts as none.
    pub(super) fn load(&self) -> Table {
        let read = |path| Table::load(path).inspect_err(|error| tracing::info!("{error}")).ok();
        let stored = self.path.as_deref().filter(|path| path.exists()).and_then(read);
        stored.or_else(|| MEASURED.lock().ok()?.get(&self.key).cloned()).unwrap_or_default()
    }

    /// Remembers `table`, at least for as long as this process lives.
    pub(super) fn store(&self, table: &Table) {
        if let Ok(mut measured) = MEASURED.lock() {
            measured.insert(self.key, table.clone());
        }
        let Some((path, folder)) = self.path.as_deref().and_then(|it| Some((it, it.parent()?)))
        else {
            return;
        };
        if let Err(error) = std::fs::create_dir_all(folder).and_then(|()| table.store(path)) {
            tracing::info!(
                "the next run will measure again, since {} cannot be written: {error}",
                path.display()
            );
        }
    }

    /// Returns true if calibrations are remembered, and none has a gain.
    pub fn rules_out_gains(&self) -> bool {
        let table = self.load();
        !table.entries.is_empty() && !table.has_gains(|_| true)
    }
}

/// Names the file.
impl std::fmt::Display for Cache {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.path.as_deref().filter(|path| path.exists()) {
            Some(path) => path.display().fmt(formatter),
            None => formatter.write_str("this process's memory"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuning::tests::stored;

    #[test]
    fn a_kind_of_job_finds_its_own_file_only() {
        let (folder, table) = (tempfile::tempdir().unwrap(), stored().0);
        let cache = |kind: &str| Cache::within(Some(folder.path()), kind);
        cache("found").store(&table);
        assert_eq!(Table::load(&cache("found").path.unwrap()).unwrap(), table);
        assert_eq!(cache("another").load(), Table::default());
        assert!(!cache("found").rules_out_gains() && !cache("another").rules_out_gains());
    }

    #[test]
    fn a_damaged_or_later_file_is_replaced() {
        let (folder, table) = (tempfile::tempdir().unwrap(), stored().0);
        for text in [&b""[..], b"{\"version\": 1, \"entr", b"\xff\0", b"{\"version\": 2}"] {
            let cache = Cache::within(Some(folder.path()), text);
            let path = cache.path.clone().unwrap();
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(&path, text).unwrap();
            assert_eq!(cache.load(), Table::default());
            cache.store(&table);
            assert_eq!(Table::load(&path).unwrap(), table);
        }
    }

    #[test]
    fn without_a_folder_to_write_in_the_process_remembers() {
        let (file, table) = (tempfile::NamedTempFile::new().unwrap(), stored().0);
        for (kind, folder) in [("no folder", None), ("a file", Some(file.path()))] {
            Cache::within(folder, kind).store(&table);
            assert_eq!(Cache::within(folder, kind).load(), table);
        }
    }
}
