//! What runs on each node of a job: the agent, and the runner of its workers.

pub mod agent;
pub mod bench;
pub mod board;
pub mod health;
pub mod injection;
pub mod kubernetes;
pub mod operator;
pub mod outlets;
pub mod reboot;
pub mod runner;
pub mod systemd;
