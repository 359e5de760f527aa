//! Holding events, and the thread that writes them out.

use std::collections::HashSet;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use parking_lot::Mutex;
use rustix::time::ClockId;
use serde_json::{Value, json};

use super::file::TraceFile;
use super::{Moment, recorder};
use crate::identity::identity;
use crate::status::Process;

/// How often events are written out. A killed process loses the events of about this long.
const INTERVAL: Duration = Duration::from_millis(50);
/// The size of the event ring. Events that do not fit are counted and dropped.
const MAX_EVENTS: usize = 1 << 16;
const MAX_JSON_EVENTS: usize = 1 << 12;

#[derive(Clone, Copy, Debug)]
pub enum Track {
    Thread(i32),
    /// On a track of the process that has the event's name.
    Async,
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The name, which must need no escaping in JSON.
    pub name: &'static str,
    pub start: Moment,
    pub end: Moment,
    pub bytes: Option<u64>,
    pub track: Track,
}

/// A process's trace.
pub struct Recorder {
    events: ArrayQueue<Event>,
    /// Events from outside the data paths, as JSON objects to which the time and the process id are
    /// added later.
    json_events: ArrayQueue<(Moment, Value)>,
    dropped: AtomicU64,
    output: Mutex<Output>,
    writer: Mutex<Weak<Writer>>,
}

struct Output {
    file: TraceFile,
    text: String,
    pid: u32,
    /// Added to times, so that the traces of several hosts line up.
    epoch: u64,
    named_threads: HashSet<i64>,
    next_id: u64,
}

/// The id under which a process's events appear. Viewers take events with equal ids for those of one process,
/// and ranks in containers often have equal pids. So those get an id above every pid, from their host, PID
/// namespace and pid.
fn trace_pid(process: &Process) -> u32 {
    /// `PROC_PID_INIT_INO` in Linux.
    const INITIAL_NAMESPACE: u64 = 0xefff_fffc;
    if [0, INITIAL_NAMESPACE].contains(&process.pid_namespace) {
        return process.pid;
    }
    let mut hasher = DefaultHasher::new();
    (&process.host, process.pid_namespace, process.pid).hash(&mut hasher);
    1 << 30 | hasher.finish() as u32 >> 2
}

impl Recorder {
    pub fn new(file: TraceFile) -> Self {
        let process = identity();
        let now = Moment::of(ClockId::Monotonic);
        let epoch = Moment::of(ClockId::Realtime).0.wrapping_sub(now.0);
        let (text, named_threads) = Default::default();
        let mut output =
            Output { file, text, pid: trace_pid(&process), epoch, named_threads, next_id: 0 };
        let rank = process.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let name = format!("{} on {}{rank}", process.command, process.host);
        let args = json!({"name": name, "pid": process.pid});
        output.note(now, json!({"ph": "M", "name": "process_name", "args": args}));
        Self {
            events: ArrayQueue::new(MAX_EVENTS),
            json_events: ArrayQueue::new(MAX_JSON_EVENTS),
            dropped: AtomicU64::new(0),
            output: Mutex::new(output),
            writer: Mutex::default(),
        }
    }

    pub fn push(&self, event: Event) {
        if self.events.push(event).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn flush(&self) {
        let output = &mut *self.output.lock();
        for (time, note) in std::iter::from_fn(|| self.json_events.pop()).take(MAX_JSON_EVENTS) {
            output.note(time, note);
        }
        for event in std::iter::from_fn(|| self.events.pop()).take(MAX_EVENTS) {
            output.event(event);
        }
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            let note =
                json!({"ph": "i", "s": "p", "name": "events dropped", "args": {"count": dropped}});
            output.note(Moment::of(ClockId::Monotonic), note);
        }
        output.file.append(&mut output.text);
    }
}

/// Nanoseconds, shown as the format's microseconds.
struct Micros(u64);

impl std::fmt::Display for Micros {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

impl Output {
    /// `fields` are those besides the time and the process.
    fn line(&mut self, time: Moment, fields: std::fmt::Arguments) {
        let time = Micros(time.0.wrapping_add(self.epoch));
        let pid = self.pid;
        // Writing to a string cannot fail.
        let _ = write!(self.text, ",\n{{\"ts\":{time},\"pid\":{pid},{fields}}}");
    }

    fn note(&mut self, time: Moment, note: Value) {
        if let Some(thread) = note["tid"].as_i64() {
            self.name_thread(time, thread);
        }
        let object = note.to_string();
        self.line(time, format_args!("{}", &object[1..object.len() - 1]));
    }

    fn name_thread(&mut self, time: Moment, thread: i64) {
        if self.named_threads.insert(thread)
            && let Ok(name) = std::fs::read_to_string(format!("/proc/self/task/{thread}/comm"))
        {
            let args = json!({"name": name.trim_end()});
            self.note(time, json!({"ph": "M", "tid": thread, "name": "thread_name", "args": args}));
        }
    }

    fn event(&mut self, Event { name, start, end, bytes, track }: Event) {
        let args = bytes.map(|bytes| format!(r#","args":{{"bytes":{bytes}}}"#)).unwrap_or_default();
        match track {
            Track::Thread(thread) => {
                self.name_thread(start, thread.into());
                let length = Micros(end.0 - start.0);
                self.line(
                    start,
                    format_args!(r#""ph":"X","tid":{thread},"name":"{name}","dur":{length}{args}"#),
                );
            }
            Track::Async => {
                self.next_id += 1;
                let id = self.next_id;
                let pid = self.pid;
                let rest = format_args!(
                    r#""tid":{pid},"cat":"genever","name":"{name}","id2":{{"local":"{id:#x}"}}"#
                );
                self.line(start, format_args!(r#""ph":"b",{rest}{args}"#));
                self.line(end, format_args!(r#""ph":"e",{rest}"#));
            }
        }
    }
}

/// The writing thread. It runs while a communicator is open or being set up, and flushes as it ends.
pub struct Writer {
    recorder: &'static Recorder,
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
}

impl Writer {
    /// The writer, started if there is none. `None` if there is no trace.
    pub fn shared() -> Option<Arc<Self>> {
        let recorder = recorder()?;
        let mut shared = recorder.writer.lock();
        let writer = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start(recorder)));
        *shared = Arc::downgrade(&writer);
        Some(writer)
    }

    fn start(recorder: &'static Recorder) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let write = move || {
            while !stopped.load(Ordering::Acquire) {
                recorder.flush();
                std::thread::park_timeout(INTERVAL);
            }
        };
        let thread = std::thread::Builder::new().name("genever-trace".to_owned()).spawn(write);
        let thread =
            thread.inspect_err(|error| tracing::warn!("the trace will have gaps: {error}"));
        Self { recorder, thread: thread.ok(), stop }
    }

    /// Adds an event that happens now.
    pub fn note(&self, event: Value) {
        if self.recorder.json_events.push((Moment::of(ClockId::Monotonic), event)).is_err() {
            self.recorder.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn wake(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        self.recorder.flush();
    }
}
