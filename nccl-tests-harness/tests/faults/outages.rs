//! Outages of the network while ranks connect.

use std::time::Duration;

use genever_harness::skip_outside_ci;
use genever_harness::tables::{Contexts, Job, Listening, Table};

use crate::network::{Host, INTERFACE, build_switch, this_test_in_namespaces};
use crate::scenarios::all_to_all;

/// Linux gives up on a neighbour's address after 3 s, and then reports that the host is unreachable.
const OUTAGE: Duration = Duration::from_secs(5);

#[test]
fn an_outage_as_the_ranks_connect_is_waited_out() {
    if std::env::var_os("FAULT_JOB").is_none() {
        let output = match this_test_in_namespaces() {
            Ok(mut job) => job.env("FAULT_JOB", "").env("HARNESS_LINKS", "tcp").output().unwrap(),
            Err(reason) => return skip_outside_ci(&format!("it needs namespaces: {reason}")),
        };
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    if std::env::var_os("HARNESS_ROLE").is_none() {
        build_switch();
    }
    // Rank 1 is both a child and a parent in the bootstrap tree.
    Job::new(4).once().env("NCCL_SOCKET_IFNAME", INTERFACE).run(|rank| {
        let host = Host::join(rank.me);
        if rank.me == 1 {
            host.cut_off();
        }
        let listening = Listening::new(rank, Table::LATEST);
        std::thread::scope(|scope| {
            if rank.me == 1 {
                scope.spawn(|| {
                    std::thread::sleep(OUTAGE);
                    host.plug_in();
                });
            }
            let group = listening.connect().unwrap();
            let (contexts, window) = (Contexts::small(&group), group.window(4000));
            all_to_all(rank, contexts.gin(0), &window, 0);
        });
    });
}
