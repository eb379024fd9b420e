//! The runner: the parent of a node's workers. It starts, signals and reaps them, and decides
//! nothing.
//!
//! One dispatcher owns all state. Tasks that watch sockets, signals and pidfds only wake it.

mod agent_link;
mod dispatcher;
mod environment;
mod exit_classifier;
mod job;
pub mod keeper;
mod logs;
mod memory;
mod output;
mod preloaded;
mod process;
mod report;
mod shims;
mod snapshots;
pub mod stacks;
mod store_address;
mod template;
pub mod traceback;
mod tree;
mod vitals;
mod watch;
mod workers;

use std::rc::Rc;
use std::time::{Duration, Instant};

use reknit_protocol::{HangVerdict, Signal, ToRunner, WorkerId};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use self::dispatcher::Dispatcher;
pub use self::job::{Job, own_python};
use self::keeper::Lifeline;
pub use self::process::tie;
pub use self::shims::SOCKET_PREFIX;
use reknit_base::console::Console;
use reknit_base::error::{Doing, Error};

const ECHO: Duration = Duration::from_millis(500);

/// Something that the dispatcher must look at.
enum Wake {
    Signal(Signal),
    /// The same signal again at once, as when a supervisor signals both keeper and runner.
    Echo(Signal),
    KeeperDied,
    /// Some child has ended, which may be an orphan.
    Child,
    /// A worker may have begun to die.
    Tripped(WorkerId),
    /// A worker's pidfd says that it has ended.
    Exited(WorkerId),
    /// The messages and the last words of a worker that has ended are all in.
    Drained(workers::WorkerExit),
    Connected(WorkerId, shims::Connection),
    Message(WorkerId, ToRunner),
    Agent(agent_link::AgentMessage),
    Template(template::TemplateMessage),
    /// `reknit stacks` asks, for this job or for any.
    Stacks {
        job: Option<String>,
        reply: oneshot::Sender<stacks::JobStacks>,
    },
    /// The stacks of the workers that are left after one has finished.
    RemainingWorkers(Vec<stacks::WorkerStacks>),
    /// A process asks for the memory of this worker's progress page.
    ProgressPage {
        worker: WorkerId,
        pid: Option<i32>,
        outbox: shims::Outbox,
    },
    /// The main thread's stack, of a worker that is charged or that tells nothing of its waits.
    Stack {
        worker: WorkerId,
        hang_verdict: Option<Box<HangVerdict>>,
        frames: Option<Vec<stacks::Frame>>,
    },
}

#[derive(Clone)]
struct Waker(mpsc::Sender<Wake>);

impl Waker {
    async fn wake(&self, wake: Wake) {
        // The dispatcher is gone only when the process is about to end.
        let _ = self.0.send(wake).await;
    }

    fn on_signal(
        &self,
        number: i32,
        mut wake: impl FnMut() -> Wake + Send + 'static,
    ) -> std::io::Result<()> {
        let (mut signals, waker) = (signal(SignalKind::from_raw(number))?, self.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                waker.wake(wake()).await;
            }
        });
        Ok(())
    }
}

/// Runs the job, and gives its exit code. No process or file of the job outlives this call.
pub async fn run(job: Job, lifeline: Lifeline) -> Result<u8, Error> {
    let (job, (sender, mut wakes)) = (Rc::new(job), mpsc::channel(1024));
    let waker = Waker(sender);
    for &signal in &job.config.signals {
        let mut last = None::<Instant>;
        let wake = move || match last.replace(Instant::now()) {
            Some(last) if last.elapsed() < ECHO => Wake::Echo(signal),
            _ => Wake::Signal(signal),
        };
        waker.on_signal(signal.0, wake).doing("handle signals")?;
    }
    waker.on_signal(nix::libc::SIGCHLD, || Wake::Child).doing("handle signals")?;
    lifeline.unblock_signals().doing("handle signals")?;
    let (pipe, watcher) =
        (process::watchable(lifeline.pipe).doing("watch the keeper")?, waker.clone());
    tokio::spawn(async move {
        let _ = pipe.readable().await;
        watcher.wake(Wake::KeeperDied).await;
    });

    let console = Console::start().doing("start a thread")?;
    job.config.remarks.iter().for_each(|remark| console.say(remark));
    let span = tracing::debug_span!("runner", job = job.name(), node = job.node().as_str());
    let (result, agent) = match Dispatcher::start(Rc::clone(&job), console.clone(), waker) {
        Ok((dispatcher, agent)) => (dispatcher.run(&mut wakes).instrument(span).await, Some(agent)),
        Err(error) => (Err(error), None),
    };
    tree::kill_all(&[], tree::AT_THE_END);
    let _ = std::fs::remove_dir_all(job.scratch());
    // Others may still need this agent's last words, or its store.
    if let Some(agent) = agent.filter(|_| result.is_ok() && job.introduction.get().is_some()) {
        let impatient = async {
            while !matches!(wakes.recv().await, None | Some(Wake::KeeperDied | Wake::Signal(_))) {}
        };
        tokio::select! {
            _ = agent => {}
            () = impatient => {}
        }
    }
    console.flush();
    result
}
