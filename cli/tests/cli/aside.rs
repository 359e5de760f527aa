//! Stepping aside for another network: `genever run`, the plugin alone and `genever doctor` must agree.

use std::path::Path;
use std::process::{Command, Output};

use genever_harness::skip;
use genever_harness::tables::library_path;

use crate::support::{behind, compile, genever_behind};

const INIT_TABLES: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/stand-in-nccl/init_tables.py");
const NOTICE: &str = "Genever leaves NCCL's host traffic alone";

/// A host, as the command that a program starts behind and its variables.
#[derive(Clone, Default)]
struct Host {
    prefix: Vec<String>,
    variables: Vec<(&'static str, String)>,
}

/// What a program printed, and the lines in which it said that it steps aside.
fn read(output: Output) -> (String, Vec<String>) {
    let [text, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let notices = errors.lines().filter(|line| line.contains(NOTICE)).map(str::to_owned);
    assert!(!text.is_empty(), "{errors}");
    (text.trim_end().to_owned(), notices.collect())
}

impl Host {
    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    fn finding_libraries_in(self, folder: &Path) -> Self {
        let rest = std::env::var("LD_LIBRARY_PATH").map(|rest| format!(":{rest}"));
        self.with("LD_LIBRARY_PATH", format!("{}{}", folder.display(), rest.unwrap_or_default()))
    }

    fn output(&self, command: &mut Command) -> (String, Vec<String>) {
        read(
            command.env("NCCL_SOCKET_IFNAME", "=lo").envs(self.variables.clone()).output().unwrap(),
        )
    }

    /// Returns `NCCL_NET_PLUGIN|NCCL_GIN_PLUGIN` under `genever run`, with `OURS` for the library.
    fn run(&self) -> (String, Vec<String>) {
        const SHOW: &str = r#"echo "$NCCL_NET_PLUGIN|$NCCL_GIN_PLUGIN""#;
        let (text, notices) =
            self.output(genever_behind(&self.prefix, "run --no-preload -- sh -c").arg(SHOW));
        let ours = library_path().canonicalize().unwrap().with_file_name("libgenever-link.so");
        (text.replace(ours.to_str().unwrap(), "OURS"), notices)
    }

    /// Returns the number of devices in each table.
    fn tables(&self) -> (String, Vec<String>) {
        self.output(&mut self.init_tables())
    }

    /// As [`Host::tables`], for an NCCL that has taken another network without asking Genever's.
    fn one_sided_tables(&self) -> (String, Vec<String>) {
        self.output(self.init_tables().arg("--without-net"))
    }

    fn init_tables(&self) -> Command {
        let mut python = behind(&self.prefix, "python3");
        python.args(["-B", INIT_TABLES]).arg(library_path());
        python
    }

    /// Returns the doctor's line about host traffic.
    fn doctor(&self) -> String {
        // Some stand-ins carry nothing between processes, and the transfers do not matter here.
        let mut doctor = genever_behind(&self.prefix, "doctor");
        let text = self.output(doctor.env("GENEVER_TIMEOUT", "1s")).0;
        let line = text.lines().find(|line| line.contains(" host traffic  "));
        line.unwrap_or_else(|| panic!("{text}")).to_owned()
    }

    #[track_caller]
    fn steps_aside(&self, cause: &str) {
        for ((shown, notices), expected) in [
            (self.run(), "|OURS"),
            (self.tables(), "net 0, RMA 0, GIN 1"),
            (self.one_sided_tables(), "RMA 0, GIN 1"),
        ] {
            assert_eq!(shown, expected);
            assert!(matches!(&notices[..], [one] if one.contains(cause)), "{notices:?}");
        }
        let line = self.doctor();
        assert!(line.contains(cause) && line.contains(NOTICE), "{line}");
        self.clone().with("GENEVER_LINK", "tcp").serves();
        self.clone().with("NCCL_NET", "genever").serves();
    }

    #[track_caller]
    fn serves(&self) {
        assert_eq!(self.run(), ("OURS|".to_owned(), vec![]));
        assert_eq!(self.tables(), ("net 1, RMA 1, GIN 1".to_owned(), vec![]));
    }
}

fn without_rdma() -> Host {
    Host::default().with("NCCL_IB_DISABLE", 1)
}

#[test]
fn on_efa() {
    const SYSFS: &str = "mount -t tmpfs none /sys/class && device=/sys/class/infiniband/rdmap79s0/device && \
                         mkdir -p $device && ln -s ../../../bus/pci/drivers/efa $device/driver && exec \"$@\"";
    let prefix = ["unshare", "-rm", "sh", "-c", SYSFS, "sh"].map(str::to_owned).to_vec();
    if !behind(&prefix, "true").status().unwrap().success() {
        return skip("it needs the right to make mount namespaces");
    }
    Host { prefix, ..without_rdma() }.steps_aside("rdmap79s0 is an EFA device");
}

#[test]
fn for_the_plugin_that_nccl_loads_unasked() {
    let folder = tempfile::tempdir().unwrap();
    let host = without_rdma().finding_libraries_in(folder.path());
    host.serves();
    assert!(host.doctor().starts_with("ok"));

    let plugin = folder.path().join("libnccl-net.so");
    std::fs::write(&plugin, "").unwrap();
    let cause = format!("{} is the site's own network", plugin.display());
    let (shown, notices) = host.run();
    assert!(shown == "|OURS" && notices.len() == 1 && notices[0].contains(&cause), "{notices:?}");
    assert!(host.doctor().contains(&cause));
    host.clone().with("NCCL_NET_PLUGIN", "none").serves();
    // `genever run` has said it, so the library does not, if NCCL asks it for RMA too.
    let under_run = host.clone().with("NCCL_GIN_PLUGIN", library_path().display());
    assert_eq!(under_run.one_sided_tables(), ("RMA 0, GIN 1".to_owned(), vec![]));

    std::fs::remove_file(&plugin).unwrap();
    std::os::unix::fs::symlink(library_path(), &plugin).unwrap();
    host.serves();
}

#[test]
fn the_sites_gin_plugins_keep_their_place() {
    for (list, expected) in
        [("site", "site|site,OURS"), ("genever,site", "site|site,OURS"), ("none", "site|none")]
    {
        let host = without_rdma().with("NCCL_NET_PLUGIN", "site").with("NCCL_GIN_PLUGIN", list);
        assert_eq!(host.run().0, expected);
    }
}

#[test]
fn a_network_that_nccl_net_names_gets_its_plugin_back() {
    let host = without_rdma().with("NCCL_NET", "AWS Libfabric");
    assert_eq!(host.clone().with("NCCL_NET_PLUGIN", "genever,ofi").run().0, "ofi|OURS");
    let displaced = host.with("NCCL_NET_PLUGIN", library_path().display());
    assert_eq!(displaced.run().0, "libnccl-net.so|OURS");
    let line = displaced.doctor();
    assert!(line.starts_with("FAILED") && line.contains("NCCL will not find"), "{line}");
}

fn with_ports(names: &str) -> Host {
    Host::default().with("NCCL_IB_HCA", format!("={names}"))
}

#[test]
#[ignore = "needs ci/stand-in-verbs/run"]
fn on_stand_in_ports_that_only_nccl_can_use() {
    with_ports("gids_link_local")
        .steps_aside("NCCL can use gids_link_local port 1 and Genever cannot (no usable GID");
    with_ports("iwarp").steps_aside("iwarp is neither an InfiniBand nor a RoCE device");
    with_ports("gids_link_local").with("NCCL_IB_GID_INDEX", 1).serves();
    with_ports("gids_link_local,iwarp").with("NCCL_IB_DISABLE", 1).serves();
    with_ports("roce,gids_link_local,iwarp").serves();
    with_ports("not_permitted").serves();
}

#[test]
#[ignore = "needs ci/stand-in-verbs/run"]
fn on_stand_in_ports_with_data_direct() {
    const MLX5: &str = "#include <errno.h>\n#include <stdio.h>\n#include <stdlib.h>
        _Bool mlx5dv_is_supported(void *device) { return 1; }
        int mlx5dv_get_data_direct_sysfs_path(void *context, char *path, size_t length) {
            return getenv(\"DATA_DIRECT\") ? snprintf(path, length, \"/devices/pci0009:00\"), 0 : ENODEV;
        }";
    let folder = tempfile::tempdir().unwrap();
    compile(&folder.path().join("libmlx5.so.1"), MLX5, &[]);
    let host = with_ports("roce").finding_libraries_in(folder.path());
    host.serves();
    let host = host.with("DATA_DIRECT", 1);
    host.steps_aside("roce port 1 has Data Direct");
    host.with("NCCL_IB_DATA_DIRECT", "0").serves();
}

#[test]
#[ignore = "needs ci/stand-in-verbs/run"]
fn on_stand_in_ports_for_the_next_plugin_in_the_list() {
    let folder = tempfile::tempdir().unwrap();
    let host = with_ports("roce").finding_libraries_in(folder.path());
    let host = host.with("NCCL_NET_PLUGIN", "genever,site");
    assert_eq!(host.tables().0, "net 1, RMA 1, GIN 1");
    std::fs::write(folder.path().join("libnccl-net-site.so"), "").unwrap();
    let (shown, notices) = host.tables();
    assert_eq!(shown, "net 0, RMA 0, GIN 1");
    assert!(
        matches!(&notices[..], [one] if one.contains("only if NCCL_GIN_PLUGIN")),
        "{notices:?}"
    );
}
