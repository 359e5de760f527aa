//! The set-ups that the environment asks for.

/// One way to run a scenario.
#[derive(Clone, Debug)]
pub(super) struct Setup {
    pub link: String,
    pub emulated_gpu: bool,
    owner_adds: bool,
}

impl Setup {
    pub fn all() -> Vec<Self> {
        let emulated_gpu = match std::env::var("HARNESS_MEMORY").as_deref() {
            Err(_) | Ok("host") => false,
            Ok("emulated-gpu") => true,
            Ok(other) => panic!("HARNESS_MEMORY is {other:?}, not host or emulated-gpu"),
        };
        let links = std::env::var("HARNESS_LINKS").unwrap_or_else(|_| "local,tcp".to_owned());
        let mut all = Vec::new();
        for link in links.split(',').map(str::trim) {
            assert!(!link.is_empty(), "HARNESS_LINKS is {links:?}, not a list of links");
            let setup = Self { link: link.to_owned(), emulated_gpu, owner_adds: false };
            if emulated_gpu && link == "local" {
                all.push(Self { owner_adds: true, ..setup.clone() });
            }
            all.push(setup);
        }
        all
    }

    /// The environment variables that select this set-up in the library.
    pub fn variables(&self) -> [(&str, &str); 5] {
        [
            ("GENEVER_LINK", &self.link),
            ("GENEVER_MEMORY", if self.emulated_gpu { "auto" } else { "host" }),
            ("GENEVER_ADDS", if self.owner_adds { "owner" } else { "auto" }),
            // The default depends on the host's cores.
            ("GENEVER_TCP_STREAMS", "4"),
            ("NCCL_SOCKET_IFNAME", "lo"),
        ]
    }
}
