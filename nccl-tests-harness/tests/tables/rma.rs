//! The RMA table, on which `ncclPutSignal` and NCCL's proxy backend run.

use std::ptr::null_mut;

use genever_gin_abi::nccl::{MAX_REQUESTS, Opaque, Status};
use genever_gin_abi::rma::{SIGNAL_ADD, SIGNAL_INCREMENT, Transfer};
use genever_harness::tables::{
    Addressed, Contexts, Group, Job, Kind, Rank, Shape, Table, Window, linger, log, pattern,
    wait_for, wait_until,
};

use crate::support::{exercise, kind_pairs};

const CONTEXTS: i32 = 3;

/// A window and an offset in it.
type At = (Opaque, u64);

const NOWHERE: At = (null_mut(), 0);

fn at(window: &Window, offset: usize) -> At {
    (window.pointer(), offset as u64)
}

/// One queue of the table.
#[derive(Clone, Copy)]
struct Proxy<'a> {
    group: &'a Group<'a>,
    contexts: &'a Contexts<'a>,
    index: i32,
    peer: u32,
}

impl Proxy<'_> {
    fn start(
        &self,
        bytes: usize,
        call: impl FnOnce(*mut Opaque) -> Status,
    ) -> Result<Opaque, Status> {
        let mut request = null_mut();
        match call(&mut request) {
            Status::SUCCESS => self.group.count_request(bytes),
            status => return Err(status),
        }
        Ok(request)
    }

    fn transfer(&self, slot: Transfer, from: At, to: At, size: usize) -> Result<Opaque, Status> {
        let Self { contexts, index, peer, .. } = *self;
        // SAFETY: the contexts are open, and each window is open or null.
        self.start(size, |request| unsafe {
            slot(contexts.pointer(), index, from.1, from.0, size, to.1, to.0, peer, request)
        })
    }

    fn put_signal(
        &self,
        (from, to, size): (At, At, usize),
        (signal, operation, value): (At, u32, u64),
    ) -> Result<Opaque, Status> {
        let (context, Self { index, peer, .. }) = (self.contexts.pointer(), *self);
        // SAFETY: as above.
        self.start(size, |request| unsafe {
            (Table::rma().iput_signal)(
                context, index, from.1, from.0, size, to.1, to.0, peer, signal.1, signal.0, value,
                operation, true, request,
            )
        })
    }

    fn flush(&self, window: &Window) {
        let (flush, mut request) = (Table::rma().iflush, null_mut());
        // SAFETY: the contexts and the window are open.
        let status = unsafe {
            flush(self.contexts.pointer(), self.index, window.pointer(), self.peer, &mut request)
        };
        assert_eq!(status, Status::SUCCESS);
        if !request.is_null() {
            self.wait(request).unwrap();
        }
    }

    fn wait(&self, request: Opaque) -> Result<(), Status> {
        wait_for("an RMA request", || {
            let mut done = 0;
            // SAFETY: the request has not been reported done yet.
            match unsafe { (Table::rma().test)(self.group.pointer(), request, &mut done) } {
                Status::SUCCESS => (done == 1).then_some(Ok(())),
                status => Some(Err(status)),
            }
        })
    }
}

/// Runs `scenario` with the first context's queue to the next rank.
fn with_proxy(ranks: usize, scenario: impl Fn(&Rank, &Group, Proxy)) {
    Job::new(ranks).run(|rank| {
        let group = &Group::connect(rank, Table::Rma);
        let contexts =
            &Contexts::create(group, Shape { contexts: CONTEXTS, ..Shape::SMALL }).unwrap();
        scenario(rank, group, Proxy { group, contexts, index: 0, peer: rank.next() as u32 });
    });
}

#[test]
fn a_signal_publishes_its_put() {
    for ranks in [1, 3] {
        with_proxy(ranks, |rank, group, proxy| {
            for (data, flags) in kind_pairs(rank) {
                let (data, flags) = (group.window_in(data, 1_400_000), group.window_in(flags, 32));
                for (index, length) in (0..CONTEXTS).zip([1, 70_001, 600_003]) {
                    let (proxy, flag) = (Proxy { index, ..proxy }, 8 * index as usize);
                    data.write(3, &pattern(&[rank.me, length], length));
                    let put = (at(&data, 3), at(&data, 700_001), length);
                    let request = proxy.put_signal(put, (at(&flags, flag), SIGNAL_ADD, 1 << 40));
                    wait_until("the signal", || flags.word(flag) == 1 << 40);
                    data.expect(700_001, &pattern(&[rank.previous(), length], length));
                    proxy.wait(request.unwrap()).unwrap();
                    rank.barrier();
                }
            }
        });
    }
}

#[test]
fn a_get_fetches_what_a_put_has_left() {
    with_proxy(2, |rank, group, proxy| {
        const LENGTH: usize = 600_001;
        for (near, far) in kind_pairs(rank) {
            let (near, far) = (group.window_in(near, 2 * LENGTH), group.window_in(far, LENGTH + 5));
            near.write(0, &pattern(&[rank.me], LENGTH));
            let put = proxy.transfer(Table::rma().iput, at(&near, 0), at(&far, 5), LENGTH);
            proxy.wait(put.unwrap()).unwrap();
            let get = proxy.transfer(Table::rma().iget, at(&far, 5), at(&near, LENGTH), LENGTH);
            proxy.wait(get.unwrap()).unwrap();
            proxy.flush(&near);
            near.expect(LENGTH, &pattern(&[rank.me], LENGTH));
            rank.barrier();
            far.expect(5, &pattern(&[rank.previous()], LENGTH));
        }
    });
}

