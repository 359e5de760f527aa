//! Queues that a ConnectX executes, made with mlx5dv and DEVX.
