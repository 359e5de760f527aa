//! Programs poll the words that a put delivers and clear them, as a NIC allows.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use genever_harness::tables::{
    Contexts, Gin, Group, Job, Kind, Rank, Table, Window, Wqe, wait_until,
};

use crate::support::kind_pairs;

/// Short puts at every alignment, and long ones that cross the ends of staging blocks and of stripes.
fn puts(rank: &Rank) -> impl Iterator<Item = (usize, usize, usize)> {
    let short = (0..rank.scaled(1600)).map(|put| (put % 7, put % 13, 4 + put * 37 % 1025));
    let long = [(0, 4, 14_400), (3, 1, 270_003), (5, 12, 530_001), (0, 3, 1_100_000)];
    short.chain(long)
}

const ROOM: usize = 1_100_016;

/// The aligned words that a put covers, as offsets and sizes: of 8 bytes, and of 4 at its ends.
fn words(start: usize, end: usize) -> Vec<(usize, usize)> {
    let (mut words, mut at) = (Vec::new(), start.next_multiple_of(4));
    while at + 4 <= end {
        let size = if at.is_multiple_of(8) && at + 8 <= end { 8 } else { 4 };
        words.push((at, size));
        at += size;
    }
    words
}

/// Clears a word, and returns its bytes.
fn take(window: &Window, (at, size): (usize, usize)) -> Vec<u8> {
    let word = window.span(at, size);
    // SAFETY: the word is in range, and aligned as the window is.
    unsafe {
        match size {
            8 => AtomicU64::from_ptr(word.cast()).swap(0, Ordering::AcqRel).to_ne_bytes().into(),
            _ => AtomicU32::from_ptr(word.cast()).swap(0, Ordering::AcqRel).to_ne_bytes().into(),
        }
    }
}

/// Rank 0 puts, and rank 1 takes each word as soon as any of it has come.
pub fn poll_words(rank: &Rank, gin: Gin, source: &Window, target: &Window) {
    for (number, (from, to, length)) in (1..).zip(puts(rank)) {
        let byte = (number % 255 + 1) as u8;
        if rank.me == 0 {
            source.write(from, &vec![byte; length]);
            let put = Wqe::write(source.local(from), target.remote(1, to), length);
            gin.queue(1).post(&[put, gin.signal_add(1, 0, 1)]);
            gin.wait_signal(0, number);
            continue;
        }
        let mut left = words(to, to + length);
        wait_until("every word", || {
            left.retain(|&word| {
                let bytes = take(target, word);
                let is_whole = bytes.iter().all(|&it| it == byte);
                assert!(is_whole || bytes.iter().all(|&it| it == 0), "{word:?} is torn: {bytes:?}");
                !is_whole
            });
            left.is_empty()
        });
        gin.wait_signal(0, number);
        for word in words(to, to + length) {
            assert!(take(target, word).iter().all(|&it| it == 0), "{word:?} was written again");
        }
        target.write(to, &vec![0; length]);
        gin.queue(0).post(&[gin.signal_add(0, 0, 1)]);
    }
    gin.flush();
    rank.barrier();
    gin.signal(0).store(0, Ordering::Release);
    rank.barrier();
}

pub fn windows<'a>(group: &'a Group, (source, target): (Kind, Kind)) -> (Window<'a>, Window<'a>) {
    (group.window_in(source, ROOM), group.window_in(target, ROOM))
}

/// On `verbs` and `mlx5` the NIC writes the words, and the software NICs of the tests tear them.
#[test]
fn every_aligned_word_lands_whole_and_once() {
    Job::new(2).on_any(&["local", "tcp"]).run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let contexts = Contexts::small(&group);
        for kinds in kind_pairs(rank) {
            let (source, target) = windows(&group, kinds);
            poll_words(rank, contexts.gin(0), &source, &target);
        }
    });
}
