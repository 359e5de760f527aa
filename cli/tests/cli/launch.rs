//! `genever run` and `genever env`.

use std::path::{Path, PathBuf};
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
    let link = library.with_file_name("libgenever-link.so");
    let (file, folder) = (link.display(), library.parent().unwrap().display());
    let nccl = library.with_file_name("libnccl.so.2");
    compile(&nccl, "", &[]);
    for (options, preloaded, expected) in [
        ("", "", format!("{file}|{file}||")),
        ("--link tcp", "libm.so.6", format!("{file}|libm.so.6:{file}||tcp")),
        (
            "",
            &format!("libm.so.6 {}", nccl.display()),
            format!("{file}|libm.so.6:{file}:{}||", nccl.display()),
        ),
        ("--no-preload --by-name", "", format!("genever||{folder}|")),
    ] {
        let start = [("LD_PRELOAD", preloaded), ("LD_LIBRARY_PATH", ""), ("GENEVER_LINK", "")];
        let mut run = genever(&format!("run {options} --library"));
        run.arg(&library).args(["--", "sh", "-c", SHOW]).envs(start);
        assert_eq!(succeeded(run.output().unwrap()).trim_end(), expected);

        // Only a preloaded NCCL must be known when the script is written.
        let known = start.into_iter().filter(|(_, value)| value.contains("libnccl.so"));
        let exports =
            genever(&format!("env {options} --library")).arg(&library).envs(known).output();
        let script = succeeded(exports.unwrap()) + &format!("exec sh -c '{SHOW}'");
        let shell = Command::new("sh").args(["-uc", &script]).envs(start).output();
        assert_eq!(succeeded(shell.unwrap()).trim_end(), expected);
    }
}

#[test]
fn a_named_tcp_link_keeps_nccl_from_its_own_gin_kernels_unless_the_user_has_decided() {
    const NAME: &str = "NCCL_SYM_GIN_KERNELS_ENABLE";
    let (library, _folder) = library();
    for (options, link, own, expected) in [
        ("--link tcp", "", "", "0"),
        ("", " TCP", "", "0"),
        ("--link tcp", "", "1", "1"),
        ("--link auto", "tcp", "", ""),
        ("", "", "", ""),
    ] {
        let mut run = genever(&format!("run {options} --library"));
        run.arg(&library)
            .args(["--", "printenv", NAME])
            .envs([("GENEVER_LINK", link), (NAME, own)]);
        assert_eq!(succeeded(run.output().unwrap()).trim_end(), expected, "{options} {link}");
    }
}

