//! Which connections a rank's own listeners accept, and what the rejected ones can cost it.

use std::io::Read;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Instant;

use genever_gin_abi::mlx5::syndrome::REMOTE_ACCESS;
use genever_gin_abi::nccl::Status;
use genever_harness::skip;
use genever_harness::tables::{
    Contexts, Gin, Group, Job, Kind, Listening, Net, NetTable, Place, Table, Wqe, linger, log, ok,
    pattern, wait_for, wait_until,
};
use socket2::{SockAddr, Socket, Type};

use crate::scenarios::{all_to_all, exercise, pass_message};
use crate::sockets;
use crate::support::{TABLES, expect_error};
use crate::usage::Usage;

/// Where a handle has its protocol's number, and its secret.
const PROTOCOL: usize = 8;
const SECRET: Range<usize> = 12..28;

/// The addresses of this process's listeners for peers, without the one that `genever top` reads.
fn own_listeners() -> Vec<SockAddr> {
    let listeners = sockets::all().into_iter().filter(|socket| socket.is_listener().unwrap());
    let is_for_peers = |name: &[u8]| {
        name.strip_prefix(b"genever-").is_some_and(|rest| rest.iter().all(u8::is_ascii_hexdigit))
    };
    let addresses = listeners.map(|socket| socket.local_addr().unwrap());
    addresses.filter(|address| address.as_abstract_namespace().is_none_or(is_for_peers)).collect()
}

fn call(address: &SockAddr, bytes: &[u8]) -> Socket {
    let socket = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    socket.connect(address).unwrap();
    // The listener may hang up at once, and ranks do not ignore SIGPIPE.
    let _ = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL);
    socket
}

