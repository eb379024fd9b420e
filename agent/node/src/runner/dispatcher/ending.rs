//! How a job ends: whom to blame, the wait for its last output, and the last word.

use std::time::Duration;

use reknit_base::error::{FAILED, WRONG_CALL, exit_code};
use reknit_config::Retries;
use reknit_protocol::runner::Input;
use reknit_protocol::{Action, Event, News, Order, Outcome, Signal};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Dispatcher;
use crate::runner::output::Tail;
use crate::runner::report::Report;
use crate::runner::{Wake, tree};

/// How long the end of a job waits for the screen to take the workers' last output.
const OUTPUT_WAIT: Duration = Duration::from_secs(30);

impl Dispatcher {
    pub(super) fn on_event(&mut self, mut event: Event) {
        // A leader that has taken over never knew a worker that died before it came.
        if let Event::Fault { fault, .. } = &mut event {
            fault.pid = fault
                .pid
                .or_else(|| self.exit_classifier.case(fault.holder.worker)?.worker_exit.pid);
        }
        self.log.tell(&event);
        match event {
            Event::Fault { fault, .. } if self.first_fault.is_none() => {
                let worker = fault.holder.worker;
                let tails = self
                    .exit_classifier
                    .case(worker)
                    .and_then(|case| case.worker_exit.tails.clone());
                self.first_fault = Some((fault, tails.or_else(|| self.workers.tails(worker))));
            }
            Event::Decision { decision, .. } if decision.action == Action::Stop => {
                self.decision = Some(*decision)
            }
            Event::Decision { decision, .. } if decision.action == Action::Restart => {
                self.first_fault = None
            }
            Event::Progress(progress) => self.handle(Input::Progress(progress)),
            Event::Ended(_) => self.job_has_ended = true,
            Event::Recovered { .. } | Event::Joined { .. } | Event::LoopClosed => {
                self.first_fault = None
            }
            _ => {}
        }
    }

    /// Ends the job on the runner's own account.
    pub(super) fn end(&mut self, outcome: Outcome) {
        self.tell_leader(News::Ended(outcome.clone()));
        self.handle(Input::Order(Order::End(outcome)));
    }

    pub(super) fn complain(&mut self, complaint: String) {
        if self.runner.outcome().is_none() {
            self.complaint = Some(complaint);
            self.end(Outcome::Failed);
        }
    }

    /// Gives the rest of the grace period to trainers whose shell script has died of the signal.
    pub(super) async fn wait_for_wrapped(
        &self,
        stopped: Instant,
        wakes: &mut mpsc::Receiver<Wake>,
    ) {
        let impatient = async {
            while !matches!(
                wakes.recv().await,
                None | Some(Wake::KeeperDied | Wake::Signal(Signal(nix::libc::SIGINT)))
            ) {}
        };
        tokio::select! {
            () = self.output_ended() => {}
            () = tokio::time::sleep_until(stopped + self.job.config.shutdown_timeout) => {}
            () = impatient => {}
        }
    }

    /// Has the last word, after all of the workers' output.
    pub(super) async fn finish(mut self, mut outcome: Outcome) -> u8 {
        tree::kill_all(&[], tree::IN_PASSING);
        let _ = tokio::time::timeout(OUTPUT_WAIT, self.output_ended()).await;

        let goes_on_elsewhere = self.job.host().is_some() && !self.job_has_ended;
        let progress = self.runner.progress().filter(|_| !goes_on_elsewhere).cloned();
        // Among nodes only the leader can judge that, and has.
        if let Some(progress) = progress.as_ref().filter(|_| self.job.host().is_none()) {
            outcome = progress.judge(outcome);
        }
        let outcome = &outcome;
        let blamed = self
            .first_fault
            .take()
            .filter(|_| *outcome == Outcome::Failed && self.decision.is_some());
        let root = blamed.as_ref().map(|(first, _)| self.exit_classifier.root_cause(first));
        self.log.progress.clone_from(&progress);
        self.log.ended(outcome, root.as_ref());
        if let (Some(root), Some((_, tails))) = (&root, blamed) {
            let tails = self
                .exit_classifier
                .case(root.holder.worker)
                .map_or(tails, |case| case.worker_exit.tails.clone());
            let (decision, logs) = (self.decision.as_ref(), self.workers.logs.kept());
            let (is_elsewhere, exit_classifier) =
                (root.holder.node != self.job.node(), &self.exit_classifier);
            self.console.write(
                Report { root, is_elsewhere, tails, decision, exit_classifier, logs }.render(),
            );
        }
        match (outcome, &self.complaint) {
            (Outcome::BadInput(message) | Outcome::CannotGoOn(message), _) => {
                self.console.write(format!("error: {message}"))
            }
            (Outcome::Failed, Some(message)) if root.is_none() => {
                self.console.write(format!("error: {message}"))
            }
            (Outcome::Failed, None) if root.is_none() && self.decision.is_some() => {
                let reason = self.decision.iter().map(|decision| decision.reason());
                self.console
                    .write(format!("error: the job cannot go on: {}", String::from_iter(reason)))
            }
            (Outcome::Failed, None) if root.is_none() => {
                self.console.write(
                    "error: the job failed while this node was away; the other nodes say why"
                        .into(),
                );
            }
            (Outcome::Stopped(_), _) if self.log.was_stopped => {
                self.console.say("the job was stopped on request")
            }
            (Outcome::Stopped(signal), _) if self.drain.is_some() && !self.job_has_ended => {
                self.console.say(format!("this node has left the job after {signal}"));
            }
            (Outcome::Stopped(signal), _) => {
                self.console.say(format!("the job was stopped by {signal}"))
            }
            _ => {}
        }
        match progress {
            Some(progress) if progress.lost() > 0 => self.console.warn(progress.to_string()),
            Some(progress) if *outcome != Outcome::Succeeded => {
                self.console.say(progress.to_string())
            }
            _ => {}
        }
        match (self.job.config.retries, exit_code(outcome)) {
            (Some(_), WRONG_CALL) if self.is_refused => FAILED,
            (Some(Retries::Spent), FAILED) if self.job_has_ended => {
                self.console.say("the job has no retry left (--pod-retries)");
                WRONG_CALL
            }
            (_, code) => code,
        }
    }

    async fn output_ended(&self) {
        let tails =
            self.exit_classifier.cases().flat_map(|case| case.worker_exit.tails.clone()).flatten();
        tails.map(Tail::ended).collect::<tokio::task::JoinSet<()>>().join_all().await;
    }
}
