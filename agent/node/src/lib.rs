//! What runs on each node of a job: the agent, and the runner of its workers.

pub mod agent;
pub mod bench;
pub mod exporters;
pub mod health;
pub mod injection;
pub mod kubernetes;
pub mod operator;
pub mod reboot;
pub mod runner;
pub mod status_cache;
pub mod systemd;
