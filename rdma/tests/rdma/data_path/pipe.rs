use std::io::{IoSlice, Read, Write};

use genever_rdma::*;

use super::nics;
use crate::support::*;

fn pipes() -> (RdmaStream, RdmaStream) {
    let (a, b) = nics("");
    connect(&a, &b)
}

/// Reads up to `len` bytes, if any are there.
fn take(pipe: &mut RdmaStream, len: usize, into: &mut Vec<u8>) {
    let start = into.len();
    into.resize(start + len, 0);
    let count = ready(pipe.read(&mut into[start..])).unwrap().unwrap_or(0);
    into.truncate(start + count);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn both_directions_carry_streams_longer_than_the_ring() {
    const LEN: usize = 3_500_001;
    let mut ends = <[RdmaStream; 2]>::from(pipes());
    let streams = [noise(LEN, 1), noise(LEN, 2)];
    let (mut sent, mut received) = ([0; 2], [Vec::new(), Vec::new()]);
    let mut random = fastrand::Rng::with_seed(3);
    let mut size = || {
        let scale = 1 << random.u32(0..19);
        random.usize(1..=scale)
    };
    wait(|| {
        for (side, end) in ends.iter_mut().enumerate() {
            let rest = &streams[side][sent[side]..];
            sent[side] += ready(end.write(&rest[..size().min(rest.len())])).unwrap().unwrap_or(0);
            take(end, size(), &mut received[side]);
        }
        received.iter().all(|bytes| bytes.len() == LEN).then_some(())
    });
    assert!(received[0] == streams[1] && received[1] == streams[0]);
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_reader_that_stalls_stops_the_writer_and_loses_nothing() {
    for (piece, limit) in [(1 << 16, 1 << 20), (1, 256)] {
        let (mut writer, mut reader) = pipes();
        let stream = noise(2 * limit, 4);
        let mut sent = 0;
        while let Some(count) = ready(writer.write(&stream[sent..sent + piece])).unwrap() {
            sent += count;
        }
        assert_eq!(sent, limit);
        wait(|| writer.is_delivered().unwrap().then_some(()));

        let mut received = Vec::new();
        wait(|| {
            take(&mut reader, 50_000, &mut received);
            sent += ready(writer.write(&stream[sent..])).unwrap().unwrap_or(0);
            (received.len() == stream.len()).then_some(())
        });
        assert!(received == stream);
    }
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn delivered_bytes_outlive_the_writer() {
    let (mut writer, mut reader) = pipes();
    assert_eq!(ready(reader.read(&mut [0; 8])).unwrap(), None);
    let slices = [IoSlice::new(b"last "), IoSlice::new(b""), IoSlice::new(b"words")];
    assert_eq!(writer.write_vectored(&slices).unwrap(), 10);
    wait(|| writer.is_delivered().unwrap().then_some(()));
    drop(writer);
    let mut received = Vec::new();
    wait(|| {
        take(&mut reader, 3, &mut received);
        (received.len() == 10).then_some(())
    });
    assert_eq!(received, b"last words");
}

#[test]
#[ignore = "needs Soft-RoCE or the stand-in libibverbs: run ci/test-rdma"]
fn a_reader_notices_that_its_peer_has_gone() {
    let (a, b) = nics("NCCL_IB_TIMEOUT=15 NCCL_IB_RETRY_CNT=3");
    let (mut reader, writer): (RdmaStream, RdmaStream) = connect(&a, &b);
    drop(writer);
    let error = wait(|| ready(reader.read(&mut [0; 8])).err());
    assert_mentions(error, &[&a.to_string(), &b.to_string(), "the peer has gone"]);
}
