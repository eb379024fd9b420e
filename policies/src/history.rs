//! What has happened to the job and its nodes, as far as the policy asks. It comes from events alone.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use reknit_protocol::{
    Action, Cause, Constraints, Decision, Event, Fault, HangKind, NodeId, Phase, Progress,
    Remediation, Seat, Time,
};

use crate::node_history::NodeHistory;

/// The most faults, and the most uses of rules, that are remembered.
const MAX_REMEMBERED: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Past {
    at: Time,
    pub(crate) node: NodeId,
    pub(crate) cause: Cause,
    pub(crate) output: std::sync::Arc<str>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    faults: VecDeque<Past>,
    /// The root cause of the recovery whose decision has yet to come.
    pending: Option<Past>,
    uses: VecDeque<(Time, String)>,
    pub(crate) nodes: NodeHistory,
    /// The seats that an operator wants empty, until all workers start again.
    pub(crate) parked: BTreeSet<Seat>,
    pub(crate) was_scaled: bool,
    pub(crate) constraints: Constraints,
    /// The size to which a rule has last scaled the job in, or that it has grown to since.
    pub(crate) ruled_size: Option<u32>,
    /// The step in which a worker was last ended for a hang, and after how long.
    pub(crate) last_hang: Option<(u64, Duration)>,
    /// For a job that keeps checkpoints: the furthest step that a resume could begin at, and how
    /// many restarts were spent since it got there.
    pub(crate) on_disk: Option<(u64, u32)>,
    /// The first step after the last recovery. It shows progress where no worker lives to tell.
    pub(crate) recovered_at: u64,
    /// The latest that was measured of each.
    pub(crate) repair_time: Option<Duration>,
    pub(crate) set_up_time: Option<Duration>,
}

fn remember<T>(list: &mut VecDeque<T>, item: T) {
    if list.len() == MAX_REMEMBERED {
        list.pop_front();
    }
    list.push_back(item);
}

impl History {
    pub(crate) fn witness(&mut self, event: &Event, now: Time) {
        let past = |node: &NodeId, cause: &Cause, output: &str| Past {
            at: now,
            node: node.clone(),
            cause: cause.clone(),
            output: output.into(),
        };
        if let Event::Fault { fault: Fault { cause: Cause::Hung(hang), .. }, .. } = event
            && hang.kind != HangKind::Frozen
        {
            self.last_hang = hang.step.map(|step| (step, hang.after));
        }
        match event {
            Event::Progress(Progress { resumes_at, .. }) => {
                self.on_disk.take_if(|(step, _)| *step < *resumes_at);
                self.on_disk.get_or_insert((*resumes_at, 0));
            }
            Event::Fault { fault, .. } if self.pending.is_none() => {
                self.pending = Some(past(&fault.holder.node, &fault.cause, &fault.output));
            }
            Event::Scaling { parked, .. } => {
                (self.parked, self.was_scaled) = (parked.iter().copied().collect(), true)
            }
            Event::Recovered { step, .. } => self.recovered_at = *step,
            Event::Constrained(found) => self.constraints.clone_from(found),
            Event::Decision { decision, ranks, .. } => {
                self.on_disk.iter_mut().for_each(|(_, n)| *n += u32::from(decision.spends_restart));
                if decision.action == Action::Restart {
                    (self.parked, self.constraints, self.ruled_size) = Default::default();
                } else if decision.wanted == Action::ScaleIn && decision.action == Action::ScaleIn {
                    self.ruled_size = Some(*ranks);
                }
                if let Some(root) = self.pending.take().filter(|_| !decision.is_planned) {
                    remember(&mut self.faults, root);
                    self.on_decision(decision, now);
                }
            }
            Event::Warning(warning) if warning.cause.is_a_symptom() => {
                remember(&mut self.faults, past(&warning.node, &warning.cause, ""));
            }
            Event::Joined { phases, ranks, .. } => {
                self.ruled_size = self.ruled_size.map(|size| size.max(*ranks));
                let parts = [Phase::Start, Phase::Transfer].map(|phase| phases.get(&phase));
                // A worker that was only set aside has no start, and says nothing of a new one.
                if let [Some(&start), transfer] = parts {
                    self.repair_time = Some(start + transfer.copied().unwrap_or_default());
                }
            }
            Event::Node { node, change, .. } => self.nodes.witness(node, change, now),
            Event::LoopOpened(took) => self.set_up_time = took.or(self.set_up_time),
            _ => {}
        }
    }

    fn on_decision(&mut self, decision: &Decision, now: Time) {
        if let (Some(rule), Some(_)) = (&decision.rule, decision.budget) {
            remember(&mut self.uses, (now, rule.clone()));
        }
        if let Some((node, Remediation::Reboot)) = &decision.remediation
            && decision.action != Action::Stop
        {
            self.nodes.begin_reboot(node, now);
        }
    }

    pub(crate) fn faults_within(&self, window: Duration, now: Time) -> impl Iterator<Item = &Past> {
        self.faults.iter().rev().take_while(move |past| now.saturating_sub(past.at) < window)
    }

    pub(crate) fn uses_of(&self, rule: &str, window: Duration, now: Time) -> u32 {
        let recent = self.uses.iter().filter(|(at, _)| now.saturating_sub(*at) < window);
        recent.filter(|(_, name)| name == rule).count() as u32
    }
}
