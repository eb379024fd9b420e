//! Chooses the action for a fault, and draws up the plan that carries it out.

use reknit_protocol::{
    Action, Begin, Block, Cause, Commit, Decision, Epoch, Fault, Holder, Mesh, MeshError, NodeId,
    Obstacle, Plan, Planner, Seat, Situation, Stage, Start, Terms, Transfer,
};

use crate::budgets::Budgets;
use crate::donors::Donors;
use crate::layout::Layout;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub on_failure: Action,
    /// What `Reboot` does meanwhile, and where it cannot reboot: `Auto` or `Repair`.
    pub during_reboot: Action,
    pub max_restarts: u32,
    pub mesh: Mesh,
}

impl From<Terms> for Policy {
    fn from(Terms { on_failure, during_reboot, max_restarts, mesh, .. }: Terms) -> Self {
        Self { on_failure, during_reboot, max_restarts, mesh }
    }
}

#[derive(Clone, Debug)]
pub struct PolicyPlanner {
    policy: Policy,
    budgets: Budgets,
}

impl PolicyPlanner {
    pub fn new(policy: Policy) -> Self {
        Self { policy, budgets: Budgets::default() }
    }

    /// What the policy has the job itself do.
    fn action(&self) -> Action {
        let Policy { on_failure, during_reboot, .. } = self.policy;
        if on_failure == Action::Reboot { during_reboot } else { on_failure }
    }

    fn decision(&self, action: Action, obstacles: Vec<Obstacle>) -> Decision {
        let wanted = self.policy.on_failure;
        Decision { action, wanted, obstacles, spends_restart: false, reboot: None }
    }

    /// A restart if `--max-restarts` allows one, and otherwise a stop.
    fn restart(
        &mut self,
        plan: &Plan,
        root: Option<&Cause>,
        mut obstacles: Vec<Obstacle>,
    ) -> Decision {
        if root.is_some_and(|root| self.budgets.repeats_mistake(root)) {
            obstacles.push(Obstacle::SameMistake);
            return self.decision(Action::Stop, obstacles);
        }
        if plan.start.restarts >= self.policy.max_restarts {
            obstacles.push(Obstacle::RestartsSpent(self.policy.max_restarts));
            return self.decision(Action::Stop, obstacles);
        }
        self.budgets.restart(root);
        Decision { spends_restart: true, ..self.decision(Action::Restart, obstacles) }
    }

    /// What keeps the survivors from going on in their processes.
    fn can_go_on(&mut self, situation: &Situation<'_>) -> Result<(), Obstacle> {
        let Situation { plan, copies, faults, now, .. } = *situation;
        let step = match situation.stage {
            Stage::NoJob => return Err(Obstacle::NoJob),
            Stage::SetUp => return Err(Obstacle::NothingCommitted),
            Stage::Closed => return Err(Obstacle::LoopEnded),
            Stage::Training { step } => step,
        };
        if let Some(seat) = Layout::of(plan.start).lost_state(copies.iter()) {
            return Err(Obstacle::StateLost(seat));
        }
        // Joiners have a budget of their own, and must not end a job whose members are healthy.
        if faults.iter().all(|fault| fault.rank.is_none()) && has_replica(plan, copies) {
            return Ok(());
        }
        if faults.iter().any(|fault| matches!(fault.cause, Cause::Stranded { .. })) {
            return Err(Obstacle::Stranded);
        }
        let root = faults.first().map(|fault| &fault.cause);
        root.map_or(Ok(()), |root| self.budgets.recover(step.unwrap_or_default(), root, now))
    }

