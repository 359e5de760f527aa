//! Set-up runs short of something at each of its steps in turn. That must end in an error with a cause
//! or in success, on every rank, and leave nothing.

use std::path::PathBuf;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use genever_gin_abi::nccl::{HANDLE_BYTES, Opaque, Status};
use genever_harness::tables::{
    Contexts, Job, Kind, Listening, Memory, Net, NetTable, Rank, Shape, Table, linger, log, ok,
    wait_for,
};

use crate::support::{TABLES, limit_descriptors, register, use_all_tables};
use crate::usage::{EXACT_MEMORY, Usage};

/// `shortage.c`, built by the test's first process.
static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let shim = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("shortage.so");
    if std::env::var_os("HARNESS_ROLE").is_none() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guards/shortage.c");
        let built = Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&shim).status();
        assert!(built.unwrap().success());
    }
    shim
});

#[derive(Clone, Copy, Debug)]
enum Shortage {
    /// The process may open only so many more descriptors.
    Descriptors,
    /// After so many calls of `shortage.c`, one fails.
    Call,
}

impl Shortage {
    /// Returns a function that ends the shortage. That returns true if a call is known to have failed.
    fn begin(self, allowance: usize) -> Box<dyn FnOnce() -> bool> {
        if let Self::Call = self {
            // SAFETY: the shim is preloaded, and defines this as an atomic int.
            let calls: &AtomicI32 = unsafe {
                &*libc::dlsym(libc::RTLD_DEFAULT, c"calls_until_failure".as_ptr()).cast()
            };
            calls.store(allowance as i32 + 1, SeqCst);
            return Box::new(|| calls.swap(0, SeqCst) <= 0);
        }
        // SAFETY: `fcntl` only asks.
        let mut free = (0..).filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } < 0);
        let restore = limit_descriptors(free.nth(allowance).unwrap() as u64);
        Box::new(|| {
            restore();
            false
        })
    }
}

/// Runs `set_up` with ever more allowance on rank `limited`, until it has had enough. `set_up` starts the
/// shortage by calling its argument.
fn at_each_step(
    job: Job,
    limited: usize,
    set_up: impl Fn(&Rank, &mut dyn FnMut()) -> Result<(), Status>,
) {
    let job = job.env("LD_PRELOAD", &*SHIM).env("GLIBC_TUNABLES", EXACT_MEMORY);
    job.run(|rank| {
        use_all_tables(rank);
        log::take_notes();
        linger();
        let start = Usage::now();
        // The emulated GPU makes those calls too, and does not survive their failure.
        let kinds = if rank.kinds()[0] == Kind::Gpu { 1 } else { 2 };
        for shortage in [Shortage::Descriptors, Shortage::Call].into_iter().take(kinds) {
            for allowance in 0.. {
                let mut end = None;
                let mut begin = || end = (rank.me == limited).then(|| shortage.begin(allowance));
                let result = set_up(rank, &mut begin);
                let was_felt = end.is_some_and(|end| end()) || result.is_err();
                assert_ne!(result, Err(Status::INTERNAL_ERROR));
                let causes: &[_] =
                    if rank.me == limited { &["os error", "ulimit", "cuMem"] } else { &["rank"] };
                let warnings = log::take_warnings().concat();
                let has_cause = causes.iter().any(|cause| warnings.contains(cause));
                assert!(result.is_ok() || has_cause, "{warnings}");
                drop(warnings);
                start.expect_again();
                if rank.all_gather(&[was_felt.into()]).iter().all(|it| it == &[0]) {
                    assert!(allowance > 1, "{shortage:?} had no effect");
                    break;
                }
            }
        }
        use_all_tables(rank);
    });
}

fn outcome(status: Status) -> Result<(), Status> {
    if status == Status::SUCCESS { Ok(()) } else { Err(status) }
}

#[test]
fn listening_can_fail_at_each_step() {
    at_each_step(Job::new(1).once(), 0, |_, begin| {
        let (slots, mut handle, mut listener) =
            (Table::LATEST.slots(), [0_u8; HANDLE_BYTES], null_mut());
        begin();
        // SAFETY: the outputs are valid.
        unsafe {
            outcome((slots.listen)(null_mut(), 0, handle.as_mut_ptr().cast(), &mut listener))?;
            outcome((slots.close_listen)(listener))
        }
    });
}

/// The parent in the tree runs short on one table, and the child on the other.
#[test]
fn a_group_can_fail_at_each_step() {
    for (limited, table) in TABLES.into_iter().enumerate() {
        at_each_step(Job::new(2).once().env("GENEVER_TIMEOUT", "1h"), limited, |rank, begin| {
            let (memory, listening) = (Memory::new(Kind::Heap, 64), Listening::new(rank, table));
            begin();
            let group = listening.connect()?;
            // The contexts close with the group. Dropping them would wait for a rank that may have none.
            std::mem::forget(Contexts::create(&group, Shape::SMALL)?);
            register(table, &group, &memory).map(drop)
        });
    }
}

/// A sender tries again for a third of the timeout.
#[test]
fn a_net_connection_can_fail_at_each_step() {
    at_each_step(Job::new(1).on_a_network().env("GENEVER_TIMEOUT", "3s"), 0, |rank, begin| {
        let net = Net::new(rank, NetTable::V12);
        begin();
        let (mut handle, listener) = net.listen(0)?;
        let mut receiver: Opaque = null_mut();
        let mut sender = None;
        // SAFETY: the listener is open until the end, and the outputs are valid.
        unsafe {
            let mut poll = || {
                if sender.is_none() {
                    sender = net.connect(&mut handle)?;
                }
                // A TCP sender finishes alone. Over RDMA, both ends must be polled.
                if receiver.is_null() && (sender.is_some() || rank.link() != "tcp") {
                    outcome((net.slots.accept)(listener, &mut receiver, &mut null_mut()))?;
                }
                Ok((sender.is_some() && !receiver.is_null()).then_some(()))
            };
            let connected = wait_for("connect and accept", || poll().transpose());
            ok((net.slots.close_recv)(receiver));
            ok((net.slots.close_listen)(listener));
            connected
        }
    });
}
