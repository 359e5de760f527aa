//! The C calls, in a program that has no privilege on its host.

use std::process::Command;

use genever_harness::tables::library_path;

use crate::command::behind;
use crate::network::Network;
use crate::support::assert_holds;

#[test]
fn a_c_program_opens_a_port_and_is_told_each_remedy() {
    let Some(network) = Network::new() else { return };
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("c_api");
    let mut compiler = Command::new("cc");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR"));
    compiler.args(["-Wall", "-Werror", "-I../include", "tests/packets/c_api.c"]);
    assert!(compiler.arg(library_path()).arg("-o").arg(&program).status().unwrap().success());

    // A further user namespace has no capability over the host's network.
    let mut command = behind(&network.0[0].enter("unshare --user"), program.to_str().unwrap());
    let output = command.output().unwrap();
    let [text, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let expected = [
        ("null: 5", "null pointer"),
        ("frames: 2", "setcap cap_net_raw+ep"),
        ("named: 5", "\"localhost:5000\" is not an address"),
        ("low: 2", "CAP_NET_BIND_SERVICE"),
        ("unzeroed: 5", "zero the options"),
        ("open: 0", ""),
        ("device: 5", "there is no GPU"),
        ("number: 0", ""),
        ("child check: 5", "forked"),
        ("child close: 0", ""),
        ("counts: 2 7 1 3", ""),
        ("abort: 0", ""),
        ("check: 0", ""),
        ("close: 0", ""),
        ("closed: 5", "not an open port"),
    ];
    assert!(output.status.success() && text.lines().count() == expected.len(), "{text}{errors}");
    for (line, (start, part)) in text.lines().zip(expected) {
        assert!(line.starts_with(start) && line.contains(part), "{line}");
    }
    assert_holds(&errors, "sysctl -w net.core.rmem_max=1000000000");
}