    /// What the job does, whether or not a node is rebooted too.
    fn choose(&mut self, situation: &Situation<'_>) -> Decision {
        let Situation { plan, stage, faults, draining, .. } = *situation;
        let (wanted, root) = (self.action(), faults.first().map(|fault| &fault.cause));
        let is_planned = draining || root.is_none();
        match (wanted, stage) {
            (_, Stage::Closed) if wanted != Action::Stop => {
                return self.decision(Action::Stop, vec![Obstacle::LoopEnded]);
            }
            (Action::Stop, _) if root.is_some() => return self.decision(Action::Stop, Vec::new()),
            (_, Stage::NoJob | Stage::SetUp) if is_planned => {
                return self.decision(Action::Restart, vec![Obstacle::NodesChanged]);
            }
            (_, Stage::SetUp)
                if !root.is_some_and(Cause::is_scripts_own) && self.budgets.start_for_free() =>
            {
                return self.decision(Action::Restart, vec![Obstacle::NothingCommitted]);
            }
            (Action::Restart, _) if root.is_some() => return self.restart(plan, root, Vec::new()),
            _ => {}
        }
        if let Err(obstacle) = self.can_go_on(situation) {
            return self.restart(plan, root, vec![obstacle]);
        }
        if wanted != Action::Repair && !has_replica(plan, situation.copies) {
            return self.decision(Action::Repair, vec![Obstacle::NoWholeReplica]);
        }
        let goes_on = matches!(wanted, Action::Auto | Action::ScaleIn | Action::Repair);
        self.decision(if goes_on { wanted } else { Action::ScaleIn }, Vec::new())
    }

    /// The node of the root cause, if a reboot may help and the job can do without it.
    fn node_to_reboot(
        &mut self,
        situation: &Situation<'_>,
        root: &Fault,
        action: Action,
    ) -> Result<NodeId, Obstacle> {
        let (node, plan) = (root.holder.node.clone(), situation.plan);
        let elsewhere = |holder: &&Holder| holder.node != node;
        let is_needed = match action {
            Action::Restart => !plan.holders().any(|holder| elsewhere(&holder)),
            _ => {
                let others: Vec<Holder> =
                    situation.copies.iter().filter(elsewhere).cloned().collect();
                !has_replica(plan, &others)
            }
        };
        match root.cause {
            Cause::NodeLost(_) => Err(Obstacle::OutOfReach(node)),
            _ if root.cause.is_scripts_own() => Err(Obstacle::ScriptsOwnFault),
            _ if !situation.can_reboot => Err(Obstacle::NoRebootAction(node)),
            _ if is_needed => Err(Obstacle::LastCopy(node)),
            _ => self.budgets.reboot(&node, situation.now).map(|()| node),
        }
    }
}

