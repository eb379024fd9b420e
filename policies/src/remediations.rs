//! Whether a node can be rebooted or done without, and if not, why.

use std::time::Duration;

use reknit_protocol::{Action, Cause, Fault, Holder, Obstacle, Policy, Remediation, Situation};

use crate::PolicyPlanner;
use crate::planner::{has_replica, ranks_among};

const HOUR: Duration = Duration::from_secs(3600);
const MAX_REBOOTS_PER_HOUR: u32 = 3;
/// Crashes on other nodes within an hour that show a crash to be the script's, unless one node has more.
const CRASHES_ELSEWHERE: usize = 3;

impl PolicyPlanner {
    /// The first of `actions` that can be taken, while the job does `meanwhile`.
    pub(crate) fn first_remediation(
        &self,
        situation: &Situation<'_>,
        root: &Fault,
        (actions, is_built_in): (&[Action], bool),
        meanwhile: Action,
    ) -> (Option<Remediation>, Vec<Obstacle>) {
        let mut obstacles = Vec::new();
        for remediation in actions.iter().map_while(|action| action.remediation()) {
            // A user's rule may set a node aside for any reason. Nothing reboots it for a bug.
            if (remediation == Remediation::Reboot || is_built_in)
                && self.is_scripts_own(root, situation)
            {
                obstacles.push(Obstacle::ScriptsOwnFault);
                break;
            }
            let allowed = match remediation {
                Remediation::Reboot => self.may_reboot(situation, root, meanwhile),
                _ => self.may_do_without(situation, root, meanwhile),
            };
            match allowed {
                Ok(()) => return (Some(remediation), obstacles),
                Err(obstacle) if obstacles.contains(&obstacle) => {}
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        (None, obstacles)
    }

    fn is_scripts_own(&self, root: &Fault, situation: &Situation<'_>) -> bool {
        let crashes =
            self.history.faults_within(HOUR, situation.now).filter(|p| p.cause.is_a_crash());
        let (here, elsewhere): (Vec<_>, Vec<_>) = crashes.partition(|p| p.node == root.holder.node);
        root.cause.is_scripts_own()
            || root.cause.is_a_crash() && elsewhere.len() >= CRASHES_ELSEWHERE.max(here.len() + 1)
    }

    fn has_last_copy(&self, situation: &Situation<'_>, root: &Fault) -> bool {
        match self.history.constraints.snapshots {
            Some(_) => self.why_no_snapshot(situation, root.holder.seat, true).is_some(),
            None => !situation.plan.has_all_state(&elsewhere(situation, root)),
        }
    }

    fn may_reboot(
        &self,
        situation: &Situation<'_>,
        root: &Fault,
        meanwhile: Action,
    ) -> Result<(), Obstacle> {
        let (node, &Situation { plan, now, .. }) = (root.holder.node.clone(), situation);
        let is_needed = match meanwhile {
            Action::Restart => plan.holders().all(|holder| holder.node == node),
            _ if self.history.constraints.snapshots.is_some() => {
                self.has_last_copy(situation, root)
            }
            _ => !has_replica(plan, &elsewhere(situation, root)),
        };
        let times = self.history.nodes.reboots_in_the_last_hour(&node, now);
        let at_once = self.book.max_reboots_at_once.of(self.job_config.max_nodes);
        Err(match root.cause {
            _ if !self.book.may_reboot => Obstacle::RebootIsOff,
            Cause::NodeLost(_) => Obstacle::OutOfReach(node),
            _ if !situation.can_reboot => Obstacle::NoRebootAction(node),
            _ if is_needed => Obstacle::LastCopy(node),
            _ if times >= MAX_REBOOTS_PER_HOUR => Obstacle::TooManyReboots { node, times },
            _ if self.history.nodes.reboots_under_way(now) >= at_once => {
                Obstacle::RebootsAtOnce(at_once)
            }
            _ => return Ok(()),
        })
    }

    fn may_do_without(
        &self,
        situation: &Situation<'_>,
        root: &Fault,
        meanwhile: Action,
    ) -> Result<(), Obstacle> {
        let Situation { plan, spares, seated_nodes, absent_nodes, .. } = *situation;
        let (node, others) = (root.holder.node.clone(), elsewhere(situation, root));
        let left = ranks_among(plan, &others);
        let has_a_spare = spares > absent_nodes;
        Err(match meanwhile {
            _ if matches!(root.cause, Cause::NodeLost(_)) => return Ok(()),
            Action::Restart if seated_nodes + spares > self.job_config.min_nodes => return Ok(()),
            Action::Restart => Obstacle::NodeIsNeeded(node),
            _ if plan.holders().all(|holder| holder.node == node) => Obstacle::NodeIsNeeded(node),
            _ if self.has_last_copy(situation, root) => Obstacle::LastCopy(node),
            _ if left == 0 && !has_a_spare => Obstacle::NodeIsNeeded(node),
            _ => return self.too_few(plan, left).filter(|_| !has_a_spare).map_or(Ok(()), Err),
        })
    }
}

pub(crate) fn elsewhere(situation: &Situation<'_>, root: &Fault) -> Vec<Holder> {
    situation.copies.iter().filter(|holder| holder.node != root.holder.node).cloned().collect()
}
