//! Runs the real planner on faults that are described or logged, and keeps its reasons.

mod described;
mod logged;

use reknit_base::error::Error;
use reknit_config::{ExplainConfig, Subject};
use reknit_policies::{PolicyPlanner, Reading};
use reknit_protocol::{Action, Decision, Event, Policy, Situation, Warning};

pub struct Explanation {
    /// The fault, in words.
    pub fault: String,
    pub reading: Reading,
    pub decision: Decision,
    /// For a logged fault, its time and what was done then.
    pub past: Option<(String, String)>,
}

/// Also gives what people should know about the whole.
pub fn explain(config: &ExplainConfig) -> Result<(String, Vec<Explanation>), Error> {
    match &config.subject {
        Subject::Fault(fault) => described::explain(fault, config),
        Subject::EventLog(path) => logged::explain(path, config),
    }
}

/// As the leader does it. The planner remembers the fault, and its own answer.
fn answer(
    planner: &mut PolicyPlanner,
    situation: &Situation<'_>,
    is_culprit: bool,
) -> (Reading, Decision) {
    let (root, now) = (&situation.faults[0], situation.now);
    let reading = planner.read_rules(situation, root.cause.is_a_symptom());
    let foreseen = planner.foresee(situation, is_culprit);
    if foreseen.action == Action::Report {
        let (node, cause) = (root.holder.node.clone(), root.cause.clone());
        planner.witness(
            &Event::Warning(Box::new(Warning {
                node,
                seat: None,
                pid: None,
                cause,
                decision: None,
            })),
            now,
        );
        return (reading, foreseen);
    }
    planner.witness(&Event::Fault { fault: root.clone(), stage: situation.stage }, now);
    let is_a_joiner = situation.plan.holder(root.holder.worker).is_none()
        && foreseen.remediation.is_none()
        && root.rank.is_none();
    let decision = if is_a_joiner {
        planner.decide_joiner(situation.plan, root, foreseen)
    } else {
        planner.decide(situation)
    };
    planner.witness(
        &Event::Decision { decision: decision.clone().into(), vacant: Vec::new(), ranks: 0 },
        now,
    );
    (reading, decision)
}
