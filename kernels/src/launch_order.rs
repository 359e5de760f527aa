//! Keeping launches in the order of their calls, whichever streams and graphs they go to.
//!
//! Each batch of launches waits for an event that the one before it records, unless both are on one stream. A graph
//! waits in a node before its first launch and records in a node after its last, so its replays are ordered
//! too, and nothing lies between its kernels. Where SMs are reserved, the launches run on a stream of ours, which
//! forks from the application's stream and joins it again.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUevent, CUevent_flags, CUevent_wait_flags, CUgraphNode, CUresult, CUstreamCaptureStatus,
};

use crate::driver::{Result, check, cuda, released};
use crate::{Context, RawStream, Stream};

const WAIT_IN_A_NODE: u32 = CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;

#[derive(Debug)]
struct Event {
    raw: CUevent,
    context: Arc<Context>,
}

// SAFETY: events belong to a context, not to a thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let mut raw = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the output is a local.
        context.enter(|| unsafe { cuda!(cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { raw, context: context.clone() })
    }

    /// # Safety
    /// Here and below: the stream exists, and the context is current.
    unsafe fn record(&self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { cuda!(cuEventRecordWithFlags(self.raw, stream.raw(), 0)) }
    }

    unsafe fn wait_on(&self, stream: RawStream, flags: u32) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { cuda!(cuStreamWaitEvent(stream.raw(), self.raw, flags)) }
    }

    /// Makes `later` wait for the work that is queued on `earlier` now.
    unsafe fn chain(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.record(earlier).and_then(|()| self.wait_on(later, 0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        released(self.context.enter(|| unsafe { cuda!(cuEventDestroy_v2(self.raw)) }));
    }
}

/// The node in which a graph that is being captured records the event of its latest launch.
#[derive(Debug)]
struct RecordNode {
    capture: u64,
    node: usize,
    /// The nodes that it depends on.
    after: Vec<usize>,
}

impl RecordNode {
    /// Makes `known`, or a new node if that is of another capture, record `event` after what `stream` holds.
    ///
    /// # Safety
    /// The stream must be capturing, and its context be current.
    unsafe fn place(known: &mut Option<Self>, event: &Event, stream: RawStream) -> Result<()> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut capture, mut graph, mut nodes, mut count) = (0, null_mut(), std::ptr::null(), 0);
        // SAFETY: the outputs are locals. The driver's list stays valid until the next call on the stream, and
        // a graph keeps its nodes while it is being captured.
        unsafe {
            cuda!(cuStreamGetCaptureInfo_v2(
                stream.raw(),
                &mut status,
                &mut capture,
                &mut graph,
                &mut nodes,
                &mut count
            ))?;
            let after: Vec<_> = (0..count).map(|index| *nodes.add(index) as usize).collect();
            let mut node = null_mut();
            if let Some(old) = known.take().filter(|known| known.capture == capture) {
                node = old.node as CUgraphNode;
                for from in old.after {
                    cuda!(cuGraphRemoveDependencies(graph, &(from as CUgraphNode), &node, 1))?;
                }
                for &from in &after {
                    cuda!(cuGraphAddDependencies(graph, &(from as CUgraphNode), &node, 1))?;
                }
            } else {
                cuda!(cuGraphAddEventRecordNode(
                    &mut node,
                    graph,
                    after.as_ptr().cast(),
                    count,
                    event.raw
                ))?;
            }
            *known = Some(Self { capture, node: node as usize, after });
        }
        Ok(())
    }
}

/// The order of one communicator's launches. Dropping it waits for them.
#[derive(Debug)]
pub(crate) struct LaunchOrder {
    /// Recorded after the latest launch that was queued or replayed.
    latest: Event,
    /// The id of the stream that `latest` was last recorded on outside a graph.
    latest_stream: Option<u64>,
    /// Recorded after the latest launch of the capture that `record_node` is in.
    captured: Event,
    record_node: Option<RecordNode>,
    /// Whether any launch has been captured.
    has_graphs: bool,
    /// Chains one stream to another.
    handoff: Event,
    /// Streams of ours, on the reserved SMs if there are any: one for plain launches and one that joins captures.
    own_streams: Option<[Stream; 2]>,
    /// Whether all launches run on those.
    is_reserved: bool,
    /// The stream of ours that has forked from the application's, and has yet to join it.
    branch: Option<RawStream>,
    /// The capture of the current batch.
    capture: Option<u64>,
}

