//! The `mlx5` link: a ConnectX executes the queues, and no thread of ours is on the data path unless the
//! GPU cannot ring the card.
//!
//! A group [`choose`]s a [`Fabric`] as it connects, by trying each doorbell with real traffic. Its sets
//! of queues are then [`CardQueues`].
//!
//! | Thread | Work |
//! |---|---|
//! | `genever-mlx5` | Asks the firmware whether the queue pairs still work |
//! | `genever-ring` | With the `cpu` doorbell, passes the kernels' doorbells on |

mod bells;
mod choice;
mod fabric;
mod memory;
mod probe;
mod progress;
mod queues;
mod regions;
mod report;
mod ringer;
mod set;
#[cfg(test)]
mod tests;
mod view;
mod watcher;

pub use choice::CardChoice;
pub(crate) use choice::{Meeting, choose};
pub(crate) use fabric::Fabric;
pub use memory::RingPlace;
pub(crate) use queues::{CardQueues, Writers};
pub(crate) use regions::{Reach, Registration};

use crate::error::Error;

impl From<genever_mlx5::Error> for Error {
    fn from(error: genever_mlx5::Error) -> Self {
        match error {
            genever_mlx5::Error::Rdma(error) => error.into(),
            error => Self::System(error.to_string()),
        }
    }
}
