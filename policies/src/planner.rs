//! Chooses the action for a fault, and draws up the plan that carries it out.

use reknit_protocol::{
    Action, Begin, Cause, Commit, Decision, Epoch, Fault, Holder, NodeId, Obstacle, Plan, Planner,
    Seat, Situation, Stage, Start, Transfer,
};

use crate::Layout;
use crate::budgets::Budgets;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub on_failure: Action,
    pub max_restarts: u32,
}

#[derive(Debug)]
pub struct PolicyPlanner {
    layout: Layout,
    policy: Policy,
    budgets: Budgets,
}

impl PolicyPlanner {
    pub fn new(layout: Layout, policy: Policy) -> Self {
        Self { layout, policy, budgets: Budgets::default() }
    }

    fn decision(&self, action: Action, obstacles: Vec<Obstacle>) -> Decision {
        Decision { action, wanted: self.policy.on_failure, obstacles, spends_restart: false }
    }

    /// A restart if `--max-restarts` allows one, and otherwise a stop.
    fn restart(&mut self, plan: &Plan, root: &Cause, mut obstacles: Vec<Obstacle>) -> Decision {
        if self.budgets.repeats_mistake(root) {
            obstacles.push(Obstacle::SameMistake);
            return self.decision(Action::Stop, obstacles);
        }
        if plan.start.restarts >= self.policy.max_restarts {
            obstacles.push(Obstacle::RestartsSpent(self.policy.max_restarts));
            return self.decision(Action::Stop, obstacles);
        }
        self.budgets = Budgets::after_restart(root);
        Decision { spends_restart: true, ..self.decision(Action::Restart, obstacles) }
    }

    /// What keeps the survivors from going on in their processes.
    fn can_go_on(&mut self, situation: &Situation<'_>, root: &Cause) -> Result<(), Obstacle> {
        let step = match situation.stage {
            Stage::NoJob => return Err(Obstacle::NoJob),
            Stage::SetUp => return Err(Obstacle::NothingCommitted),
            Stage::Closed => return Err(Obstacle::LoopEnded),
            Stage::Training { step } => step,
        };
        if let Some(seat) = self.layout.lost_state(situation.copies) {
            return Err(Obstacle::StateLost(seat));
        }
        if situation.faults.iter().any(|fault| matches!(fault.cause, Cause::Stranded { .. })) {
            return Err(Obstacle::Stranded);
        }
        // Joiners have a budget of their own, and must not end a job whose members are healthy.
        let only_joiners = situation.faults.iter().all(|fault| fault.rank.is_none());
        if only_joiners && !self.layout.whole_replicas(situation.copies).is_empty() {
            return Ok(());
        }
        self.budgets.recover(step.unwrap_or_default(), root, situation.now)
    }

    /// Of the donors in the joiner's position: one on its node, then the least burdened.
    fn donor(&self, joiner: &Holder, parent: &Plan, taken: &[Transfer]) -> Option<Seat> {
        let position = self.layout.position(joiner.seat);
        let burden = |h: &Holder| taken.iter().filter(|t| t.donor == h.seat).count();
        let donors = parent.holders().filter(|h| self.layout.position(h.seat) == position);
        donors.min_by_key(|h| (h.node != joiner.node, burden(h))).map(|h| h.seat)
    }

    /// The plan whose members are the whole replicas among `holders`.
    fn child(&self, parent: &Plan, holders: &[Holder], begin: Begin) -> Plan {
        let replicas = self.layout.whole_replicas(holders);
        let mut members = holders.to_vec();
        members.retain(|h| replicas.iter().any(|replica| replica.contains(&h.seat)));
        members.sort_by_key(|h| h.seat);
        let (epoch, start) = (parent.epoch.next(), parent.start);
        Plan { epoch, start, begin, members, replicas, keepers: Vec::new(), hold: false }
    }
}

impl Planner for PolicyPlanner {
    fn seats(&self) -> Vec<(Seat, NodeId)> {
        self.layout.seats().map(|(seat, node)| (seat, node.clone())).collect()
    }

    fn decide(&mut self, situation: &Situation<'_>) -> Decision {
        let wanted = self.policy.on_failure;
        let Some(Fault { cause: root, .. }) = situation.faults.first() else {
            return self.decision(Action::Stop, Vec::new());
        };
        match (wanted, situation.stage) {
            (Action::Stop, _) => return self.decision(Action::Stop, Vec::new()),
            (_, Stage::Closed) => {
                return self.decision(Action::Stop, vec![Obstacle::LoopEnded]);
            }
            (_, Stage::SetUp) if !root.is_scripts_own() && self.budgets.start_for_free() => {
                return self.decision(Action::Restart, vec![Obstacle::NothingCommitted]);
            }
            (Action::Restart, _) => return self.restart(situation.plan, root, Vec::new()),
            _ => {}
        }
        if let Err(obstacle) = self.can_go_on(situation, root) {
            return self.restart(situation.plan, root, vec![obstacle]);
        }
        if wanted != Action::Repair && self.layout.whole_replicas(situation.copies).is_empty() {
            return self.decision(Action::Repair, vec![Obstacle::NoWholeReplica]);
        }
        self.decision(wanted, Vec::new())
    }

    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault) -> Decision {
        if !self.refills(plan) {
            return self.decision(Action::ScaleIn, Vec::new());
        }
        match self.budgets.rejoin(fault.holder.seat, &fault.cause) {
            Ok(()) if plan.hold => self.decision(Action::Repair, Vec::new()),
            Ok(()) => self.decision(Action::Auto, Vec::new()),
            Err(obstacle) if plan.members.is_empty() => {
                self.restart(plan, &fault.cause, vec![obstacle, Obstacle::NoWholeReplica])
            }
            Err(obstacle) => self.decision(Action::ScaleIn, vec![obstacle]),
        }
    }

    fn refills(&self, plan: &Plan) -> bool {
        plan.hold || self.policy.on_failure != Action::ScaleIn
    }

    fn joined(&mut self, seat: Seat) {
        self.budgets.joined(seat);
    }

    fn afresh(&self, parent: Option<&Plan>, members: Vec<Holder>, restarts: u32) -> Plan {
        let replicas = self.layout.replicas();
        Plan {
            epoch: parent.map_or(Epoch(0), |parent| parent.epoch.next()),
            start: Start {
                seats: members.len() as u32,
                replicas: replicas.len() as u32,
                restarts,
                max_restarts: self.policy.max_restarts,
            },
            begin: Begin::Afresh,
            members,
            replicas,
            keepers: Vec::new(),
            hold: false,
        }
    }

    fn after_fault(&self, parent: &Plan, copies: &[Holder], commit: Commit, hold: bool) -> Plan {
        let plan = self.child(parent, copies, Begin::AfterFault(commit));
        if plan.members.is_empty() {
            return Plan { keepers: copies.to_vec(), hold: true, ..plan };
        }
        Plan { hold, ..plan }
    }

    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan> {
        let holders: Vec<Holder> = parent.holders().chain(ready).cloned().collect();
        let plan = self.child(parent, &holders, Begin::Afresh);
        let mut transfers = Vec::new();
        for joiner in plan.members.iter().filter(|h| parent.holder(h.worker).is_none()) {
            let donor = self.donor(joiner, parent, &transfers)?;
            transfers.push(Transfer { donor, joiner: joiner.seat });
        }
        if plan.members.is_empty() || transfers.is_empty() && !parent.hold {
            return None;
        }
        Some(Plan { begin: Begin::AtEdge(transfers), ..plan })
    }
}