/// `ncclSignal` passes no windows, and an increment ignores its value.
#[test]
fn many_bare_signals_can_be_outstanding() {
    with_proxy(2, |rank, group, proxy| {
        let (flags, rounds) = (group.window_in(Kind::Heap, 8), rank.scaled(40));
        let signal =
            |_| proxy.put_signal((NOWHERE, NOWHERE, 0), (at(&flags, 0), SIGNAL_INCREMENT, 99));
        for _ in 0..rounds {
            let requests: Vec<_> = (0..MAX_REQUESTS).map(signal).collect();
            requests.into_iter().for_each(|request| proxy.wait(request.unwrap()).unwrap());
        }
        rank.barrier();
        assert_eq!(flags.word(0), (rounds * MAX_REQUESTS) as u64);
    });
}

#[test]
fn it_works_beside_a_gin_communicator() {
    with_proxy(2, |rank, group, proxy| {
        let flags = group.window(8);
        let request = proxy.put_signal((NOWHERE, NOWHERE, 0), (at(&flags, 0), SIGNAL_ADD, 6));
        exercise(rank, &Group::connect(rank, Table::V14(2)), 0);
        proxy.wait(request.unwrap()).unwrap();
        wait_until("the signal", || flags.word(0) == 6);
    });
}

/// A dispatcher with this many queues stops scanning them when it falls asleep.
#[test]
fn posters_and_kernels_are_heard_after_a_pause_among_many_queues() {
    with_proxy(2, |rank, group, proxy| {
        let (flags, other) = (group.window(8), Group::connect(rank, Table::LATEST));
        let shape = Shape { contexts: 130, signals: 1, counters: 0, depth: 16 };
        let contexts = Contexts::create(&other, shape).unwrap();
        for round in 1..=4 {
            linger();
            let request = proxy.put_signal((NOWHERE, NOWHERE, 0), (at(&flags, 0), SIGNAL_ADD, 1));
            proxy.wait(request.unwrap()).unwrap();
            wait_until("the signal", || flags.word(0) >= round);
            linger();
            let gin = contexts.gin(43 * (round as usize - 1));
            gin.queue(rank.next()).post(&[gin.signal_add(rank.next(), 0, 1)]);
            gin.flush();
            gin.wait_signal(0, 1);
        }
    });
}

#[test]
fn wrong_arguments_are_refused_at_once() {
    with_proxy(2, |_, group, proxy| {
        let window = group.window(64);
        let (put, signal) = ((at(&window, 0), at(&window, 8), 8), (at(&window, 16), SIGNAL_ADD, 1));
        let refused = |outcome: Result<Opaque, Status>, text| {
            assert_eq!(outcome, Err(Status::INVALID_USAGE));
            log::expect_warning(&["iputSignal", text]);
        };
        refused(Proxy { peer: 77, ..proxy }.put_signal(put, signal), "77");
        refused(Proxy { index: 55, ..proxy }.put_signal(put, signal), "55");
        refused(Proxy { index: -1, ..proxy }.put_signal(put, signal), "-1");
        refused(proxy.put_signal(put, (signal.0, 9, 1)), "operation 9");
        refused(proxy.put_signal(put, (NOWHERE, SIGNAL_ADD, 1)), "null");
        refused(proxy.put_signal((NOWHERE, put.1, 8), signal), "null");
        window.expect(0, &[0; 64]);
    });
}

#[test]
fn a_put_beyond_the_window_fails_and_sends_no_signal() {
    with_proxy(2, |rank, group, proxy| {
        group.expect_faults();
        let window = group.window(1000);
        window.write(8, &pattern(&[rank.me], 992));
        let before = window.read(0, 1000);
        let put = (at(&window, 8), at(&window, 901), 100);
        let request = proxy.put_signal(put, (at(&window, 0), SIGNAL_INCREMENT, 0));
        assert!(request.and_then(|request| proxy.wait(request)).is_err());
        assert!(proxy.contexts.has_error());
        log::expect_warning(&[&format!("peer {}", proxy.peer), "100 bytes", "offset 901"]);
        rank.barrier();
        window.expect(0, &before);
    });
}

#[test]
fn a_stride_leaves_queues_to_its_own_ranks_only() {
    Job::new(4).run(|rank| {
        let group = &Group::connect(rank, Table::Rma);
        let (shape, addressed) =
            (Shape { contexts: CONTEXTS, ..Shape::SMALL }, Addressed { stride: 2, list: &[] });
        let contexts = &Contexts::create_for(group, shape, addressed).unwrap();
        let (window, partner) = (group.window(4000), (rank.me + 2) % 4);
        window.write(0, &pattern(&[rank.me], 1000));
        let put = |index: i32, peer: usize| {
            let proxy = Proxy { group, contexts, index, peer: peer as u32 };
            let to = at(&window, 1000 * (1 + index as usize));
            proxy.wait(proxy.transfer(Table::rma().iput, at(&window, 0), to, 1000)?)
        };
        assert_eq!(put(1, rank.next()), Err(Status::INVALID_USAGE));
        log::expect_warning(&[&format!("no queue to rank {}", rank.next()), "2 of the 4 ranks"]);
        let senders = [partner, rank.me, partner];
        for (index, peer) in (0..).zip(senders) {
            put(index, peer).unwrap();
        }
        rank.barrier();
        window.expect(1000, &senders.map(|sender| pattern(&[sender], 1000)).concat());
    });
}
