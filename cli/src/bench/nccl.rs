//! A communicator of the NCCL that the loader finds, to measure against.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use genever_collectives::{Call, Collective};
use genever_kernels::{Context, Stream};
use genever_transport::Group;
use libloading::Library;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// The signature of one of NCCL's collectives. Pointers, counts and streams are each one register
/// wide.
type CollectiveFn = unsafe extern "C" fn(u64, u64, usize, c_int, usize, usize) -> c_int;
/// The signature of a collective that also takes an operation or a root.
type CollectiveFnWithExtra =
    unsafe extern "C" fn(u64, u64, usize, c_int, c_int, usize, usize) -> c_int;

#[derive(Clone, Copy)]
enum Function {
    Plain(CollectiveFn),
    WithExtra(CollectiveFnWithExtra),
}

pub struct Nccl {
    comm: usize,
    /// The function for each collective, or `None` if this NCCL release lacks it.
    functions: [Option<Function>; Collective::ALL.len()],
    context: Arc<Context>,
    timeout: Duration,
    library: Library,
}

impl Nccl {
    /// Every rank must call this.
    pub fn new(group: &Group, context: &Arc<Context>) -> Result<Self> {
        // SAFETY: NCCL's initialisers are harmless.
        let library = unsafe { Library::new("libnccl.so.2") }.map_err(|error| {
            genever_transport::Error::Usage(format!(
                "{error}: add NCCL's folder to LD_LIBRARY_PATH"
            ))
        });
        let library = group.agree("loading NCCL", library)?;
        // The `pnccl` names bypass a preloaded Genever.
        // SAFETY: the types are those of `nccl.h`, and `self` keeps the library.
        let functions = Collective::ALL.map(|collective| unsafe {
            let plain = |name: &[u8]| library.get(name).ok().map(|it| Function::Plain(*it));
            let with_extra =
                |name: &[u8]| library.get(name).ok().map(|it| Function::WithExtra(*it));
            match collective {
                Collective::AllReduce => with_extra(b"pncclAllReduce"),
                Collective::AllGather => plain(b"pncclAllGather"),
                Collective::ReduceScatter => with_extra(b"pncclReduceScatter"),
                Collective::AllToAll => plain(b"pncclAlltoAll"),
                Collective::Broadcast => with_extra(b"pncclBroadcast"),
            }
        });
        let context = context.clone();
        let timeout = group.settings().timeout;
        let mut nccl = Self { comm: 0, functions, context, timeout, library };

        let mut id = UniqueId([0; 128]);
        let mut comm = 0;
        // SAFETY: the types are those of `nccl.h`, and the outputs are locals.
        unsafe {
            if group.rank() == 0 {
                let get_id: unsafe extern "C" fn(&mut UniqueId) -> c_int =
                    nccl.find("pncclGetUniqueId")?;
                nccl.call("ncclGetUniqueId", || get_id(&mut id))?;
            }
            id.0 = group.all_gather("sharing NCCL's id", id.0.to_vec())?[0][..].try_into()?;
            let init: unsafe extern "C" fn(&mut usize, c_int, UniqueId, c_int) -> c_int =
                nccl.find("pncclCommInitRank")?;
            let (rank, ranks) = (group.rank() as c_int, group.ranks() as c_int);
            nccl.call("ncclCommInitRank", || init(&mut comm, ranks, id, rank))?;
        }
        nccl.comm = comm;
        Ok(nccl)
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn find<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: passed on to the caller.
        Ok(*unsafe { self.library.get(name.as_bytes()) }?)
    }

    fn call(&self, name: impl std::fmt::Display, call: impl FnOnce() -> c_int) -> Result<()> {
        let status = self.context.enter(|| Ok(call()))?;
        // SAFETY: the type is that of `nccl.h`, and the function returns a constant string.
        let explain = || unsafe {
            let explain: unsafe extern "C" fn(c_int) -> *const c_char =
                self.find("ncclGetErrorString").ok()?;
            CStr::from_ptr(explain(status)).to_str().ok()
        };
        ensure!(
            status == 0,
            "NCCL's {name} failed: {}",
            explain().unwrap_or("for no stated reason")
        );
        Ok(())
    }

    fn function(&self, collective: Collective) -> Option<Function> {
        self.functions[collective as usize]
    }

    pub fn has(&self, collective: Collective) -> bool {
        self.function(collective).is_some()
    }

    /// # Safety
    /// The caller must follow NCCL's API contract for the call.
    pub unsafe fn enqueue(&self, call: &Call, stream: &Stream) -> Result<()> {
        let Call { collective, input, output, count, .. } = *call;
        let function =
            self.function(collective).with_context(|| format!("this NCCL has no {collective}"))?;
        let extra = if collective.reduces() { call.operation as c_int } else { call.root as c_int };
        let datatype = call.datatype as c_int;
        let stream = stream.raw().0;
        // SAFETY: passed on to the caller.
        self.call(collective, || unsafe {
            match function {
                Function::Plain(it) => it(input, output, count, datatype, self.comm, stream),
                Function::WithExtra(it) => {
                    it(input, output, count, datatype, extra, self.comm, stream)
                }
            }
        })
    }

    pub fn wait(&self, stream: &Stream) -> Result<()> {
        let start = Instant::now();
        while !stream.is_idle()? {
            ensure!(
                start.elapsed() < self.timeout,
                "NCCL's calls did not end in time (GENEVER_TIMEOUT)"
            );
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Nccl {
    /// Aborts, since destroying could wait for a rank that has failed.
    fn drop(&mut self) {
        // SAFETY: the type is that of `nccl.h`, and the communicator, which may be null, is not used again.
        let _ = unsafe {
            self.find::<unsafe extern "C" fn(usize) -> c_int>("pncclCommAbort")
                .and_then(|abort| self.call("ncclCommAbort", || abort(self.comm)))
        };
    }
}
