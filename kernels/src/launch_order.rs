//! Keeping launches in the order of their calls, whichever streams and graphs they go to.
//!
//! Each launch waits for an event that the one before it records. A graph does both in nodes of its
//! own, so its replays are ordered too. Where SMs are reserved, the launch runs on a stream of
//! ours, which forks from the application's stream and joins it again.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUevent, CUevent_flags, CUevent_record_flags, CUevent_wait_flags, CUresult,
    CUstreamCaptureStatus,
};

use crate::driver::{Result, check, cuda, released};
use crate::{Context, RawStream, Stream};

const RECORD_IN_A_NODE: u32 = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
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
    unsafe fn record(&self, stream: RawStream, flags: u32) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { cuda!(cuEventRecordWithFlags(self.raw, stream.raw(), flags)) }
    }

    unsafe fn wait_on(&self, stream: RawStream, flags: u32) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { cuda!(cuStreamWaitEvent(stream.raw(), self.raw, flags)) }
    }

    /// Makes `later` wait for the work that is queued on `earlier` now.
    unsafe fn chain(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.record(earlier, 0).and_then(|()| self.wait_on(later, 0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        released(self.context.enter(|| unsafe { cuda!(cuEventDestroy_v2(self.raw)) }));
    }
}

/// The order of one communicator's launches. Dropping it waits for them.
#[derive(Debug)]
pub(crate) struct LaunchOrder {
    /// Recorded after the latest launch that was queued or replayed.
    latest: Event,
    /// Recorded after the latest launch of the capture whose id is `capture`.
    captured: Event,
    capture: Option<u64>,
    /// Two streams on the reserved SMs, one for plain launches and one that joins captures, and the
    /// event that chains them to the application's stream.
    reserved_streams: Option<([Stream; 2], Event)>,
}

impl LaunchOrder {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let reserved_streams = || -> Result<_> {
            Ok(([Stream::reserved(context)?, Stream::reserved(context)?], Event::new(context)?))
        };
        Ok(Self {
            latest: Event::new(context)?,
            captured: Event::new(context)?,
            capture: None,
            reserved_streams: context.reservation().map(|_| reserved_streams()).transpose()?,
        })
    }

    /// Calls `launch` with the stream on which it must queue its work.
    ///
    /// # Safety
    /// The stream must exist.
    pub unsafe fn enqueue(
        &mut self,
        stream: RawStream,
        launch: impl FnOnce(RawStream) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for `stream`, the others are ours, and the context is current.
        self.latest.context.enter(|| unsafe {
            let capture = capture_of(stream)?;
            match capture {
                None => self.latest.wait_on(stream, 0)?,
                Some(_) if capture == self.capture => self.captured.wait_on(stream, 0)?,
                Some(_) => self.latest.wait_on(stream, WAIT_IN_A_NODE)?,
            }
            match &self.reserved_streams {
                None => launch(stream)?,
                Some((streams, handoff)) => {
                    let reserved = streams[usize::from(capture.is_some())].raw();
                    handoff.chain(stream, reserved)?;
                    launch(reserved)?;
                    handoff.chain(reserved, stream)?;
                }
            }
            if capture.is_none() {
                return self.latest.record(stream, 0);
            }
            self.capture = capture;
            self.latest.record(stream, RECORD_IN_A_NODE)?;
            self.captured.record(stream, 0)
        })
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
unsafe fn capture_of(stream: RawStream) -> Result<Option<u64>> {
    let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut status, mut id) = (none, 0);
    let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
    // SAFETY: the outputs are locals or null, and the caller vouches for the stream.
    unsafe {
        cuda!(cuStreamGetCaptureInfo_v2(stream.raw(), &mut status, &mut id, graph, nodes, count))?;
    }
    Ok((status != none).then_some(id))
}
