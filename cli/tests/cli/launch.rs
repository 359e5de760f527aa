//! `genever run` and `genever env`.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{compile, failed, genever, succeeded};

const SHOW: &str = r#"echo "$NCCL_NET_PLUGIN|$LD_PRELOAD|$LD_LIBRARY_PATH|$GENEVER_LINK""#;

/// An empty library, in a folder whose name a shell would expand.
fn library() -> (PathBuf, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().canonicalize().unwrap().join("it's*`id`/libnccl_net_genever.so");
    compile(&library, "", &[]);
    (library, folder)
}

#[test]
fn run_and_env_give_a_program_the_same_variables() {
    let (library, _folder) = library();
    std::fs::copy(&library, library.with_file_name("libnccl-net-genever.so")).unwrap();
    let (file, folder) = (library.display(), library.parent().unwrap().display());
    for (options, preloaded, expected) in [
        ("", "", format!("{file}|{file}||")),
        ("--link tcp", "libm.so.6", format!("{file}|libm.so.6:{file}||tcp")),
        ("--no-preload --by-name", "", format!("genever||{folder}|")),
    ] {
        let start = [("LD_PRELOAD", preloaded), ("LD_LIBRARY_PATH", ""), ("GENEVER_LINK", "")];
        let mut run = genever(&format!("run {options} --library"));
        run.arg(&library).args(["--", "sh", "-c", SHOW]).envs(start);
        assert_eq!(succeeded(run.output().unwrap()).trim_end(), expected);

        let exports = genever(&format!("env {options} --library")).arg(&library).output();
        let script = succeeded(exports.unwrap()) + &format!("exec sh -c '{SHOW}'");
        let shell = Command::new("sh").args(["-uc", &script]).envs(start).output();
        assert_eq!(succeeded(shell.unwrap()).trim_end(), expected);
    }
}

#[test]
fn run_ends_as_its_command_does_or_as_a_shell_would() {
    let (library, _folder) = library();
    for (command, status) in [(&["sh", "-c", "exit 7"][..], 7), (&["/absent"], 127), (&["/"], 126)]
    {
        let output = genever("run --library").arg(&library).args(command).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
    }
}

#[test]
fn what_nccl_would_pass_over_in_silence_is_an_error() {
    let (library, folder) = library();
    for (name, part) in [("a b".to_owned(), "no space"), ("x".repeat(250), "254 bytes")] {
        let copy = folder.path().join(name);
        std::fs::copy(&library, &copy).unwrap();
        failed(genever("env --library").arg(copy).output().unwrap(), &[part]);
    }
    failed(genever("env --library /absent.so").output().unwrap(), &["no library at /absent.so"]);
    let mut env = genever("env --by-name --library");
    failed(env.arg(&library).output().unwrap(), &["libnccl-net-genever.so"]);
    failed(env.env("GENEVER_LINK", "udp").output().unwrap(), &["GENEVER_LINK", "udp"]);
}
