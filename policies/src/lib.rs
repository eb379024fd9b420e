//! The policy: where seats lie, what a fault is answered with, and the plans that follow.
//!
//! Nothing here does I/O, reads a clock or starts a thread.

mod budgets;
mod check;
mod donors;
mod groups;
mod layout;
mod planner;

pub use check::{Flaw, check};
pub use groups::{Group, GroupPlan};
pub use planner::{Policy, PolicyPlanner};