/// Sends rank 1 a liveness probe, as its parent would.
fn probe(address: &SockAddr, secret: &[u8]) -> Socket {
    let socket = call(address, &[secret, &[1], &[0; 8]].concat());
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Returns true if rank 1 admits the probe that `attempt` sends. It holds one probe at a time, so it closes
/// either that one or the one before it, which has the right `secret`.
fn is_admitted(address: &SockAddr, secret: &[u8], attempt: impl FnOnce() -> Socket) -> bool {
    let is_closed = |mut socket: &Socket| {
        !socket.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    let before = probe(address, secret);
    let attempt = attempt();
    genever_harness::tables::wait_for("one probe to be closed", || {
        [false, true]
            .into_iter()
            .find(|&is_before| is_closed(if is_before { &before } else { &attempt }))
    })
}

/// Runs `scenario` on rank 1 with its group's secret, and then checks that the group works.
fn with_secret(scenario: impl Fn(&[u8])) {
    Job::new(2).once().run(|rank| {
        let listening = Listening::new(rank, Table::LATEST);
        let secrets: Vec<_> = listening.handles.iter().map(|it| it[SECRET].to_vec()).collect();
        assert_ne!(secrets[0], secrets[1]);
        let group = listening.connect().unwrap();
        if rank.me == 1 {
            scenario(&secrets[1]);
        }
        exercise(rank, &group, 0);
    });
}

#[test]
fn every_bit_of_the_secret_counts() {
    with_secret(|secret| {
        assert_eq!(own_listeners().len(), 2);
        for address in own_listeners() {
            assert!(is_admitted(&address, secret, || probe(&address, secret)));
            for bit in 0..128 {
                let mut guess = secret.to_vec();
                guess[bit / 8] ^= 1 << (bit % 8);
                assert!(!is_admitted(&address, secret, || probe(&address, &guess)));
            }
        }
    });
}

#[test]
fn the_local_socket_is_closed_to_other_users_even_with_the_secret() {
    const NOBODY: libc::uid_t = 65534;
    // SAFETY: this only asks.
    if unsafe { libc::geteuid() } != 0 {
        return skip("only root can act as another user");
    }
    with_secret(|secret| {
        let address = own_listeners().into_iter().find(SockAddr::is_unix).unwrap();
        let as_nobody = || {
            // SAFETY: unlike the C function, the system call changes this thread only.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, NOBODY, -1) }, 0);
            probe(&address, secret)
        };
        let attempt = || std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
        assert!(!is_admitted(&address, secret, attempt));
        assert!(is_admitted(&address, secret, || probe(&address, secret)));
    });
}

#[test]
fn a_net_listener_accepts_only_the_holder_of_its_secret() {
    Job::new(1).on("tcp").run(|rank| {
        let net = Net::new(rank, NetTable::V12);
        let (mut handle, listener) = net.listen(0).unwrap();
        let mut guess = handle;
        guess[SECRET.end - 1] ^= 1;
        let _impostor = wait_for("connect", || net.connect(&mut guess).transpose());
        for _ in 0..5 {
            // SAFETY: the listener is open.
            assert!(unsafe { net.accept(listener) }.is_none());
            linger();
        }
        let sender = wait_for("connect", || net.connect(&mut handle).unwrap());
        // SAFETY: the listener is open until there is a receiver.
        let receiver = wait_for("accept", || unsafe { net.accept(listener) });
        pass_message(rank, &(sender, receiver), Kind::Heap, 100);
        log::take_warnings();
    });
}

/// On `local` with a GPU, the sender has the memory mapped and needs nothing of its owner.
#[test]
fn memory_is_out_of_reach_once_its_owner_has_deregistered_it() {
    let operations: [fn(Gin, Place, Place) -> Wqe; 3] = [
        |_, local, remote| Wqe::write(local, remote, 4000),
        |_, local, remote| Wqe::read(local, remote, 4000),
        |gin, _, remote| Wqe::add(remote, 1, gin.sink()),
    ];
    Job::new(2).run(|rank| {
        for operation in operations {
            let group = Group::connect(rank, Table::LATEST);
            group.expect_faults();
            let (contexts, window) = (Contexts::small(&group), group.window(4000));
            all_to_all(rank, contexts.gin(0), &window, 0);
            window.write(0, &pattern(&[rank.me], 4000));
            if rank.me == 1 {
                // SAFETY: the window is registered, and deregistering it again does nothing.
                ok(unsafe {
                    (Table::LATEST.slots().dereg_mr_sym)(group.pointer(), window.pointer())
                });
            }
            rank.barrier();
            if rank.me == 0 {
                let (gin, local, remote) = (contexts.gin(0), window.local(0), window.remote(1, 0));
                let posted = gin.queue(1).post(&[operation(gin, local, remote)]);
                assert_eq!(gin.queue(1).completion(posted.start), Err(REMOTE_ACCESS));
                expect_error(&contexts, 5, &["peer 1", "key"]);
            }
            rank.barrier();
            window.expect(0, &pattern(&[rank.me], 4000));
        }
        log::take_warnings();
    });
}

#[test]
fn listeners_bind_the_chosen_interface_only() {
    Job::new(1).once().run(|rank| {
        let _groups = TABLES.map(|table| Group::connect(rank, table));
        Net::new(rank, NetTable::V12).listen(0).unwrap();
        let addresses: Vec<_> = own_listeners().iter().filter_map(SockAddr::as_socket).collect();
        assert_eq!(addresses.len(), 3);
        assert!(addresses.iter().all(|it| it.ip() == Ipv4Addr::LOCALHOST), "{addresses:?}");
    });
}

/// 400 connections to the process's TCP listener: idle, stuck in their greeting, or full of junk.
fn crowd() -> Vec<Socket> {
    let address = own_listeners().into_iter().find(|address| !address.is_unix()).unwrap();
    let openings = [vec![], vec![7; 5], vec![], vec![0xff; 3], pattern(&[], 30_000)];
    openings.iter().cycle().take(400).map(|bytes| call(&address, bytes)).collect()
}

#[test]
fn a_crowd_costs_a_bounded_amount_and_delays_no_peer() {
    Job::new(2).on("tcp").run(|rank| {
        let group = Group::connect(rank, Table::LATEST);
        let (before, start, crowd) = (Usage::now(), Instant::now(), crowd());
        let is_open = |socket: &&Socket| {
            let waiting =
                socket.recv_with_flags(&mut [std::mem::MaybeUninit::uninit()], libc::MSG_DONTWAIT);
            waiting.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        wait_until("the limit", || crowd.iter().filter(is_open).count() <= 256);
        assert!(Usage::now().heap < before.heap + (256 << 10));
        exercise(rank, &group, 0);
        drop(group);

        let (net, mut strangers) = (Net::new(rank, NetTable::V12), Vec::new());
        drop(crowd);
        let ring = net.ring_after(|| strangers = self::crowd());
        pass_message(rank, &ring, Kind::Heap, 100);
        assert!(start.elapsed().as_secs() < 20);
    });
}

#[test]
fn another_protocol_is_refused_by_number_on_every_table() {
    Job::new(2).once().run(|rank| {
        let expect_refusal = |status, ours: u8| {
            assert_eq!(status, Some(Status::INVALID_USAGE));
            log::expect_warning(&["protocol 200", &format!("this rank protocol {ours}")]);
        };
        for table in TABLES {
            let mut listening = Listening::new(rank, table);
            let ours = std::mem::replace(&mut listening.handles[rank.next()][PROTOCOL], 200);
            expect_refusal(listening.connect().err(), ours);
        }
        let net = Net::new(rank, NetTable::V12);
        let (mut handle, _) = net.listen(0).unwrap();
        let ours = std::mem::replace(&mut handle[PROTOCOL], 200);
        expect_refusal(net.connect(&mut handle).err(), ours);
    });
}
