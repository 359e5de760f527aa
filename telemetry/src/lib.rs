//! Counters, stall reports and the timeline of a running job.
//!
//! Data paths only store to a [`Counter`]. All else is pulled by one thread, `genever-watch`, which
//! lives as long as any [`Watch`]: it looks for stalls once a second, and answers
//! [`status::survey`] with the process's [`status`].
//!
//! | To show | Use |
//! |---|---|
//! | A group of ranks | [`watch_group`], then [`count_reconnect`] and [`report_abort`] with its id |
//! | Its queues, whoever executes them | [`watch_queues`] |
//! | The engine kernel, and the time on [`SlowPaths`] | [`watch_engine`] |
//! | A connection of the net table | [`Messages`] |
//! | The paths to peers | [`watch_paths`] |
//! | A packet port | [`watch_port`] |
//! | Collectives, served or passed on | [`Calls`], and [`show_verdict`] for the reason |
//! | Something on the timeline | [`trace`] |
//! | A line in the log | `tracing`, whose events [`logging`] formats |

mod counter;
mod hub;
mod identity;
pub mod logging;
mod refresh;
pub mod snapshot;
mod socket;
mod sources;
mod stall;
pub mod status;
mod tally;
pub mod trace;
mod watcher;

pub use counter::Counter;
pub use hub::Watch;
pub use socket::{Silent, Survey, is_same_user, survey};
pub use sources::calls::{Calls, Outcome};
pub use sources::engine::{Engine, Launches, SlowPaths, watch_engine};
pub use sources::group::{count_reconnect, report_abort, watch_group};
pub use sources::messages::{MessageCounters, Messages};
pub use sources::paths::watch_paths;
pub use sources::port::watch_port;
pub use sources::queues::{QueueState, Queues, watch_queues};
pub use sources::verdict::show_verdict;
