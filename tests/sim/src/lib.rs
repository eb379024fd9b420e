//! A seeded simulator of the recovery protocol: the real leader, runners, workers and planner,
//! with scripts, processes and links made up.
//!
//! One seed replays a run. It kills workers at random while checking safety, then stops killing
//! and checks that the job ends.

mod script;
mod world;

pub use world::{Run, Scenario, run};
