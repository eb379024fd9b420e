//! What a signal to the runner means: among nodes it drains this one, and alone it stops the job.
//! A job that keeps checkpoints goes through the leader either way, to agree on the step to save.

use nix::libc::SIGINT;
use reknit_protocol::runner::Input;
use reknit_protocol::{News, Outcome, Signal};
use tokio::time::Instant;

use super::Dispatcher;

impl Dispatcher {
    pub(super) fn on_signal(&mut self, signal: Signal) {
        if self.runner.outcome().is_some() {
            // A second Ctrl-C means now. A scheduler's second signal is the workers' to handle.
            let signal = if signal.0 == SIGINT { Signal::KILL } else { signal };
            return self.live.keys().for_each(|&worker| self.workers.signal(worker, signal));
        }
        let grace = self.job.config.shutdown_timeout;
        let (leaves, saves) =
            (signal.asks_to_leave() && self.job.host().is_some(), self.runner.has_state_to_save());
        if self.drain.is_some() && saves {
            if signal.0 == SIGINT {
                self.end(Outcome::Stopped(signal));
                self.on_signal(signal);
            }
            return;
        } else if (leaves || saves) && self.agent.is_some() && self.drain.is_none() {
            self.drain = Some((signal, Instant::now() + grace));
            self.tell_leader(News::Drain(signal));
            self.handle(Input::Stopping);
            if !self.live.is_empty() {
                return self.console.say(match leaves {
                    true => format!("got {signal}; this node leaves the job, within {grace:?}"),
                    false => format!("got {signal}; the job saves and stops"),
                });
            }
        } else if !self.live.is_empty() {
            self.console
                .say(format!("got {signal}; passing it on, and the workers have {grace:?} to end"));
        }
        self.end(Outcome::Stopped(signal));
    }

    pub(super) fn on_leave(&mut self, reason: &str) {
        if self.drain.is_none() && self.runner.outcome().is_none() {
            self.console.say(format!("{reason}, which counts as SIGTERM"));
            self.expects_sigterm = true;
            self.on_signal(Signal::TERM);
        }
    }

    pub(super) fn drain_deadline(&self) -> Option<Instant> {
        let is_answered = self.runner.outcome().is_some() || self.runner.is_saving_for_the_leader();
        self.drain.filter(|_| !is_answered).map(|(_, deadline)| deadline)
    }

    pub(super) fn check_drain(&mut self, now: Instant) {
        if let Some((signal, _)) =
            self.drain.filter(|_| self.drain_deadline().is_some_and(|due| due <= now))
        {
            self.end(Outcome::Stopped(signal));
        }
    }
}
