//! `genever doctor`, on libraries that are made for it.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{compile, genever, memory, succeeded};

fn doctor(options: &str) -> Command {
    let mut command = genever(&format!("doctor {options}"));
    command.envs([("NCCL_SOCKET_IFNAME", "=lo"), ("NCCL_IB_DISABLE", "1")]);
    command
}

/// The report, from a run whose status must agree with it.
fn report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).expect("one JSON object");
    let findings = report["findings"].as_array().unwrap();
    let has_failed = findings.iter().any(|finding| finding["state"] == "failed");
    assert_eq!(output.status.code(), Some(has_failed.into()), "{report:#}");
    report
}

#[track_caller]
fn expect(report: &Value, topic: &str, state: &str, part: &str) {
    let fits = |finding: &&Value| {
        (&finding["topic"], &finding["state"]) == (&topic.into(), &state.into())
            && finding["detail"].as_str().unwrap().contains(part)
    };
    let found = report["findings"].as_array().unwrap().iter().find(fits);
    let found = found.unwrap_or_else(|| panic!("no {state} {topic} with {part:?} in {report:#}"));
    assert!(found["remedy"].is_string() || !matches!(state, "warning" | "failed"), "{found}");
}

fn nccl(folder: &Path, version: u32) {
    let source = format!("int ncclGetVersion(int *v) {{ return *v = {version}, 0; }}");
    compile(&folder.join("libnccl.so.2"), &source, &["-Wl,-soname,libnccl.so.2"]);
}

#[test]
fn without_a_nic_it_ends_with_the_links_that_work() {
    let text = succeeded(doctor("").output().unwrap());
    let last: Vec<_> = text.lines().rev().take(2).collect();
    for (line, start) in
        last.iter().zip(["between hosts       tcp: ", "within a host       local: "])
    {
        assert!(line.starts_with(&format!("ok      {start}")), "{text}");
        assert!(line.to_lowercase().contains(&format!("of {} memory", memory())), "{text}");
    }
}

#[test]
fn the_link_that_is_asked_for_is_tried() {
    let mut command = doctor("");
    command.envs([("GENEVER_LINK", "tcp"), ("NCCL_IB_TC", "high"), ("NCCL_NET_PLUGIN", "genever")]);
    let tcp = report(&mut command);
    assert!(!tcp.to_string().contains("is unusual"), "{tcp:#}");
    expect(&tcp, "plugin", "warning", "the loader has no libnccl-net-genever.so");
    assert_eq!([&tcp["within_host"]["link"], &tcp["between_hosts"]["link"]], ["tcp"; 2]);
    if memory() == "gpu" {
        expect(&tcp, "GPU 0", "warning", "reports no GPUDirect RDMA");
    }
    let verbs = report(doctor("").env("GENEVER_LINK", "verbs"));
    expect(&verbs, "between hosts", "failed", "NCCL_IB_DISABLE is set");
    assert!(verbs["between_hosts"].is_null());
}

#[test]
fn one_run_names_every_bad_variable() {
    let report = report(doctor("").envs([
        ("GENEVER_LINK", "udp"),
        ("GENEVER_TCP_STREAMS", "99"),
        ("GENEVER_LNK", "tcp"),
        ("NCCL_SOCKET_FAMILY", "IPv4"),
        ("NCCL_NET", "IB"),
        ("NCCL_CUMEM_ENABLE", "0"),
        ("NCCL_NET_PLUGIN", "/absent/libnccl_net_genever.so"),
    ]));
    for (topic, state, part) in [
        ("settings", "failed", "GENEVER_LINK"),
        ("settings", "failed", "GENEVER_TCP_STREAMS"),
        ("settings", "warning", "GENEVER_LNK"),
        ("settings", "warning", "NCCL_NET=IB"),
        ("settings", "warning", "NCCL_CUMEM_ENABLE=0"),
        ("settings", "warning", "NCCL_SOCKET_FAMILY=\"IPv4\" is unusual"),
        ("plugin", "failed", "/absent"),
    ] {
        expect(&report, topic, state, part);
    }
}

#[test]
fn it_names_the_ignored_variables_of_the_links_in_use() {
    let report = report(doctor("").envs([("NCCL_SOCKET_NTHREADS", "4"), ("NCCL_IB_OOO_RQ", "1")]));
    expect(&report, "settings", "warning", "NCCL_SOCKET_NTHREADS=4 is ignored");
    assert_eq!(report.to_string().matches(" is ignored").count(), 1, "{report:#}");
}

#[test]
fn it_says_where_each_value_came_from_and_checks_the_files_that_they_name() {
    let home = tempfile::tempdir().unwrap();
    let (file, table) = (home.path().join(".nccl.conf"), home.path().join("table.json"));
    let text = "NCCL_IB_SL=3\nexport NCCL_IB_TC=106\nGENEVER_TRACE=/absent/trace.json\n";
    std::fs::write(&file, text).unwrap();
    std::fs::write(&table, "{oops").unwrap();
    let report = report(doctor("").env("HOME", home.path()).env("GENEVER_TUNING", &table));
    for (state, part) in [
        ("ok", format!("NCCL_IB_SL=3, from {}", file.display())),
        ("ok", "NCCL_IB_DISABLE=1, from the environment".to_owned()),
        ("warning", format!("{}, line 2", file.display())),
        ("warning", format!("{} cannot be used", table.display())),
        ("failed", "/absent/trace.json cannot be written".to_owned()),
    ] {
        expect(&report, "settings", state, &part);
    }
}

