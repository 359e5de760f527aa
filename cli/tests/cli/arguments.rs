//! Bad arguments and settings, and the reference of the good ones.

use crate::support::{failed, genever, succeeded};

#[test]
fn a_bad_argument_is_named() {
    for (arguments, parts) in [
        ("--ranks 0", &["--ranks", "0"][..]),
        ("--ranks two", &["--ranks", "two"]),
        ("--ranks 1000", &["at most", "1000"]),
        ("--link udp", &["udp", "local", "tcp"]),
        ("--min-bytes 0", &["--min-bytes", "4 bytes"]),
        ("--max-bytes 1T", &["--max-bytes", "GiB"]),
        ("--max-bytes lots", &["--max-bytes", "64K"]),
        ("--min-bytes 2K --max-bytes 1K", &["2048", "1024"]),
        ("--rank 1", &["--root"]),
        ("--root 127.0.0.1:0", &["--rank"]),
        ("--rank 2 --root 127.0.0.1:0", &["--rank 2", "2 ranks"]),
        ("--rank 0 --root 127.0.0.1", &["--root 127.0.0.1"]),
    ] {
        let mut command = genever(&format!("bench all-reduce {arguments}"));
        failed(command.env("NCCL_SOCKET_IFNAME", "lo").output().unwrap(), parts);
    }
}

#[test]
fn a_bad_setting_is_named() {
    for (name, value) in
        [("GENEVER_LINK", "udp"), ("GENEVER_TCP_STREAMS", "99"), ("NCCL_SOCKET_IFNAME", "absent0")]
    {
        failed(genever("bench all-reduce").env(name, value).output().unwrap(), &[name, value]);
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let mut command = genever("bench all-reduce --rank 0 --root 127.0.0.1:0");
    command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("GENEVER_TIMEOUT", "100ms")]);
    failed(command.output().unwrap(), &["rank 1", "GENEVER_TIMEOUT"]);
}

#[test]
fn the_settings_pages_are_up_to_date() {
    for (command, page, row) in [
        ("settings", "docs/settings.md", "`GENEVER_LINK`"),
        ("settings --nccl", "docs/nccl-variables.md", "`NCCL_IB_HCA`"),
    ] {
        let table = succeeded(genever(command).output().unwrap());
        assert!(table.contains(row), "{table}");
        let text = std::fs::read_to_string(format!("{}/../{page}", env!("CARGO_MANIFEST_DIR")));
        assert!(text.unwrap().contains(&table), "{page} must hold this:\n{table}");
    }
}
