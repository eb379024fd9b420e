//! One module for each subcommand.

pub mod act;
pub mod agent;
pub mod bench;
pub mod check;
pub mod config;
pub mod drill;
pub mod explain;
pub mod plan;
pub mod rehearse;
pub mod report;
pub mod run;
pub mod stacks;
pub mod status;
pub mod store;
pub mod top;

use std::io::Write;

use reknit_base::runtime::block_on;

/// A reader such as `head` may stop early.
pub fn print(text: &str) {
    try_print(text);
}

fn try_print(text: &str) -> bool {
    std::io::stdout().write_all(text.as_bytes()).is_ok()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
