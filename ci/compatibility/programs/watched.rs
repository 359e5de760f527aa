//! Has one of everything that `genever top` and `genever metrics` show, until its input ends.

use std::net::Ipv4Addr;
use std::sync::Arc;

use genever_telemetry::{
    Calls, Engine, Launches, Messages, Outcome, QueueState, Queues, watch_engine, watch_group,
    watch_queues,
};

struct OneQueue;

impl Queues for OneQueue {
    fn count(&self) -> usize {
        1
    }

    fn state(&self, _: usize) -> QueueState {
        QueueState { peer: 1, posted: 1, completed: 1, bytes: 8, ..QueueState::default() }
    }

    fn describe(&self, _: usize, _: u64) -> Option<String> {
        None
    }
}

struct IdleEngine;

impl Engine for IdleEngine {
    fn launches(&self) -> Launches {
        Launches { primary: 1, private: 1, awaited: false }
    }

    fn obstacle(&self) -> String {
        String::new()
    }
}

fn main() {
    let _group = watch_group(1, 0, vec!["local", "tcp"]);
    let _queues = watch_queues(1, Arc::new(OneQueue));
    let _engine = watch_engine("GPU-0".to_owned(), IdleEngine);
    let connections =
        [true, false].map(|sends| Messages::new("tcp", sends, Some(Ipv4Addr::LOCALHOST.into())));
    for connection in &connections {
        connection.completed.add(1);
    }
    let calls = [Outcome::Served, Outcome::PassedOn].map(|it| Calls::new(it, &["all-reduce"]));
    for calls in &calls {
        calls.count(0, 8);
    }
    println!("ready");
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).expect("the input can be read");
}
