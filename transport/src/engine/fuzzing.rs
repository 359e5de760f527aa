//! WQEs from the fuzzer, beside a model that reads them at the offsets of rdma-core's `mlx5dv.h`.

use std::sync::Arc;

use super::CopyQueue;
use super::check::{Checked, Path};
use super::link::{Destination, EngineLink};
use super::route::execute;
use crate::fuzzing::{Arena, Input, add, number};
use crate::ranks::Member;
use crate::socket::Handle;
use crate::wqe::{Request, decode};

const QUEUE: u32 = 0x41;
const MEMBER: Member = Member { group: 1, rank: 0 };

pub(crate) fn copy_queue() -> CopyQueue {
    CopyQueue::new(None, 0, Arc::default())
}

pub(crate) fn wqes(mut input: Input) {
    let mut copy_queue = copy_queue();
    let mut arena = Arena::new(MEMBER.group);
    let mut expected = arena.bytes().to_vec();
    let handle = Handle::new(([127, 0, 0, 1], 1).into()).unwrap();
    let to = Destination::new(input.below(2), handle, EngineLink::Local, 0).loopback();
    let index = u64::from_le_bytes(input.array());
    while !input.is_empty() {
        let slot = input.array();
        let outcome = decode(&slot, QUEUE, index).and_then(|request| {
            if let Request::Operation(operation) = request {
                let checked = Checked::new(operation, &arena.windows, MEMBER, &to)?;
                assert_eq!(checked.path, Path::Memory);
                execute(&checked, &mut copy_queue).unwrap();
            }
            Ok(request)
        });
        let is_valid = model(&slot, index, to.peer.rank, &arena, &mut expected).is_some();
        match outcome {
            Err(refusal) => assert!(!is_valid && refusal.syndrome() != 0, "{refusal:?}"),
            Ok(request @ Request::Wait { number: queue, index }) => {
                let named = (number(&slot[28..32]), number(&slot[24..28]));
                assert!(is_valid && named == (queue.into(), index.into()), "{request:?}");
            }
            Ok(request) => assert!(is_valid, "{request:?}"),
        }
        assert!(arena.bytes() == expected);
    }
}

/// Executes the WQE on `memory` if it is valid.
fn model(slot: &[u8; 64], index: u64, peer: usize, arena: &Arena, memory: &mut [u8]) -> Option<()> {
    let field = |at: usize, bytes| number(&slot[at..][..bytes]);
    let require = |holds: bool| holds.then_some(());
    require(slot[0] == 0 && field(1, 2) == index % 65_536 && field(4, 3) == u64::from(QUEUE))?;
    let remote = |length| arena.find(peer, field(24, 4), field(16, 8), length);
    let is_sink = |at, least| {
        (least..=8).contains(&field(at, 4)) && field(at + 4, 4) == 0xffff && field(at + 8, 8) == 0
    };
    let (length, segments) = (field(32, 4), slot[7]);
    match slot[3] {
        0x00 => require(segments == 1),
        0x0f => require(segments == 2),
        0x23 => require(segments == 2 && is_sink(16, 1)),
        0x12 => {
            let at = remote(8).filter(|at| at % 8 == 0 && segments == 4 && is_sink(48, 8))?;
            add(memory, at, field(32, 8));
            Some(())
        }
        0x08 if length >= 1 << 31 => {
            let length = length - (1 << 31);
            require(matches!((length, segments), (1..=12, 3) | (13..=28, 4)))?;
            let (to, length) = (remote(length)?, length as usize);
            memory[to..][..length].copy_from_slice(&slot[36..][..length]);
            Some(())
        }
        opcode @ (0x08 | 0x10) => {
            require(segments == 3 && length > 0)?;
            let ends = (arena.find(0, field(36, 4), field(40, 8), length)?, remote(length)?);
            let (from, to) = if opcode == 0x08 { ends } else { (ends.1, ends.0) };
            memory.copy_within(from..from + length as usize, to);
            Some(())
        }
        _ => None,
    }
}
