//! The `mlx5` link: a ConnectX executes the queues.
