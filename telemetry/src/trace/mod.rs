//! The timeline of `GENEVER_TRACE`, in the JSON format that Perfetto reads.
//!
//! Data paths put fixed-size events in a ring, and a thread writes them out. Without a trace they
//! cost one load.

mod file;
mod tracks;
mod writer;

use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering};

use genever_fork::Process;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
pub(crate) use tracks::Tracks;
use writer::{Event, Recorder, Track, Writer};

/// Null until a trace starts. Recorders are never freed.
static RECORDER: AtomicPtr<(Recorder, Process)> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
fn recorder() -> Option<&'static Recorder> {
    // SAFETY: it is null, or a recorder that `start` has leaked.
    let (recorder, process) = unsafe { RECORDER.load(Ordering::Acquire).as_ref() }?;
    // A forked child has no writer thread, and may have inherited the recorder with its locks held.
    process.is_current().then_some(recorder)
}

/// Starts this process's trace, unless it has one. In `pattern`, `%p` stands for the process id and
/// `%h` for the host's name. The error names the file and the cause.
pub fn start(pattern: &Path) -> Result<(), String> {
    static STARTING: Mutex<()> = Mutex::new(());
    extern "C" fn at_exit() {
        if let Some(recorder) = recorder() {
            recorder.flush();
        }
    }
    let _starting = STARTING.lock();
    if recorder().is_none() {
        let recorder = Recorder::new(file::TraceFile::create(pattern)?);
        RECORDER.store(Box::into_raw(Box::new((recorder, Process::current()))), Ordering::Release);
        // SAFETY: the handler may run at any time, and more than once.
        unsafe { libc::atexit(at_exit) };
    }
    Ok(())
}

/// A time on the timeline.
#[derive(Clone, Copy, Debug)]
pub struct Moment(u64);

impl Moment {
    /// `None` if there is no trace.
    #[inline]
    pub fn now() -> Option<Self> {
        recorder().map(|_| Self::of(ClockId::Monotonic))
    }

    fn of(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// Records something that lasted from this moment until now, and may overlap others of its name.
    /// It neither allocates nor waits.
    pub fn until_now(self, name: &'static str, bytes: Option<u64>) {
        self.record(name, bytes, Track::Async);
    }

    fn record(self, name: &'static str, bytes: Option<u64>, track: Track) {
        if let Some(recorder) = recorder() {
            let end = Self::of(ClockId::Monotonic);
            recorder.push(Event { name, start: self, end, bytes, track });
        }
    }
}

fn thread_id() -> i32 {
    thread_local!(static ID: i32 = rustix::thread::gettid().as_raw_nonzero().get());
    ID.with(|id| *id)
}

/// A call on a data path, which ends when this is dropped.
#[must_use]
#[derive(Debug)]
pub struct Span {
    start: Option<Moment>,
    name: &'static str,
    bytes: Option<u64>,
}

/// Shows a call on this thread's track. It neither allocates nor waits.
#[inline]
pub fn span(name: &'static str, bytes: Option<u64>) -> Span {
    Span { start: Moment::now(), name, bytes }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some(start) = self.start {
            start.record(self.name, self.bytes, Track::Thread(thread_id()));
        }
    }
}

/// A set-up call, which ends when this is dropped.
#[must_use]
pub struct Step(Option<(std::sync::Arc<Writer>, i32)>);

/// Shows a set-up call on this thread's track from its start, and so also if it never ends.
pub fn step(name: impl std::fmt::Display) -> Step {
    Step(Writer::shared().map(|writer| {
        writer.note(json!({"ph": "B", "tid": thread_id(), "name": name.to_string()}));
        (writer, thread_id())
    }))
}

impl Drop for Step {
    fn drop(&mut self) {
        if let Some((writer, thread)) = &self.0 {
            writer.note(json!({"ph": "E", "tid": thread}));
        }
    }
}

/// Marks something rare, such as a fault, and has the trace written out at once.
pub fn mark(name: &'static str, text: impl std::fmt::Display) {
    if let Some(writer) = Writer::shared() {
        let args = json!({"text": text.to_string()});
        writer.note(json!({"ph": "i", "s": "p", "tid": thread_id(), "name": name, "args": args}));
        writer.wake();
    }
}
