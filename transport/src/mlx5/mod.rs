//! The `mlx5` backend: a ConnectX executes the queues. No thread of ours is on the data path unless the GPU
//! cannot ring the card.
//!
//! As a group connects, [`select`] tries each doorbell mode with real traffic.
//!
//! | Thread | Work |
//! |---|---|
//! | `genever-rdma` | Takes the card's error events |
//! | `genever-dbproxy` | With the `cpu` doorbell, passes the kernels' doorbells on to the card |

mod backend;
mod connect;
mod monitor;
mod on_demand;
mod pairs;
mod probe;
mod progress;
mod proxy;
mod queue_set;
mod report;
mod select;
#[cfg(test)]
mod tests;
mod uar;
mod umem;
mod view;

pub(crate) use backend::Mlx5Backend;
pub use select::CardChoice;
pub(crate) use select::select;
pub use umem::RingPlace;

use crate::error::Error;

impl From<genever_mlx5::Error> for Error {
    fn from(error: genever_mlx5::Error) -> Self {
        match error {
            genever_mlx5::Error::Rdma(error) => error.into(),
            error => Self::System(error.to_string()),
        }
    }
}
