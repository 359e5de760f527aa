//! One round's traffic on the three tables, with its checks.
//!
//! Each put has a signal, and its bytes are checked as soon as that shows. They are then wiped, so a
//! byte that was written a second time shows as well.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Acquire;

use genever_gin_abi::nccl::{Opaque, Status};
use genever_gin_abi::rma::SIGNAL_INCREMENT;
use genever_harness::tables::{
    Buffer, Contexts, End, Group, Kind, Rank, Request, Table, Window, Wqe, pattern,
};

use crate::plan::{INBOX_BYTES, Purpose, RANKS, Round, SOURCE_BYTES, Transfer};

/// A window holds its rank's source, and then the signals and inboxes at these offsets.
const SIGNALS: usize = SOURCE_BYTES;
const PUT_INBOXES: usize = SIGNALS + 8 * RANKS;
const GET_INBOXES: usize = PUT_INBOXES + RANKS * INBOX_BYTES;
const WINDOW_BYTES: usize = GET_INBOXES + RANKS * INBOX_BYTES;

/// Every rank's source.
pub struct Sources(Vec<Vec<u8>>);

impl Sources {
    pub fn new() -> Self {
        Self((0..RANKS).map(|rank| pattern(&[rank], SOURCE_BYTES)).collect())
    }

    fn of(&self, rank: usize, transfer: Transfer) -> &[u8] {
        &self.0[rank][transfer.from..][..transfer.length]
    }
}

/// The GIN table or the RMA table.
pub struct OneSided<'a> {
    pub window: Window<'a>,
    pub contexts: Contexts<'a>,
    pub group: &'a Group<'a>,
    is_rma: bool,
    me: usize,
    sources: &'a Sources,
}

/// A WQE's index or an RMA request.
#[derive(Clone, Copy)]
pub enum Ticket {
    Wqe { peer: usize, index: u64 },
    Request(Opaque),
    Refused,
}

impl<'a> OneSided<'a> {
    pub fn new(rank: &Rank, group: &'a Group<'a>, is_rma: bool, sources: &'a Sources) -> Self {
        group.expect_faults();
        let (contexts, window) = (Contexts::small(group), group.window(WINDOW_BYTES));
        window.write(0, &sources.0[rank.me]);
        Self { window, contexts, group, is_rma, me: rank.me, sources }
    }

    /// Puts `transfer` to its `place` in the peer's window, with a signal.
    pub fn put(
        &self,
        contexts: &Contexts,
        peer: usize,
        transfer: Transfer,
        place: usize,
    ) -> Ticket {
        let (Transfer { from, length, .. }, window) = (transfer, &self.window);
        if self.is_rma {
            let (window, signal) = (window.pointer(), (SIGNALS + 8 * self.me) as u64);
            // SAFETY: the contexts and the window are open.
            return request(|out| unsafe {
                (Table::rma().iput_signal)(
                    contexts.pointer(),
                    0,
                    from as u64,
                    window,
                    length,
                    place as u64,
                    window,
                    peer as u32,
                    signal,
                    window,
                    0,
                    SIGNAL_INCREMENT,
                    true,
                    out,
                )
            });
        }
        let (gin, remote) = (contexts.gin(0), window.remote(peer, place));
        let put = match length {
            ..=12 => Wqe::inline(self.sources.of(self.me, transfer), remote),
            _ => Wqe::write(window.local(from), remote, length),
        };
        let posted = gin.queue(peer).post(&[put, gin.signal_add(peer, self.me, 1)]);
        Ticket::Wqe { peer, index: posted.end - 1 }
    }

    fn get(&self, peer: usize, Transfer { from, to, length }: Transfer) -> Ticket {
        let (to, window) = (GET_INBOXES + peer * INBOX_BYTES + to, &self.window);
        if self.is_rma {
            let (contexts, window) = (self.contexts.pointer(), window.pointer());
            // SAFETY: the contexts and the window are open.
            return request(|out| unsafe {
                (Table::rma().iget)(
                    contexts,
                    0,
                    from as u64,
                    window,
                    length,
                    to as u64,
                    window,
                    peer as u32,
                    out,
                )
            });
        }
        let get = Wqe::read(window.local(to), window.remote(peer, from), length);
        Ticket::Wqe { peer, index: self.contexts.gin(0).queue(peer).post(&[get]).start }
    }

