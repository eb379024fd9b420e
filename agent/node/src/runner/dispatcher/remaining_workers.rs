//! Watches the workers that are left once one has finished.

use std::time::Duration;

use reknit_protocol::runner::Input;
use reknit_protocol::{Cause, Notice, ToRunner};
use tokio::time::Instant;

use super::Dispatcher;
use crate::runner::{Wake, stacks};

/// How long after one worker has finished the others are first looked at. It doubles each time.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const SLOWEST_LOOK: Duration = Duration::from_secs(15);

impl Dispatcher {
    pub(super) fn expect_remaining_workers(&mut self) {
        self.next_look.get_or_insert((Instant::now() + FIRST_LOOK, FIRST_LOOK));
    }

    pub(super) fn look_at_remaining_workers(&mut self, now: Instant) {
        if let Some((_, wait)) = self.next_look.take_if(|(due, _)| *due <= now) {
            self.next_look = Some((now + wait, (wait * 2).min(SLOWEST_LOOK)));
            let (subjects, waker) = (self.workers.subjects(), self.waker.clone());
            tokio::spawn(async move {
                waker.wake(Wake::RemainingWorkers(stacks::take(subjects).await)).await
            });
        }
    }

    /// Ranks may finish far apart. But one that is still trying to meet the others, after one of
    /// them has exited, would wait out PyTorch's half hour.
    pub(super) fn on_remaining_workers(&mut self, workers: &[stacks::WorkerStacks]) {
        let is_in_rendezvous = |frame: &stacks::Frame| {
            frame.function == "init_process_group" && frame.file.ends_with("distributed_c10d.py")
        };
        let waiting = workers
            .iter()
            .filter(|w| w.threads.iter().flatten().take(1).flatten().any(is_in_rendezvous));
        let before =
            std::mem::replace(&mut self.waiting, waiting.map(|worker| worker.pid).collect());
        let stuck = self
            .waiting
            .iter()
            .find(|pid| before.contains(pid))
            .and_then(|&pid| self.workers.find(pid));
        if let Some(worker) = stuck {
            self.handle(Input::Message(worker, ToRunner::Notice(Notice::Failed(Cause::Abandoned))));
        }
    }
}