impl LaunchOrder {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self {
            latest: Event::new(context)?,
            latest_stream: None,
            captured: Event::new(context)?,
            record_node: None,
            has_graphs: false,
            handoff: Event::new(context)?,
            own_streams: None,
            is_reserved: context.reservation().is_some(),
            branch: None,
            capture: None,
        })
    }

    /// Calls `launch` with the stream on which it must queue its work. That work follows all `streams` and the
    /// earlier launches, and the streams follow it.
    ///
    /// # Safety
    /// The streams must exist.
    pub unsafe fn enqueue<T>(
        &mut self,
        streams: &[RawStream],
        launch: impl FnOnce(&mut Self, RawStream) -> T,
    ) -> Result<T> {
        let (&first, others) = streams.split_first().expect("a batch has a stream");
        // SAFETY: the caller vouches for `streams`, the others are ours, and the context is current.
        self.latest.context.clone().enter(|| unsafe {
            for stream in others.iter().copied().chain(self.branch.take()) {
                self.handoff.chain(stream, first)?;
            }
            let id = self.wait_for_latest(first)?;
            let result = if self.is_reserved {
                let reserved = self.fork(first)?;
                let result = launch(self, reserved);
                // After `branch_from`, the join is left to the next batch.
                if self.branch.is_none() {
                    self.handoff.chain(reserved, first)?;
                }
                result
            } else {
                launch(self, first)
            };
            let event = self.record_latest(first, id)?;
            others.iter().try_for_each(|&stream| event.wait_on(stream, 0))?;
            Ok(result)
        })
    }

    /// Makes `stream` wait for the launches so far.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn hold(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller, and the context is current.
        self.latest.context.clone().enter(|| unsafe { self.wait_for_latest(stream).map(drop) })
    }

    /// Makes later launches wait for what `stream` holds now, which must follow the launches so far.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn follow(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller, and the context is current.
        self.latest.context.clone().enter(|| unsafe {
            let id = self.identify(stream)?;
            self.record_latest(stream, id).map(drop)
        })
    }

    /// Within [`LaunchOrder::enqueue`]: starts a branch that follows `stream`, and that only the next batch joins.
    ///
    /// # Safety
    /// `stream` must be the one that `enqueue` has passed.
    pub unsafe fn branch_from(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.branch = Some(if self.is_reserved { stream } else { unsafe { self.fork(stream)? } });
        Ok(())
    }

    /// Calls `launch` with the stream of the branch, if one has yet to be joined.
    pub fn on_branch<T>(
        &mut self,
        launch: impl FnOnce(&mut Self, RawStream) -> T,
    ) -> Result<Option<T>> {
        let Some(branch) = self.branch else { return Ok(None) };
        self.latest.context.clone().enter(|| Ok(Some(launch(self, branch))))
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    /// Returns a stream of ours that follows `stream`.
    ///
    /// # Safety
    /// Here and below: the stream exists, and the context is current.
    unsafe fn fork(&mut self, stream: RawStream) -> Result<RawStream> {
        let context = &self.latest.context;
        let streams = match &self.own_streams {
            Some(streams) => streams,
            None => {
                self.own_streams.insert([Stream::reserved(context)?, Stream::reserved(context)?])
            }
        };
        let own = streams[usize::from(self.capture.is_some())].raw();
        // SAFETY: passed on to the caller.
        unsafe { self.handoff.chain(stream, own).map(|()| own) }
    }

    /// Notes which capture `stream` is in. Returns its id if it is in none.
    unsafe fn identify(&mut self, stream: RawStream) -> Result<Option<u64>> {
        let mut id = 0;
        // SAFETY: passed on to the caller, and the output is a local.
        unsafe {
            self.capture = capture_of(stream)?;
            if self.capture.is_some() {
                return Ok(None);
            }
            cuda!(cuStreamGetId(stream.raw(), &mut id))?;
        }
        Ok(Some(id))
    }

    /// Returns what [`LaunchOrder::identify`] does.
    unsafe fn wait_for_latest(&mut self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: passed on to the caller.
        unsafe {
            let id = self.identify(stream)?;
            match self.capture {
                // A replay may have recorded the event on any stream.
                None if id == self.latest_stream && !self.has_graphs => {}
                None => self.latest.wait_on(stream, 0)?,
                capture if capture == self.record_node.as_ref().map(|it| it.capture) => {
                    self.captured.wait_on(stream, 0)?
                }
                Some(_) => self.latest.wait_on(stream, WAIT_IN_A_NODE)?,
            }
            Ok(id)
        }
    }

    /// Returns the event that other streams can wait for. `id` is what [`LaunchOrder::identify`] has returned.
    unsafe fn record_latest(&mut self, stream: RawStream, id: Option<u64>) -> Result<&Event> {
        // SAFETY: passed on to the caller.
        unsafe {
            if id.is_some() {
                self.latest_stream = id;
                return self.latest.record(stream).map(|()| &self.latest);
            }
            self.has_graphs = true;
            RecordNode::place(&mut self.record_node, &self.latest, stream)?;
            self.captured.record(stream).map(|()| &self.captured)
        }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        self.latest.context.enter(|| match unsafe { sys::cuEventQuery(self.latest.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }
}

impl Drop for LaunchOrder {
    fn drop(&mut self) {
        let Event { raw, context } = &self.latest;
        // SAFETY: the event lives as long as `self`.
        released(context.enter(|| unsafe { cuda!(cuEventSynchronize(*raw)) }));
    }
}

/// The id of the capture that `stream` is in.
///
/// # Safety
/// The stream must exist.
pub(crate) unsafe fn capture_of(stream: RawStream) -> Result<Option<u64>> {
    let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut status, mut id) = (none, 0);
    let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the outputs are locals or null, and the caller vouches for the stream.
    unsafe {
        cuda!(cuStreamGetCaptureInfo_v2(stream.raw(), &mut status, &mut id, graph, nodes, count))?;
    }
    Ok((status != none).then_some(id))
}