    /// Whether the operation has succeeded, once it has ended.
    pub fn outcome(&self, contexts: &Contexts, ticket: Ticket) -> Option<bool> {
        match ticket {
            Ticket::Wqe { peer, index } => {
                contexts.gin(0).queue(peer).poll(index).map(|it| it.is_ok())
            }
            Ticket::Request(request) => {
                let mut done = 0;
                // SAFETY: the request has not been reported done yet.
                let status =
                    unsafe { (Table::rma().test)(self.group.pointer(), request, &mut done) };
                (status != Status::SUCCESS || done == 1).then_some(status == Status::SUCCESS)
            }
            Ticket::Refused => Some(false),
        }
    }

    /// How many signals have come from `peer`.
    pub fn signals(&self, contexts: &Contexts, peer: usize) -> u64 {
        if self.is_rma {
            self.window.word(SIGNALS + 8 * peer)
        } else {
            contexts.gin(0).signal(peer).load(Acquire)
        }
    }

    /// Checks the bytes that have come from `peer` to the inboxes at `start`, and wipes them.
    #[track_caller]
    fn consume(&self, start: usize, peer: usize, transfer: Transfer) {
        let place = start + peer * INBOX_BYTES + transfer.to;
        self.window.expect(place, self.sources.of(peer, transfer));
        self.window.write(place, &vec![0; transfer.length]);
    }

    fn expect_empty_inboxes(&self) {
        static PAGE: [u8; 16 << 10] = [0; _];
        for start in (PUT_INBOXES..WINDOW_BYTES).step_by(PAGE.len()) {
            self.window.expect(start, &PAGE);
        }
    }
}

fn request(call: impl FnOnce(*mut Opaque) -> Status) -> Ticket {
    let mut request = null_mut();
    if call(&mut request) == Status::SUCCESS { Ticket::Request(request) } else { Ticket::Refused }
}

/// Something that a rank starts.
#[derive(Clone, Copy)]
enum Step {
    Put { table: usize, peer: usize, transfer: Transfer },
    Get { table: usize, peer: usize, transfer: Transfer },
    Send(usize),
    Receive(usize),
}

/// The signals that a rank awaits from one peer on one table.
struct Awaited {
    table: usize,
    peer: usize,
    /// The signal before the round.
    base: u64,
    puts: Vec<Transfer>,
    checked: usize,
}

/// The net table's buffers for a round.
pub struct Messages<'a> {
    ends: &'a (End<'a>, End<'a>),
    outgoing: Vec<Buffer<'a>>,
    incoming: Vec<(Buffer<'a>, &'a [u8])>,
}

impl<'a> Messages<'a> {
    pub fn new(rank: &Rank, round: &Round, ends: &'a (End, End), sources: &'a Sources) -> Self {
        let sent = |from, to| {
            round
                .transfers(Purpose::Message, from, to)
                .into_iter()
                .map(move |it| sources.of(from, it))
        };
        let room = |bytes: &'a [u8]| (ends.1.buffer(Kind::Heap, &vec![0; bytes.len() + 9]), bytes);
        Self {
            ends,
            outgoing: sent(rank.me, rank.next()).map(|it| ends.0.buffer(Kind::Heap, it)).collect(),
            incoming: sent(rank.previous(), rank.me).map(room).collect(),
        }
    }
}

pub struct Traffic<'a> {
    tables: &'a [OneSided<'a>; 2],
    messages: &'a Messages<'a>,
    /// The steps that are left, in reverse order.
    steps: Vec<Step>,
    tickets: Vec<(Step, Ticket)>,
    requests: Vec<(Step, Request<'a>)>,
    awaited: Vec<Awaited>,
    /// Whether any operation has ended in an error.
    pub has_failed: bool,
}

