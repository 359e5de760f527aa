//! What only the `mlx5` and `verbs` links do, on the virtual ConnectX. `ci/test-mlx5` runs these.

mod fabrics;
mod failover;
mod failures;
mod flaps;
mod net_failover;
mod on_demand;
mod ports;
mod reference;
mod refusals;
mod seeded;
mod set_up;
#[path = "../faults/status.rs"]
mod status;
mod step_downs;
mod support;