#[test]
fn a_sites_own_network_stays_unless_a_link_is_named() {
    const SHOW: &str = r#"echo "$NCCL_NET|$NCCL_NET_PLUGIN|$NCCL_GIN_PLUGIN""#;
    let (library, _folder) = library();
    let ours = library.with_file_name("libgenever-link.so").display().to_string();
    for (options, network, plugin, expected) in [
        ("", "Site Fabric", "site", "Site Fabric|site|OURS"),
        ("", "Site Fabric", "", "Site Fabric||OURS"),
        ("", "", "site", "|site|OURS"),
        ("", "genever", "site", "genever|OURS|"),
        ("", "IB", "none", "IB|OURS|"),
        ("", "", "/old/libnccl_net_genever.so", "|OURS|"),
        ("--link tcp", "Site Fabric", "site", "Genever|OURS|"),
    ] {
        let mut run = genever(&format!("run {options} --library"));
        run.arg(&library).args(["--", "sh", "-c", SHOW]);
        let output =
            run.envs([("NCCL_NET", network), ("NCCL_NET_PLUGIN", plugin)]).output().unwrap();
        let [shown, said] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(shown.trim_end(), expected.replace("OURS", &ours));
        assert_eq!(
            said.matches("the site's own network").count(),
            usize::from(expected.ends_with("OURS"))
        );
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

/// Runs Python under `genever run`. It opens NCCL's plugin and then `library`, and prints the number in
/// the library, whether both are the preloaded copy, and whether DeepEP would find a file to refuse.
fn load_both(library: &Path) -> Command {
    const SCRIPT: &str = "import ctypes, os, sys
names = None, os.environ['NCCL_NET_PLUGIN'], sys.argv[1]
numbers = [ctypes.c_int.in_dll(ctypes.CDLL(name), 'number') for name in names]
copies = len({ctypes.addressof(number) for number in numbers})
print(numbers[0].value, copies, 'libnccl' in open('/proc/self/maps').read())";
    let mut run = genever("run --library");
    run.arg(library).args(["--", "python3", "-c", SCRIPT]).arg(library);
    run
}

#[test]
fn a_build_is_loaded_once_and_by_a_path_that_deep_ep_accepts() {
    let (library, _folder) = library();
    for number in [1, 2] {
        // As cargo does, each build makes a new file.
        std::fs::remove_file(&library).unwrap();
        compile(&library, &format!("int number = {number};"), &[]);
        let ranks: Vec<_> = (0..4).map(|_| load_both(&library).spawn().unwrap()).collect();
        for rank in ranks {
            assert_eq!(succeeded(rank.wait_with_output().unwrap()), format!("{number} 1 False\n"));
        }
        let files = std::fs::read_dir(library.parent().unwrap()).unwrap();
        assert_eq!(files.count(), 3, "the source, the library and one link");
    }
}

#[test]
fn a_library_that_cannot_be_linked_is_loaded_with_a_warning() {
    let (library, _folder) = library();
    compile(&library, "int number = 7;", &[]);
    std::fs::create_dir(library.with_file_name("libgenever-link.so")).unwrap();
    let output = load_both(&library).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "7 1 True\n");
    let warning = String::from_utf8_lossy(&output.stderr);
    assert!(warning.contains("cannot be made") && warning.contains("DeepEP"), "{warning}");
}

#[test]
fn a_package_s_other_name_stands_for_its_library() {
    let (library, _folder) = library();
    let installed = library.with_file_name("libgenever.so");
    compile(&installed, "", &[]);
    let mut run = genever("run --library");
    run.arg(&library)
        .args(["--", "printenv", "NCCL_NET_PLUGIN", "LD_PRELOAD"])
        .env("LD_PRELOAD", "");
    assert_eq!(succeeded(run.output().unwrap()), format!("{0}\n{0}\n", installed.display()));
}

#[test]
fn only_its_flag_changes_what_nvshmem_loads() {
    const SHOW: &str = r#"echo "$NVSHMEM_IB_ENABLE_IBGDA|$NVSHMEM_REMOTE_TRANSPORT|$LD_PRELOAD""#;
    let (library, _folder) = library();
    let run = |options: &str, library: &Path| {
        let mut run = genever(&format!("run {options} --library"));
        run.arg(library).args(["--", "sh", "-c", SHOW]).env("LD_PRELOAD", "");
        run.env("NVSHMEM_IB_ENABLE_IBGDA", "0").env("NVSHMEM_REMOTE_TRANSPORT", "ucx");
        run.output().unwrap()
    };
    let beside = |name: &str| library.with_file_name(name).display().to_string();
    let link = beside("libgenever-link.so");
    let untouched = format!("0|ucx|{link}\n");
    assert_eq!(succeeded(run("--link tcp", &library)), untouched);

    let forwarders = [3, 4, 5, 6, 7].map(|major| beside(&format!("genever-nvshmem-{major}.so")));
    let served = format!("1|none|{link}:{}\n", forwarders.join(":"));
    assert_eq!(succeeded(run("--nvshmem --link tcp", &library)), served);

    let aside = run("--nvshmem --link mlx5", &library);
    assert!(String::from_utf8_lossy(&aside.stderr).contains("NVSHMEM keeps its own IBGDA"));
    assert_eq!(String::from_utf8_lossy(&aside.stdout), untouched);

    let installed = library.with_file_name("lib/libgenever.so");
    compile(&installed, "", &[]);
    failed(run("--nvshmem --link tcp", &installed), &["--nvshmem needs", "genever-nvshmem-3.so"]);
}