impl Planner for PolicyPlanner {
    fn decide(&mut self, situation: &Situation<'_>) -> Decision {
        let mut decision = self.choose(situation);
        if let (Action::Reboot, Some(root)) = (self.policy.on_failure, situation.faults.first())
            && decision.action != Action::Stop
        {
            match self.node_to_reboot(situation, root, decision.action) {
                Ok(node) => decision.reboot = Some(node),
                Err(obstacle) => decision.obstacles.insert(0, obstacle),
            }
        }
        decision
    }

    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault) -> Decision {
        if !self.refills(plan) {
            return self.decision(Action::ScaleIn, Vec::new());
        }
        match self.budgets.rejoin(fault.holder.seat, &fault.cause) {
            Ok(()) if plan.hold => self.decision(Action::Repair, Vec::new()),
            Ok(()) => self.decision(Action::Auto, Vec::new()),
            Err(obstacle) if plan.members.is_empty() => {
                self.restart(plan, Some(&fault.cause), vec![obstacle, Obstacle::NoWholeReplica])
            }
            Err(obstacle) => self.decision(Action::ScaleIn, vec![obstacle]),
        }
    }

    fn decide_stuck(&mut self, plan: &Plan, obstacle: Obstacle) -> Decision {
        match obstacle {
            Obstacle::NodesChanged => self.decision(Action::Restart, vec![obstacle]),
            _ => self.restart(plan, None, vec![obstacle]),
        }
    }

    fn refills(&self, plan: &Plan) -> bool {
        plan.hold || self.action() != Action::ScaleIn
    }

    fn has_all_state(&self, plan: &Plan, copies: &[Holder]) -> bool {
        Layout::of(plan.start).lost_state(copies.iter()).is_none()
    }

    fn joined(&mut self, seat: Seat) {
        self.budgets.joined(seat);
    }

    fn can_found(&self, seats: u32, founders: u32) -> Result<bool, MeshError> {
        let layout =
            Layout::of(Start { seats, mesh: self.policy.mesh.fit(seats)?, ..Start::default() });
        let founders = || (0..founders).map(Seat);
        Ok(founders().all(layout.is_whole_among(founders())))
    }

    fn afresh(
        &self,
        parent: Option<&Plan>,
        start: Start,
        blocks: Vec<Block>,
        members: Vec<Holder>,
    ) -> Plan {
        let seats = blocks.iter().map(|block| block.size).sum();
        let Policy { mesh, max_restarts, .. } = self.policy;
        let start = Start { seats, mesh: mesh.fit(seats).unwrap_or(mesh), max_restarts, ..start };
        let epoch = parent.map_or(Epoch(0), |parent| parent.epoch.next());
        Plan { blocks, ..plan_of(epoch, start, &members, Begin::Afresh) }
    }

    fn after_fault(&self, parent: &Plan, copies: &[Holder], commit: Commit, hold: bool) -> Plan {
        let plan = child(parent, copies, Begin::AfterFault(commit));
        if plan.members.is_empty() {
            return Plan { keepers: copies.to_vec(), hold: true, ..plan };
        }
        Plan { hold, ..plan }
    }

    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan> {
        let mut holders: Vec<Holder> = parent.holders().chain(ready).cloned().collect();
        holders.sort_by_key(|holder| holder.seat);
        let plan = child(parent, &holders, Begin::Afresh);
        let mut donors = Donors::new(parent);
        let joiners = ready.iter().filter(|joiner| has_seat(&plan.members, joiner.seat));
        let transfers = joiners
            .map(|joiner| Some(Transfer { donor: donors.take(joiner)?, joiner: joiner.seat }));
        let transfers: Vec<Transfer> = transfers.collect::<Option<_>>()?;
        // A keeper that no replica takes in may have the only copy of its state.
        let keeps_state = transfers.iter().all(|transfer| has_seat(&plan.members, transfer.donor));
        if plan.members.is_empty() || !keeps_state || transfers.is_empty() && !parent.hold {
            return None;
        }
        let leavers = left_out(parent, &plan);
        Some(Plan { begin: Begin::AtEdge(transfers), leavers, ..plan })
    }

    fn shrink(&self, parent: &Plan, staying: &[Holder]) -> Option<Plan> {
        let plan = child(parent, staying, Begin::AtEdge(Vec::new()));
        let (hold, leavers) =
            (parent.hold || self.action() == Action::Repair, left_out(parent, &plan));
        (!plan.members.is_empty()).then_some(Plan { hold, leavers, ..plan })
    }

    fn lender(&self, plan: &Plan, joiner: &Holder) -> Option<Holder> {
        let layout = Layout::of(plan.start);
        let is_alike =
            |holder: &&Holder| layout.position(holder.seat) == layout.position(joiner.seat);
        plan.holders().filter(is_alike).find(|holder| !plan.is_joining(holder.seat)).cloned()
    }
}

fn has_seat(holders: &[Holder], seat: Seat) -> bool {
    holders.binary_search_by_key(&seat, |holder| holder.seat).is_ok()
}

fn has_replica(plan: &Plan, holders: &[Holder]) -> bool {
    Layout::of(plan.start).in_whole_replicas(holders).next().is_some()
}

fn left_out(parent: &Plan, plan: &Plan) -> Vec<Holder> {
    parent.holders().filter(|holder| !has_seat(&plan.members, holder.seat)).cloned().collect()
}

fn child(parent: &Plan, holders: &[Holder], begin: Begin) -> Plan {
    Plan {
        blocks: parent.blocks.clone(),
        ..plan_of(parent.epoch.next(), parent.start, holders, begin)
    }
}

/// The plan whose members are the whole replicas among `holders`, which are in seat order.
fn plan_of(epoch: Epoch, start: Start, holders: &[Holder], begin: Begin) -> Plan {
    let (layout, mut members) = (Layout::of(start), Vec::with_capacity(holders.len()));
    members.extend(layout.in_whole_replicas(holders).cloned());
    Plan { epoch, start, begin, replicas: layout.by_replica(&members), members, ..Plan::default() }
}
