//! Loading kernels ahead of their use, since a load waits for the kernels that are running.

use std::sync::Arc;

use crate::launch::Kernel;
use crate::{Context, Result, collective, engine, probe};

/// While this exists, making a communicator in the context loads no module.
#[derive(Debug)]
pub struct Resident {
    _collective: collective::Kernels,
    _others: [Kernel; 3],
}

impl Resident {
    /// Loads what the context lacks.
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let [engine, copy] = engine::load(context)?;
        Ok(Self {
            _collective: collective::Kernels::load(context)?,
            _others: [engine, copy, probe::load(context)?],
        })
    }
}