impl<'a> Traffic<'a> {
    /// Call while no rank has begun the round.
    pub fn new(
        me: usize,
        round: &Round,
        tables: &'a [OneSided<'a>; 2],
        messages: &'a Messages<'a>,
    ) -> Self {
        let mut lists: Vec<Vec<Step>> = vec![
            (0..messages.outgoing.len()).map(Step::Send).collect(),
            (0..messages.incoming.len()).map(Step::Receive).collect(),
        ];
        let mut awaited = Vec::new();
        for (table, one_sided) in tables.iter().enumerate() {
            for peer in (0..RANKS).filter(|&peer| peer != me) {
                let puts = round.transfers(Purpose::Put { table }, me, peer).into_iter();
                lists.push(puts.map(|transfer| Step::Put { table, peer, transfer }).collect());
                let gets = round.transfers(Purpose::Get { table }, peer, me).into_iter();
                lists.push(gets.map(|transfer| Step::Get { table, peer, transfer }).collect());
                let base = one_sided.signals(&one_sided.contexts, peer);
                let puts = round.transfers(Purpose::Put { table }, peer, me);
                awaited.push(Awaited { table, peer, base, puts, checked: 0 });
            }
        }
        // The lists are mixed, and each keeps its order.
        let mut turns: Vec<_> =
            lists.iter().enumerate().flat_map(|(at, list)| vec![at; list.len()]).collect();
        round.random(&[9, me]).shuffle(&mut turns);
        let steps = turns.into_iter().filter_map(|at| lists[at].pop()).collect();
        let (tickets, requests) = (Vec::new(), Vec::new());
        Self { tables, messages, steps, tickets, requests, awaited, has_failed: false }
    }

    pub fn steps_left(&self) -> usize {
        self.steps.len()
    }

    /// Starts the next operation, if there is one and its table takes it now.
    pub fn start_next(&mut self) {
        let Some(step) = self.steps.pop() else { return };
        let Messages { ends, outgoing, incoming } = self.messages;
        let request = match step {
            Step::Put { table, peer, transfer } => {
                let table = &self.tables[table];
                let place = PUT_INBOXES + table.me * INBOX_BYTES + transfer.to;
                return self
                    .tickets
                    .push((step, table.put(&table.contexts, peer, transfer, place)));
            }
            Step::Get { table, peer, transfer } => {
                return self.tickets.push((step, self.tables[table].get(peer, transfer)));
            }
            Step::Send(index) => ends.0.try_send(&outgoing[index], 0),
            Step::Receive(index) => ends.1.try_receive(&[(&incoming[index].0, 0)], false),
        };
        match request {
            Ok(Some(request)) => self.requests.push((step, request)),
            Ok(None) => self.steps.push(step),
            Err(_) => self.has_failed = true,
        }
    }

    /// Checks all that has arrived. Returns whether every operation of this rank's has ended.
    pub fn poll(&mut self) -> bool {
        for Awaited { table, peer, base, puts, checked } in &mut self.awaited {
            let table = &self.tables[*table];
            let count = (table.signals(&table.contexts, *peer) - *base) as usize;
            assert!(
                count <= puts.len(),
                "{count} signals came for {} puts of rank {peer}",
                puts.len()
            );
            puts[*checked..count].iter().for_each(|&put| table.consume(PUT_INBOXES, *peer, put));
            *checked = count;
        }
        self.tickets.retain(|&(step, ticket)| {
            let (Step::Put { table, .. } | Step::Get { table, .. }) = step else { unreachable!() };
            let table = &self.tables[table];
            match (table.outcome(&table.contexts, ticket), step) {
                (None, _) => return true,
                (Some(false), _) => self.has_failed = true,
                (Some(true), Step::Get { peer, transfer, .. }) => {
                    table.consume(GET_INBOXES, peer, transfer)
                }
                (Some(true), _) => {}
            }
            false
        });
        self.requests.retain(|(step, request)| {
            match (request.test(), *step) {
                (Ok(None), _) => return true,
                (Err(_), _) => self.has_failed = true,
                (Ok(Some(sizes)), Step::Receive(index)) => {
                    let (buffer, sent) = &self.messages.incoming[index];
                    assert_eq!(sizes, [sent.len()]);
                    buffer.expect(0, &[sent, &[0; 9][..]].concat());
                }
                // NCCL uses the buffer again at once.
                (Ok(Some(sizes)), Step::Send(index)) => {
                    self.messages.outgoing[index].write(0, &vec![0xbd; sizes[0]])
                }
                _ => unreachable!(),
            }
            false
        });
        self.steps.is_empty() && self.tickets.is_empty() && self.requests.is_empty()
    }

    /// Call once every rank's operations have succeeded.
    pub fn expect_each_exactly_once(&mut self) {
        self.poll();
        for Awaited { peer, puts, checked, .. } in &self.awaited {
            assert_eq!(*checked, puts.len(), "the signals of rank {peer}");
        }
        self.tables.iter().for_each(OneSided::expect_empty_inboxes);
    }
}
