//! The copies of NCCL in this process, and the one that a call is meant for.
//!
//! NCCL may be `libnccl.so.2`, or be linked into a shared library such as PyTorch's, and a process may have
//! both. The loader binds the callers of all copies to our entry points, and only the functions that we do not
//! export to the copies themselves. So each call must go on to the copy that its caller would have got without
//! us. `dlsym(RTLD_NEXT)` cannot tell: it does not see libraries that were loaded locally, as Python's are.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use genever_transport::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};
use parking_lot::RwLock;

use crate::logger;

const FILE_NAME: &str = "libnccl.so.2";
/// More frames than an entry point has between itself and [`for_caller`].
const MAX_FRAMES: usize = 12;

/// One copy of NCCL. It stays loaded until the process ends.
pub struct Nccl {
    pub path: PathBuf,
    span: Range<usize>,
    library: Library,
    /// False if it lacks the `pnccl` names. It may then be another tool that intercepts NCCL.
    is_certain: bool,
}

impl PartialEq for Nccl {
    fn eq(&self, other: &Self) -> bool {
        self.span == other.span
    }
}

impl Nccl {
    /// Returns the address of a function, given its `pnccl` name. A build without those has the plain name.
    pub fn function(&self, name: &str) -> Result<usize> {
        let own = |name| symbol(&self.library, name).filter(|at| self.span.contains(at));
        let plain = &name[1..];
        own(name)
            .or_else(|| own(plain))
            .ok_or_else(|| Error::Usage(format!("this release of NCCL has no {plain}")))
    }
}

/// Returns the copy of NCCL that the caller of the current entry point means. If the process has none, this
/// loads the one that the loader finds, as a program does that opens NCCL by its name.
pub fn for_caller() -> Result<&'static Nccl> {
    let mut objects = Objects::current();
    if objects.fallback.is_none() {
        // SAFETY: the program is calling NCCL, and so wants its initialisers to run.
        let library = unsafe { Library::open(Some(FILE_NAME), RTLD_NOW | RTLD_LOCAL) };
        let _library = library.map_err(|error| not_loaded(&error))?;
        objects = Objects::current();
    }
    let fallback = objects.fallback.ok_or_else(|| not_loaded(&"that name leads to Genever"))?;
    // Finding the caller takes microseconds, so a process with one copy does without.
    Ok(if objects.copies.len() == 1 { fallback } else { objects.of_caller().unwrap_or(fallback) })
}

fn not_loaded(cause: &dyn std::fmt::Display) -> Error {
    Error::Usage(format!(
        "the program calls NCCL, but has not loaded libnccl.so.2, and Genever cannot: {cause}; \
         put NCCL's folder in LD_LIBRARY_PATH"
    ))
}

/// A shared library of this process.
#[derive(Clone)]
struct Object {
    path: PathBuf,
    span: Range<usize>,
    /// The copy of NCCL that it holds.
    nccl: Option<&'static Nccl>,
    /// An address in the NCCL that it holds or depends on.
    uses: Option<usize>,
}

/// What was loaded at one time. Both lists are in the order of loading.
#[derive(Default)]
struct Objects {
    /// How many libraries the loader had loaded by then.
    loads: u64,
    all: Vec<Object>,
    copies: Vec<&'static Nccl>,
    /// An address in the copy that the global scope has.
    global: Option<usize>,
    /// The copy for callers that depend on none, such as ctypes. It never changes, since they keep their
    /// communicators.
    fallback: Option<&'static Nccl>,
}

impl Objects {
    fn current() -> Arc<Self> {
        static LATEST: RwLock<Option<Arc<Objects>>> = RwLock::new(None);
        let mut loads = 0;
        each_object(&mut |info| {
            loads = info.dlpi_adds;
            false
        });
        let latest = LATEST.read().clone().unwrap_or_default();
        if latest.loads == loads {
            return latest;
        }
        // The lock is not held meanwhile: a library's initialiser may call NCCL with the loader's lock held.
        let fresh = Arc::new(latest.updated(loads));
        *LATEST.write() = Some(fresh.clone());
        fresh
    }

