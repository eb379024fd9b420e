//! Works out why each worker ended, and which end caused the others.
//!
//! A worker that raises closes its connections before it exits, so the peers that it brings down
//! may well exit first. Their ends are held back for a moment, for the cause to come in.

use std::collections::VecDeque;
use std::time::Duration;

use reknit_protocol::{Cause, Exit, Fault, Rank, Signal, WorkerId};
use tokio::time::Instant;

use super::output::Tail;
use super::process::Status;
use super::traceback::{self, Traceback};
use super::workers::WorkerExit;
use crate::health::cgroup::Counter;

/// How long the end of a worker that lost a peer waits for that peer's own end.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(3);
/// How many bytes of standard output and of standard error a fault carries.
const LAST_WORDS: [usize; 2] = [1 << 10, 4 << 10];
/// How many ends are remembered, beyond one for each seat.
const EXTRA_CASES: usize = 16;

#[derive(Clone)]
pub struct Case {
    pub worker_exit: WorkerExit,
    pub exit: Exit,
}

impl Case {
    pub fn traceback(&self) -> Option<Traceback> {
        last_traceback(&self.worker_exit)
    }

    pub fn is_consequence(&self) -> bool {
        self.traceback().is_some_and(|traceback| traceback.is_consequence())
    }

    fn fault(&self, cause: Cause) -> Fault {
        let WorkerExit { holder, pid, tails, .. } = self.worker_exit.clone();
        let output = tails.as_ref().map(last_words).unwrap_or_default();
        Fault { rank: Some(Rank(holder.seat.0)), holder, pid, cause, output }
    }
}

/// The end of a worker's output, standard error last.
pub fn last_words(tails: &[Tail; 2]) -> String {
    let lines = tails
        .iter()
        .zip(LAST_WORDS)
        .flat_map(|(tail, most)| traceback::visible_lines(&tail.last(most)));
    lines.map(|line| line + "\n").collect()
}

fn last_traceback(worker_exit: &WorkerExit) -> Option<Traceback> {
    let [_, stderr] = worker_exit.tails.as_ref()?;
    traceback::find(&traceback::visible_lines(&stderr.text()))
}

pub struct ExitClassifier {
    /// Tells a kill for lack of memory from any other SIGKILL.
    oom: Counter,
    max_cases: usize,
    /// The ends since all workers last started, oldest first.
    cases: VecDeque<Case>,
    held: Vec<(WorkerId, Exit)>,
    deadline: Option<Instant>,
    findings: VecDeque<(WorkerId, Exit)>,
}

impl ExitClassifier {
    pub fn new(seats: u32) -> Self {
        Self {
            oom: Counter::of_oom_kills(),
            max_cases: seats as usize + EXTRA_CASES,
            cases: VecDeque::new(),
            held: Vec::new(),
            deadline: None,
            findings: VecDeque::new(),
        }
    }

    /// Forgets the last attempt.
    pub fn reset(&mut self) {
        self.cases.clear();
        self.oom.reset();
    }

    /// The next end to tell the protocol of.
    pub fn poll(&mut self) -> Option<(WorkerId, Exit)> {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.findings.extend(self.held.drain(..));
        }
        self.findings.pop_front()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// `others_alive` says whether any worker is left whose end could yet be the cause.
    pub fn examine(&mut self, worker_exit: WorkerExit, others_alive: bool) {
        let exit = match worker_exit.status {
            Status::Code(0) => Exit::Success,
            Status::Code(code) => {
                let raised = last_traceback(&worker_exit)
                    .filter(|_| code == 1)
                    .map(|traceback| traceback.raised);
                Exit::Failure(Cause::Exited { code, raised })
            }
            Status::Signal(Signal::KILL) if !worker_exit.signalled && self.oom.claim() => {
                Exit::Failure(Cause::OutOfMemory)
            }
            Status::Signal(signal) => Exit::Failure(Cause::Killed { signal }),
        };
        let case = Case { worker_exit, exit: exit.clone() };
        let finding = (case.worker_exit.holder.worker, exit);
        let unexplained = self.cases.iter().all(Case::is_consequence);
        if case.is_consequence() && !case.worker_exit.signalled && unexplained && others_alive {
            self.held.push(finding);
            self.deadline.get_or_insert_with(|| Instant::now() + WAIT_FOR_CAUSE);
        } else {
            self.findings.push_back(finding);
            self.findings.extend(self.held.drain(..));
            self.deadline = None;
        }
        if self.cases.len() == self.max_cases {
            self.cases.pop_front();
        }
        self.cases.push_back(case);
    }

    pub fn case(&self, worker: WorkerId) -> Option<&Case> {
        self.cases.iter().find(|case| case.worker_exit.holder.worker == worker)
    }

    pub fn cases(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter()
    }

    /// A worker that has exited with success.
    pub fn first_to_finish(&self) -> Option<&Case> {
        self.cases.iter().find(|case| case.exit == Exit::Success && !case.worker_exit.signalled)
    }

    /// The root cause, given the first fault that the leader saw.
    pub fn root_cause(&self, first: &Fault) -> Fault {
        let waited_in_vain = first.cause == Cause::Abandoned;
        if !waited_in_vain && !self.case(first.holder.worker).is_some_and(Case::is_consequence) {
            return first.clone();
        }
        let mut suspects = self.cases.iter().filter(|case| !case.is_consequence());
        let by_itself = suspects.clone().find_map(|case| match &case.exit {
            Exit::Failure(cause) if !case.worker_exit.signalled => Some(case.fault(cause.clone())),
            _ => None,
        });
        let left_early = || self.first_to_finish().map(|case| case.fault(Cause::LeftEarly));
        // It had raised, and was still shutting down when the runner ended it.
        let had_raised = || {
            suspects.find_map(|case| {
                Some(case.fault(Cause::Exited { code: 1, raised: Some(case.traceback()?.raised) }))
            })
        };
        by_itself.or_else(left_early).or_else(had_raised).unwrap_or_else(|| first.clone())
    }
}
