//! What only the `mlx5` link does, on the virtual ConnectX. `ci/test-mlx5` runs these.

mod failures;
mod on_demand;
mod refusals;
mod set_up;
mod step_downs;
mod support;