    /// Lists the libraries again, and examines those that are new.
    fn updated(&self, loads: u64) -> Self {
        logger::install(None);
        let mut is_after_us = false;
        let describe = |(path, span): (PathBuf, Range<usize>)| {
            is_after_us |= span.contains(&own_address());
            let known = self.all.iter().find(|known| known.span == span && known.path == path);
            known.cloned().unwrap_or_else(|| Object::examine(path, span, is_after_us))
        };
        let all: Vec<_> = libraries().into_iter().map(describe).collect();
        let copies: Vec<_> = all.iter().filter_map(|object| object.nccl).collect();
        let global = symbol(&Library::this(), "pncclGroupStart");
        let is_global = |copy: &Nccl| global.is_some_and(|at| copy.span.contains(&at));
        let best = copies.iter().min_by_key(|copy| (!is_global(copy), !copy.is_certain));
        Self { loads, fallback: self.fallback.or(best.copied()), all, copies, global }
    }

    /// Returns the copy that the loader would have bound the caller to, if the caller depends on any. The
    /// global scope comes before a library's own dependencies, but only with what it held at that time.
    fn of_caller(&self) -> Option<&'static Nccl> {
        let holding = |at: usize| self.all.iter().find(|object| object.span.contains(&at));
        let ours = &holding(own_address())?.span;
        let mut frames = [std::ptr::null_mut(); MAX_FRAMES];
        // SAFETY: the array has room for that many return addresses.
        unsafe { libc::backtrace(frames.as_mut_ptr(), MAX_FRAMES as c_int) };
        let caller = frames.iter().map(|frame| frame.addr()).find(|at| !ours.contains(at))?;
        let candidates = [Some(holding(caller)?.uses?), self.global];
        let is_candidate =
            |copy: &&Nccl| candidates.iter().flatten().any(|at| copy.span.contains(at));
        self.copies.iter().copied().find(is_candidate)
    }
}

impl Object {
    /// A library that was loaded before ours and has only NCCL's plain names is taken for a tool that was
    /// preloaded first. It passes its calls on to us, and must not get them back.
    fn examine(path: PathBuf, span: Range<usize>, is_after_us: bool) -> Self {
        // SAFETY: the library is loaded already, so no initialiser runs.
        let Ok(library) = (unsafe { Library::open(Some(&path), RTLD_LAZY | libc::RTLD_NOLOAD) })
        else {
            return Self { path, span, nccl: None, uses: None };
        };
        let [profiling, plain, genever] = ["pncclGroupStart", "ncclGroupStart", "genever_connect"]
            .map(|name| symbol(&library, name));
        let holds = |symbol: Option<usize>| symbol.is_some_and(|at| span.contains(&at));
        let is_certain = holds(profiling) || path.ends_with(FILE_NAME);
        let is_nccl = !holds(genever) && (is_certain || holds(plain) && is_after_us);
        let nccl = is_nccl.then(|| {
            &*Box::leak(Box::new(Nccl {
                path: path.clone(),
                span: span.clone(),
                library,
                is_certain,
            }))
        });
        let uses = if is_nccl { Some(span.start) } else { profiling.or(plain) };
        Self { path, span, nccl, uses }
    }
}

fn own_address() -> usize {
    (own_address as *const ()).addr()
}

/// Looks a name up in a library and in those that it depends on.
fn symbol(library: &Library, name: &str) -> Option<usize> {
    // SAFETY: only the symbol's address is used.
    let symbol = unsafe { library.get::<*mut c_void>(name.as_bytes()) };
    symbol.ok().map(|symbol| symbol.into_raw().addr())
}

/// Returns the path and the addresses of each shared library. The program itself is not among them.
fn libraries() -> Vec<(PathBuf, Range<usize>)> {
    let mut all = Vec::new();
    each_object(&mut |info| {
        // SAFETY: the loader gives a C string, and that many program headers.
        let (name, headers) = unsafe {
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (CStr::from_ptr(info.dlpi_name), headers)
        };
        let segments = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = segments().map(|segment| segment.p_vaddr).min().unwrap_or(0);
        let end = segments().map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0);
        let [start, end] = [start, end].map(|offset| info.dlpi_addr.wrapping_add(offset) as usize);
        if !name.is_empty() {
            all.push((OsStr::from_bytes(name.to_bytes()).into(), start..end));
        }
        true
    });
    all
}

/// Returns true to go on to the next object.
type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;

fn each_object(mut visitor: Visitor) {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: `data` is the visitor below, and the loader's description lasts for this call.
        c_int::from(!unsafe { (*data.cast::<Visitor>())(&*info) })
    }
    // SAFETY: the visitor outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
}
