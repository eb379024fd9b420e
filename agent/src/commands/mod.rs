//! One module for each subcommand, and the event loop that they all run on.

pub mod agent;
pub mod run;
pub mod stacks;

use tokio::time::Instant;

use crate::error::{Doing, Error};

/// Runs `work` on this thread. Workers are tied to the thread that starts them, so it must last.
fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().doing("start the event loop")?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    result
}

/// Sleeps for ever if there is no deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}
