//! A port's counts in `genever top` and `genever metrics`.

use genever_harness::tables::wait_for;
use serde_json::{Value, json};

use crate::command::{genever, succeeded};
use crate::support::{assert_holds, client, counts_once, open, take, udp};

/// What a command prints of this process, once that holds `part`. On a crowded machine it may take several
/// tries to answer in time.
fn shown(arguments: &str, part: &str) -> String {
    let run = || genever(&format!("{arguments} --pid {}", std::process::id())).output().unwrap();
    wait_for("this process to answer", || Some(succeeded(run())).filter(|it| it.contains(part)))
}

/// What `genever top --json` says of the first queue of this process's port.
pub fn own_queue(port: &str) -> Value {
    let report: Value = serde_json::from_str(&shown("top --json", port)).unwrap();
    let queues = report["processes"][0]["ports"].as_array().unwrap();
    queues.iter().find(|it| it["port"] == port).unwrap().clone()
}

#[test]
fn top_and_the_metrics_show_every_count() {
    let mut options = udp("127.0.0.1:0");
    (options.slots, options.send_slots, options.max_bytes) = (8, 4, 10);
    let port = open(&options);
    let (queue, client) = (port.queue(0).unwrap(), client(&port));
    for length in [5, 5, 11, 12, 13, 14, 1, 1, 1, 1, 1, 1, 1, 1] {
        client.send(&vec![0; length]).unwrap();
    }
    counts_once(&port, |it| it.dropped_ring == 6);
    take(&port, 3);
    let own = client.local_addr().unwrap();
    for to in ["127.0.0.1:0".parse().unwrap(), own, own] {
        assert!(queue.send_to(to, &[0; 7]).unwrap());
    }
    counts_once(&port, |it| (it.released, it.sent_bytes) == (3, 14));

    let name = port.address().unwrap().to_string();
    let error = "Invalid argument (os error 22)";
    let line = format!(
        "  port {name} queue 0: received 8 (0/s), bytes 52 (0/s), held 5, dropped 6 (0/s), \
         truncated 4, sent 2, send errors 1, last error: {error}\n"
    );
    assert_holds(&shown("top --once --interval 0.1", "/s), held 5"), &line);

    let (status, metrics) = (own_queue(&name), shown("metrics", &name));
    assert_eq!(status["last_error"], error);
    let counts = json!({
        "received": 8, "received_bytes": 52, "truncated": 4, "released": 3, "dropped_ring": 6,
        "dropped_socket": 0, "sent": 2, "sent_bytes": 14, "send_errors": 1,
    });
    for (count, value) in counts.as_object().unwrap() {
        assert_eq!(status[count], *value, "{count}");
        let start = format!("genever_port_{count}_total{{");
        let end = format!("port_id=\"{}\",port=\"{name}\",queue=\"0\"}} {value}", status["id"]);
        assert!(
            metrics.lines().any(|it| it.starts_with(&start) && it.ends_with(&end)),
            "{metrics}"
        );
    }
}
