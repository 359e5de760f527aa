//! The networks that NCCL's variables give it to choose from.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Variables;

/// The names of Genever's library in a build folder and in the packages.
const OWN_FILES: [&str; 4] =
    ["libnccl_net_genever.so", "libnccl-net-genever.so", "libgenever.so", "libgenever-link.so"];
/// The networks that need no plugin.
const BUILT_IN: [&str; 2] = ["IB", "Socket"];
const LOADER_CACHE: &str = "/etc/ld.so.cache";
/// Where the loader looks after its cache.
const SYSTEM_FOLDERS: [&str; 6] = [
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
];

/// `NCCL_NET` and `NCCL_NET_PLUGIN`.
#[derive(Clone, Debug)]
pub struct NetPlugins {
    network: Option<String>,
    /// `None` if the variable is unset.
    list: Option<Vec<String>>,
}

impl NetPlugins {
    /// The name by which `NCCL_NET` selects Genever's net table.
    pub const NETWORK: &str = "Genever";
    /// The plugin that NCCL opens if `NCCL_NET_PLUGIN` is unset.
    pub const DEFAULT: &str = "libnccl-net.so";

    /// Reads the two variables.
    pub fn read(variables: &Variables) -> Self {
        let entries = |list: &str| {
            let entries = list.split(',').filter(|entry| !entry.is_empty());
            entries.filter(|_| !list.eq_ignore_ascii_case("none")).map(str::to_owned).collect()
        };
        Self {
            network: variables.get("NCCL_NET").map(str::to_owned),
            list: variables.get("NCCL_NET_PLUGIN").map(entries),
        }
    }

    /// Returns true if an entry of one of NCCL's lists of plugins stands for Genever's library.
    pub fn is_genever(entry: &str) -> bool {
        entry == "genever" || OWN_FILES.iter().any(|file| entry.ends_with(file))
    }

    /// Returns true if `NCCL_NET_PLUGIN` names Genever's library.
    pub fn lists_genever(&self) -> bool {
        self.list.iter().flatten().any(|entry| Self::is_genever(entry))
    }

    /// Returns the other entries of `NCCL_NET_PLUGIN`.
    pub fn others(&self) -> Vec<&str> {
        let entries = self.list.iter().flatten().map(String::as_str);
        entries.filter(|entry| !Self::is_genever(entry)).collect()
    }

    /// Returns true if `NCCL_NET` allows no network but Genever.
    pub fn demands_genever(&self) -> bool {
        self.network.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(Self::NETWORK))
    }

    /// Returns `NCCL_NET`, if it names another network than Genever.
    pub fn other_network(&self) -> Option<&str> {
        self.network.as_deref().filter(|_| !self.demands_genever())
    }

    /// Returns `NCCL_NET`, if it names the network of another plugin.
    pub fn plugin_network(&self) -> Option<&str> {
        self.other_network().filter(|name| !BUILT_IN.iter().any(|it| it.eq_ignore_ascii_case(name)))
    }

    /// Says why NCCL will find no network, if Genever has taken the place of the plugin that `NCCL_NET` needs.
    pub fn conflict(&self) -> Option<String> {
        let network = self.plugin_network()?;
        (self.lists_genever() && self.others().is_empty()).then(|| {
            format!(
                "NCCL_NET={network} names a network that NCCL will not find, since NCCL_NET_PLUGIN \
                 names only Genever"
            )
        })
    }

    /// Says which plugin of the site NCCL would use if Genever were not named, if there is one.
    pub(crate) fn site_plugin(&self) -> Option<String> {
        const SITE: &str = "the site's own network";
        if let Some(network) = self.plugin_network() {
            return Some(format!("NCCL_NET={network} names {SITE}"));
        }
        match &self.others()[..] {
            [] if self.list.is_some() && !self.lists_genever() => None,
            [] => Self::default_plugin().map(|file| format!("{} is {SITE}", file.display())),
            others => Some(format!("NCCL_NET_PLUGIN={} names {SITE}", others.join(","))),
        }
    }

    /// Returns the plugin that NCCL would try after Genever, if its list has one that exists.
    pub(crate) fn successor(&self) -> Option<&str> {
        let later = self.list.iter().flatten().skip_while(|entry| !Self::is_genever(entry));
        let exists = |entry: &&str| match entry.contains('/') {
            true => Path::new(entry).is_file(),
            false => find(entry).or_else(|| find(&format!("libnccl-net-{entry}.so"))).is_some(),
        };
        later.map(String::as_str).filter(|entry| !Self::is_genever(entry)).find(exists)
    }

    /// Returns the file that [`NetPlugins::DEFAULT`] stands for, unless it is a link to Genever's.
    pub(crate) fn default_plugin() -> Option<PathBuf> {
        let is_own = |file: PathBuf| Self::is_genever(&file.to_string_lossy());
        find(Self::DEFAULT).filter(|file| !file.canonicalize().is_ok_and(is_own))
    }
}

/// Looks for a library where the loader does. Loading it to find out would run its code.
fn find(name: &str) -> Option<PathBuf> {
    let search_path = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let named = search_path.iter().flat_map(std::env::split_paths).map(|folder| folder.join(name));
    // The cache ends with the paths of all its libraries, as C strings.
    let cache = std::fs::read(LOADER_CACHE).unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    let cached =
        cached.filter(|file| file.is_absolute() && file.ends_with(name)).map(Path::to_owned);
    let system = SYSTEM_FOLDERS.map(|folder| Path::new(folder).join(name));
    named.chain(cached).chain(system).find(|file| file.is_file())
}
