//! Drills. The command aims each fault and judges the outcome, and the node's own agent brings the
//! fault about, on nothing but the job's own processes and links.

mod aim;
mod conductor;
mod verdict;
mod witnesses;

pub use conductor::Conductor;
