//! What people use on a job or on its log: drills, rehearsals, explanations, reports and views.

pub mod drill;
pub mod explain;
pub mod rehearsal;
pub mod report;
pub mod view;
