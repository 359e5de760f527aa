//! The `tracing` subscriber of the library and of the command.
//!
//! It turns each event into one line, followed by the fields of its spans, and passes that to a sink:
//!
//! ```text
//! a peer's connection is lost [communicator 3, rank 0, peer 5]
//! ```
//!
//! `tracing-subscriber`'s registry cannot serve here. It panics on a thread whose thread-local storage has
//! been destroyed, and programs destroy their communicators from exit handlers, which run after that.

use std::cell::Cell;
use std::fmt::{Debug, Write};

use parking_lot::Mutex;
use slab::Slab;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Spans that a thread enters beyond this depth add no fields.
const MAX_DEPTH: usize = 8;

thread_local! {
    /// The spans that this thread has entered, and their number. The type has no destructor.
    static ENTERED: Cell<([u64; MAX_DEPTH], usize)> = const { Cell::new(([0; MAX_DEPTH], 0)) };
}

/// One line of the log.
#[derive(Debug)]
#[non_exhaustive]
pub struct Line<'a> {
    /// The message and the fields.
    pub text: &'a str,
    /// True for a warning or an error, and false for information.
    pub is_warning: bool,
    /// The source file that logged it.
    pub file: &'static str,
    /// The line in that file.
    pub line: u32,
}

/// Sends the process's events of level `INFO` and above to `sink`, unless it has a subscriber already.
pub fn install(sink: fn(&Line)) {
    let _ = tracing::subscriber::set_global_default(Formatter { sink, spans: Mutex::default() });
}

struct Formatter {
    sink: fn(&Line),
    /// A span's id is its key plus one.
    spans: Mutex<Slab<OpenSpan>>,
}

struct OpenSpan {
    /// Its own fields, after those of its parents.
    fields: String,
    handles: usize,
}

#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let separator = if self.fields.is_empty() { "" } else { ", " };
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, "{separator}{name} {value:?}"),
        };
    }
}

fn key(span: u64) -> usize {
    span as usize - 1
}

impl Formatter {
    /// Starts a text with the fields of `parent`, or of the innermost entered span if `is_contextual`.
    fn inherit(&self, parent: Option<&Id>, is_contextual: bool) -> Text {
        let (entered, depth) = ENTERED.get();
        let innermost = entered[..depth.min(MAX_DEPTH)].last().copied();
        let parent = if is_contextual { innermost } else { parent.map(Id::into_u64) };
        let fields = parent.map(|span| self.spans.lock()[key(span)].fields.clone());
        Text { message: String::new(), fields: fields.unwrap_or_default() }
    }
}

impl Subscriber for Formatter {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() <= Level::INFO
    }

    fn new_span(&self, span: &Attributes) -> Id {
        let mut text = self.inherit(span.parent(), span.is_contextual());
        span.record(&mut text);
        let key = self.spans.lock().insert(OpenSpan { fields: text.fields, handles: 1 });
        Id::from_u64(key as u64 + 1)
    }

    fn record(&self, span: &Id, values: &Record) {
        let mut text = self.inherit(Some(span), false);
        values.record(&mut text);
        self.spans.lock()[key(span.into_u64())].fields = text.fields;
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, event: &Event) {
        let mut text = self.inherit(event.parent(), event.is_contextual());
        event.record(&mut text);
        let Text { mut message, fields } = text;
        if !fields.is_empty() {
            message = format!("{message} [{fields}]");
        }
        let metadata = event.metadata();
        (self.sink)(&Line {
            text: &message,
            is_warning: *metadata.level() <= Level::WARN,
            file: metadata.file().unwrap_or_default(),
            line: metadata.line().unwrap_or_default(),
        });
    }

    fn enter(&self, span: &Id) {
        let (mut entered, depth) = ENTERED.get();
        if let Some(slot) = entered.get_mut(depth) {
            *slot = span.into_u64();
        }
        ENTERED.set((entered, depth + 1));
    }

    /// Spans are entered through guards in nested scopes, so the innermost is always left first.
    fn exit(&self, _: &Id) {
        let (entered, depth) = ENTERED.get();
        ENTERED.set((entered, depth.saturating_sub(1)));
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.spans.lock()[key(span.into_u64())].handles += 1;
        span.clone()
    }

    fn try_close(&self, span: Id) -> bool {
        let key = key(span.into_u64());
        let mut spans = self.spans.lock();
        spans[key].handles -= 1;
        let is_last = spans[key].handles == 0;
        if is_last {
            spans.remove(key);
        }
        is_last
    }
}
