//! The policy: where seats lie, who is to blame for a hang, what a fault is answered with, and the plans that follow.
//!
//! Nothing here does I/O, reads a clock or starts a thread.

mod blame;
mod budgets;
mod causes;
mod check;
mod deciding;
mod detector;
mod donors;
mod groups;
mod history;
mod layout;
mod limits;
mod matching;
mod node_history;
mod paces;
mod parking;
mod planner;
mod policy;
mod remediations;
mod rules;
mod snapshots;
mod waits;

pub use blame::STOP_GRACE;
pub use causes::Tag;
pub use check::{Flaw, check};
pub use groups::{Group, GroupPlan};
pub use limits::{HangTimeout, Patience};
pub use matching::{Match, Reading};
pub use policy::PolicyPlanner;
pub use rules::{Amount, Pattern, Rule, Rulebook};
