//! Counters, their snapshots and the timeline of a running job.
