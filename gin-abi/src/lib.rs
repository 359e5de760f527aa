//! Layouts that NCCL and a ConnectX define.
