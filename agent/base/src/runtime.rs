//! The event loop that each command and each helper thread runs on.

use std::time::Duration;

use reknit_comm::Clock;
use tokio::time::Instant;

use crate::error::{Doing, Error};

/// Runs `work` on this thread. Workers are tied to the thread that starts them, so it must last.
pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().doing("start the event loop")?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    runtime.shutdown_background();
    result
}

/// Runs what `work` gives on a thread with an event loop of its own.
pub fn on_a_thread<F: Future<Output = Result<(), Error>>>(
    name: &str,
    work: impl FnOnce() -> F + Send + 'static,
) -> std::io::Result<()> {
    let run = move || {
        block_on(work())
            .unwrap_or_else(|error| crate::console::write_now(&format!("error: {error}")))
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

/// A leader has a socket for each node, and each group has one for each other node.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.map(|most| most.min(1 << 20)), maximum },
    );
}

/// Sleeps for ever if there is no deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// None if `work` takes longer. Time in which this process is suspended does not count.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
    let (mut clock, mut work) = (Clock::default(), std::pin::pin!(work));
    loop {
        let nap = Some(clock.nap(timeout)).filter(|nap| !nap.is_zero())?;
        if let Ok(result) = tokio::time::timeout(nap, &mut work).await {
            return Some(result);
        }
    }
}
