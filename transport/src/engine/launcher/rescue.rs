//! Serving the queues while a launch in the application's context does not start.
//!
//! The application cannot block a private context. From there the CPU serves the queues through the copy
//! engines, which need no SM. A kernel in that context takes turns with the application's, milliseconds
//! each, so it runs only where the CPU may not. Under MPS it runs at full speed, and is tried first.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use genever_kernels::{Context, CopyEngines};
use genever_telemetry::trace;

use super::launches::Launches;
use super::status::Means;
use super::{FIRST_LAUNCH_TIMEOUT, LAUNCH_TIMEOUT, PRIVATE, Shared};
use crate::error::Result;

/// The time on slow paths after which the user is told.
const NOTICEABLE: Duration = Duration::from_secs(1);

struct Rescuer {
    copies: Option<CopyEngines>,
    /// In the private context, once a kernel has been needed there.
    launches: Option<Launches>,
    private: Option<Arc<Context>>,
    is_under_mps: bool,
    has_warned: bool,
    last_rescue: Option<Instant>,
}

/// The rescuing thread.
pub(super) fn on_demand(shared: &Shared, primary: &Arc<Context>) -> Result<()> {
    let mut rescuer: Option<Rescuer> = None;
    while !shared.is_stopped() {
        let is_asked = shared.needs_rescue.swap(false, Ordering::Acquire);
        if is_asked && shared.is_rung() && !shared.kernel_runs() {
            rescuer.get_or_insert_with(|| Rescuer::new(shared, primary)).rescue(shared)?;
        } else if let Some(rescuer) = &mut rescuer {
            rescuer.wait(shared)?;
        } else {
            std::thread::park();
        }
    }
    Ok(())
}

impl Rescuer {
    fn new(shared: &Shared, primary: &Arc<Context>) -> Self {
        tracing::info!(
            "the engine kernel does not start in the application's CUDA context; creating a private one"
        );
        let _step = trace::step("creating a private CUDA context");
        let private = primary.gpu().private_context().inspect_err(|error| {
            tracing::warn!(
                "the engine kernel cannot start, and there is no private context to serve its queues from: {error}. \
                 The application's context is used instead, where cudaFree or a lazy kernel load stalls kernels \
                 that wait for the network. Leave 600 MiB of GPU memory free to avoid that"
            );
        });
        let private = private.ok();
        // SAFETY: the thread that owns the rescuer holds `shared`.
        let copies = unsafe { shared.cpu.open(private.as_ref().unwrap_or(primary)) };
        let copies = copies.inspect_err(|error| {
            tracing::warn!("the CPU cannot serve the queues in the engine kernel's place: {error}");
        });
        let means = Means { private_context: private.is_some(), copy_engines: copies.is_ok() };
        shared.clocks.note_means(means);
        shared.has_rescued.store(true, Ordering::Relaxed);
        Self {
            copies: copies.ok(),
            launches: None,
            private,
            is_under_mps: primary.gpu().is_under_mps(),
            has_warned: false,
            last_rescue: None,
        }
    }

    fn rescue(&mut self, shared: &Shared) -> Result<()> {
        let may_serve = shared.cpu.may_serve();
        let is_prompt = self.copies.as_ref().is_some_and(CopyEngines::are_prompt);
        let prefers_kernel = self.is_under_mps || !is_prompt || !may_serve;
        if !(prefers_kernel && self.try_kernel(shared)?)
            && let Some(copies) = self.copies.as_mut().filter(|_| may_serve)
        {
            let _span = trace::span("serve from the CPU", None);
            shared.clocks.note_cpu(true);
            let served = shared.cpu.run(copies, shared.control(), &shared.gates, || {
                shared.clocks.note_pass();
                shared.dispatcher.wake();
                shared.kernel_runs() || shared.is_stopped()
            });
            shared.clocks.note_cpu(false);
            served?;
        }
        self.last_rescue = Some(Instant::now());
        self.warn_once(shared);
        std::thread::yield_now();
        Ok(())
    }

    /// Launches the kernel from the private context. Returns false if it cannot, or has waited too long to start.
    fn try_kernel(&mut self, shared: &Shared) -> Result<bool> {
        if let Some(context) = self.private.take() {
            let launches = Launches::new(shared, &context, PRIVATE).inspect_err(|error| {
                tracing::warn!(
                    "the engine kernel cannot be loaded into the private context: {error}"
                );
            });
            self.launches = launches.ok();
        }
        let Some(launches) = &mut self.launches else { return Ok(false) };
        let timeout = if self.is_under_mps { LAUNCH_TIMEOUT } else { FIRST_LAUNCH_TIMEOUT };
        match launches.delay(shared) {
            Some(delay) => Ok(delay < timeout),
            None => launches.launch(shared).map(|()| true),
        }
    }

    /// Waits for the next call. As long as the application's context holds up a launch, its thread cannot
    /// linger, so this one does.
    fn wait(&mut self, shared: &Shared) -> Result<()> {
        let primary = shared.kernel(super::PRIMARY);
        let is_held_up = primary.started < shared.asked.load(Ordering::Relaxed);
        let lingers = is_held_up && shared.is_recent(self.last_rescue) && !shared.kernel_runs();
        match &mut self.launches {
            _ if lingers => shared.spin(),
            Some(launches) if launches.is_outstanding(shared) => {
                launches.serve_requests(shared)?;
                if launches.delay(shared).is_none() {
                    self.last_rescue = Some(Instant::now());
                }
            }
            _ => std::thread::park(),
        }
        Ok(())
    }

    fn warn_once(&mut self, shared: &Shared) {
        let times = shared.clocks.slow_paths();
        let in_turns = if self.is_under_mps { Duration::ZERO } else { times.private_kernel };
        if self.has_warned || times.cpu + in_turns < NOTICEABLE {
            return;
        }
        self.has_warned = true;
        let way = if times.cpu > in_turns {
            "the CPU has served the queues instead, which is several times slower"
        } else {
            "it has run in a second CUDA context instead, where each step takes milliseconds"
        };
        tracing::warn!(
            "the engine kernel often cannot start beside the application's kernels. For {:.1?} {way}. \
             Leave half an SM free or set GENEVER_SMS, raise CUDA_DEVICE_MAX_CONNECTIONS if it is set, and keep \
             cudaFree and first launches away from kernels that wait for the network. `genever top` shows the time",
            times.cpu + in_turns
        );
    }
}
