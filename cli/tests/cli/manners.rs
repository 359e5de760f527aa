//! What people expect of any command.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{compile, failed, genever, succeeded};

/// The subcommands that a help text lists.
fn subcommands(help: &str) -> Vec<&str> {
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    names.filter(|&name| name != "help").collect()
}

#[test]
fn every_command_has_help_with_examples() {
    let help = succeeded(genever("--help").output().unwrap());
    assert!(help.contains("Examples:") && subcommands(&help).contains(&"doctor"), "{help}");
    for name in subcommands(&help) {
        let mut help = succeeded(genever(&format!("{name} --help")).output().unwrap());
        if let Some(first) = subcommands(&help).first() {
            help = succeeded(genever(&format!("{name} {first} --help")).output().unwrap());
        }
        assert!(help.contains("Example") && !help.contains('\x1b'), "{help}");
    }
}

#[test]
fn the_version_is_the_packages() {
    let version = succeeded(genever("--version").output().unwrap());
    assert_eq!(version, format!("genever {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn bad_arguments_have_status_2() {
    for (arguments, part) in [("", "Usage"), ("docter", "doctor"), ("completions csh", "bash")] {
        let output = genever(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        failed(output, &[part]);
    }
}

#[test]
fn bash_completes_commands_and_values() {
    let script = succeeded(genever("completions bash").output().unwrap());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script).unwrap();
    for (words, expected) in [("doc", "doctor\n"), ("run --link t", "tcp\n")] {
        let ask = format!(
            "source ./script; COMP_WORDS=(genever {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _genever genever ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        let output = Command::new("bash").args(["-c", &ask]).current_dir(&folder).output();
        assert_eq!(succeeded(output.unwrap()), expected);
    }
}

#[test]
fn piped_output_has_no_control_characters() {
    let text = succeeded(genever("bench all-reduce --max-bytes 1K").output().unwrap());
    assert!(text.chars().all(|c| c == '\n' || !c.is_control()), "{text:?}");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for arguments in ["settings", "completions zsh", "doctor", "bench all-reduce --max-bytes 8"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = genever(arguments).stdout(writer).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{arguments}");
    }
}

fn children(parent: u32) -> Vec<u32> {
    let processes = std::fs::read_dir("/proc").unwrap();
    let ids = processes.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.filter(|&id| status(id, "PPid:").is_some_and(|its| its == parent.to_string())).collect()
}

fn status(process: u32, label: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
}

fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{what} did not happen");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Signals only the command, once it has printed `word` and has children. A terminal would signal them too.
fn interrupt(mut command: Command, word: &str, count: usize) {
    let mut timeout = command.spawn().unwrap();
    let mut lines = BufReader::new(timeout.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(word)));
    let main = children(timeout.id())[0];
    let started = eventually("a start", || Some(children(main)).filter(|all| all.len() == count));
    kill_process(Pid::from_raw(main as i32).unwrap(), Signal::INT).unwrap();
    let ending = timeout.wait().unwrap();
    assert!(ending.signal() == Some(2) || ending.code() == Some(130), "{ending}");
    let is_gone = |&id| status(id, "State:").is_none_or(|state| state.starts_with('Z'));
    eventually("the children's end", || started.iter().all(is_gone).then_some(()));
}

#[test]
fn ctrl_c_leaves_no_rank_behind() {
    interrupt(genever("bench all-reduce --ranks 3 --max-bytes 64M"), "ranks: 3", 2);
}

#[test]
fn ctrl_c_leaves_no_stuck_check_behind() {
    let folder = tempfile::tempdir().unwrap();
    let source = "#include <unistd.h>\nint ncclGetVersion(int *v) { return sleep(200); }";
    compile(&folder.path().join("libnccl.so.2"), source, &[]);
    let mut doctor = genever("doctor --timeout 200");
    doctor.env("LD_LIBRARY_PATH", folder.path());
    interrupt(doctor, "NCCL_NET_PLUGIN", 1);
}