#[test]
fn pytorch_has_its_own_nccl_and_is_not_imported() {
    let folder = tempfile::tempdir().unwrap();
    let (site, system) = (folder.path().join("site"), folder.path().join("system"));
    let own = site.join("nvidia/nccl/lib");
    nccl(&own, 22809);
    nccl(&system, 23007);
    // As in PyTorch's wheels, an RPATH, which comes before LD_LIBRARY_PATH.
    let link = "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib";
    let options = [link, &format!("-L{}", own.display()), "-l:libnccl.so.2"];
    compile(&site.join("torch/lib/libtorch_cuda.so"), "", &options);
    std::fs::write(site.join("torch/__init__.py"), "raise SystemExit('imported')").unwrap();
    let mut command = doctor("");
    command.env("GENEVER_MEMORY", "host").env("PYTHONPATH", site).env("LD_LIBRARY_PATH", system);
    let report = report(&mut command);
    expect(&report, "NCCL", "ok", "system/libnccl.so.2 takes net v12, GIN v14, RMA v14");
    expect(&report, "PyTorch's NCCL", "ok", "nccl/lib/libnccl.so.2 takes net v11, GIN v11");
}

#[test]
fn a_library_that_crashes_or_hangs_is_a_finding() {
    let folder = tempfile::tempdir().unwrap();
    let crash = "#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }";
    compile(&folder.path().join("libnccl.so.2"), crash, &[]);
    let hang = "#include <unistd.h>\nint cuInit(unsigned flags) { return sleep(200); }";
    for name in ["libcuda.so", "libcuda.so.1"] {
        compile(&folder.path().join(name), hang, &[]);
    }
    let mut command = doctor("--timeout 5");
    command.env("LD_LIBRARY_PATH", folder.path()).env("GENEVER_MEMORY", "auto");
    let report = report(&mut command);
    expect(&report, "NCCL", "warning", "SIGABRT");
    expect(&report, "driver", "failed", "did not finish within 5 s");
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_it_says_how_far_auto_steps_down() {
    for (name, value, state, link, doorbell, why) in [
        ("LINK", "roce", "ok", "mlx5", Some("gpu"), "executes the queues"),
        ("WITHOUT", "mlx5", "ok", "verbs", None, "mlx5 does not work"),
        ("REFUSE", "CREATE_QP", "warning", "verbs", None, "CREATE_QP"),
        ("REFUSE", "ibv_create_cq,CREATE_CQ", "warning", "tcp", None, "ibv_create_cq"),
    ] {
        let mut command = doctor("");
        command.env_remove("NCCL_IB_DISABLE").env("NCCL_GIN_IB_TC", "106");
        let report = report(command.env(format!("VIRTUAL_CONNECTX_{name}"), value));
        expect(&report, "within a host", "ok", "local");
        expect(&report, "between hosts", state, why);
        let choice = &report["between_hosts"];
        assert_eq!((choice["link"].as_str(), choice["doorbell"].as_str()), (Some(link), doorbell));
        if value == "roce" {
            expect(&report, "mlx5_virtual0 port 1", "ok", "RoCE v2 at 200 Gb/s, MTU 4096");
            expect(&report, "mlx5_virtual0 priority", "note", "106 (DSCP 26), 0 for the net table");
        }
    }
}

#[test]
#[ignore = "needs ci/virtual-connectx in LD_LIBRARY_PATH"]
fn on_a_connectx_it_maps_gpus_to_ports_and_rails() {
    let mut command = doctor("");
    command.env_remove("NCCL_IB_DISABLE").envs([
        ("EMULATED_CUDA_GPUS", "3"),
        ("VIRTUAL_CONNECTX_DEVICES", "3"),
        ("VIRTUAL_CONNECTX_DOWN", "1"),
        ("VIRTUAL_CONNECTX_RAILS", "apart"),
        ("NCCL_CROSS_NIC", "0"),
    ]);
    let report = report(&mut command);
    let rails = "mlx5_virtual0 is rail 0, mlx5_virtual2 is rail 2; rails do not meet";
    expect(&report, "rails", "ok", rails);
    expect(&report, "between hosts", "ok", "through mlx5_virtual0");
    let map = &report["nic_map"];
    assert_eq!((&map["rails_meet"], &map["devices"][1]["rail"]), (&false.into(), &2.into()));
    if memory() == "gpu" {
        expect(&report, "GPU 2 to NIC", "note", "mlx5_virtual2 on rail 2");
        assert_eq!([0, 1, 2].map(|gpu| map["gpus"][gpu]["rail"].as_u64()), [0, 0, 2].map(Some));
    }
}
