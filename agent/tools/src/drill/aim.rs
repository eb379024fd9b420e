//! Turns a fault as it is written into one on a certain node, and asks what it would lead to.

use std::time::Duration;

use reknit_base::error::Error;
use reknit_config::{Blow, FaultKind, Target};
use reknit_network::link;
use reknit_node::injection::{self, Injection, Outlook};
use reknit_node::operator::{Call, Operator};
use reknit_protocol::{
    Action, Activity, Cause, ClusterStatus, Event, Hang, HangKind, Loss, NodeId, Rank, Reply,
    Request, Seat, SeatReport, Signal, Span,
};
use tokio::net::UnixStream;

/// How long each kind lasts, where the drill does not say.
const USUAL_LENGTH: Duration = Duration::from_secs(10);
const UNTIL_NOTICED: Duration = Duration::from_secs(120);
/// A worker that has just got its state flips the bit only 100 steps later.
const UNTIL_FLIPPED: Duration = Duration::from_secs(3600);

pub(super) struct Shot {
    pub(super) kind: FaultKind,
    pub(super) node: NodeId,
    pub(super) seats: Vec<Seat>,
    /// As in "kill rank 2 (gpu-07, pid 4121)".
    pub(super) title: String,
    pub(super) injection: Injection,
    /// It is undone as soon as the job has taken notice.
    pub(super) ends_early: bool,
}

/// A shot that its node is ready for.
pub(super) struct Cocked {
    pub(super) effect: String,
    pub(super) ends_the_job: bool,
    stream: UnixStream,
}

impl Shot {
    pub(super) fn aim(
        blow: &Blow,
        cluster_status: &ClusterStatus,
        rng: &mut fastrand::Rng,
    ) -> Result<Self, Error> {
        let (kind, members) =
            (blow.kinds[rng.usize(..blow.kinds.len())], Vec::from_iter(cluster_status.members()));
        let mut nodes: Vec<&NodeId> = members.iter().flat_map(|member| &member.node).collect();
        nodes.dedup();
        // One draw whatever the job's size, so that a seed gives the same kinds and pauses.
        let draw = rng.f64();
        let among = |count: usize| (draw * count as f64) as usize;
        let on = |node: &str| {
            members.iter().find(|it| it.node.as_ref().is_some_and(|it| it.as_str() == node))
        };
        let (found, missing) = match &blow.target {
            &Target::Rank(rank) => {
                (members.iter().find(|it| it.rank == Some(Rank(rank))), format!("rank {rank}"))
            }
            Target::RandomRank => (members.get(among(members.len())), "rank".into()),
            Target::Node(name) => (on(name), format!("node {name} with ranks")),
            Target::Leader => {
                (on(cluster_status.leader.as_str()), "ranks on its leader's node".into())
            }
            Target::RandomNode => {
                (nodes.get(among(nodes.len())).and_then(|it| on(it.as_str())), "rank".into())
            }
        };
        let Some((first, node)) = found.and_then(|&it| Some((it, it.node.clone()?))) else {
            return Err(Error::WrongCall(format!(
                "the job has no {missing}; `reknit status` lists its ranks and nodes"
            )));
        };
        let is_for_a_rank =
            matches!(blow.target, Target::Rank(_) | Target::RandomRank) && !kind.is_for_a_node();
        let is_hit = |it: &&&SeatReport| {
            if is_for_a_rank || kind == FaultKind::BitFlip {
                it.seat == first.seat
            } else {
                it.node == first.node
            }
        };
        let hit: Vec<_> = members.iter().filter(is_hit).collect();
        let ranks = reknit_events::numbers(
            "rank",
            &hit.iter().filter_map(|it| Some(it.rank?.0)).collect::<Vec<_>>(),
        );
        let who = match first.pid.filter(|_| is_for_a_rank) {
            Some(pid) => format!("{ranks} ({node}, pid {pid})"),
            None => format!("{ranks} ({node})"),
        };
        let has_a_majority = cluster_status.activity != Activity::Running
            && cluster_status.ranks()
                >= 3 * cluster_status.start.seats
                    / cluster_status.start.mesh.replica_axis().size.max(1)
            && cluster_status.forecast.as_ref().is_none_or(|it| it.allows_new_members);
        if kind == FaultKind::BitFlip && !has_a_majority {
            return Err(Error::WrongCall(
                "a flipped bit is repaired only in a reknit.Job with three equal replicas or more; \
                 try it on such a job"
                    .into(),
            ));
        }
        let given = blow.lasts.filter(|_| !matches!(kind, FaultKind::Reboot | FaultKind::BitFlip));
        let usual = match kind {
            FaultKind::Slow | FaultKind::Reboot => UNTIL_NOTICED,
            FaultKind::BitFlip => UNTIL_FLIPPED,
            _ => USUAL_LENGTH,
        };
        let (lasts, factor) = (given.unwrap_or(usual), blow.factor.unwrap_or(4.0));
        let title = match kind {
            FaultKind::Kill => format!("kill {who}"),
            FaultKind::Freeze => format!("freeze {who} for up to {}", Span(lasts)),
            FaultKind::Slow => format!("slow {who} {factor} times, for up to {}", Span(lasts)),
            FaultKind::Partition => format!("cut node {node} ({ranks}) off for {}", Span(lasts)),
            FaultKind::Reboot => format!("reboot node {node} ({ranks})"),
            FaultKind::BitFlip => format!("flip one bit in the parameters of {who}"),
            FaultKind::AgentCrash => format!("crash the agent of node {node} ({ranks})"),
        };
        Ok(Self {
            kind,
            node,
            seats: hit.iter().map(|it| it.seat).collect(),
            title,
            injection: Injection {
                kind,
                workers: hit.iter().filter_map(|it| it.worker).collect(),
                lasts,
                factor,
            },
            ends_early: kind != FaultKind::Partition
                && (kind != FaultKind::Slow || given.is_none()),
        })
    }

    fn cause(&self, cluster_status: &ClusterStatus) -> Cause {
        let usual = cluster_status.step_time().unwrap_or_default();
        match self.kind {
            FaultKind::Kill => Cause::Killed { signal: Signal::KILL },
            FaultKind::Freeze => Cause::Hung(Box::new(Hang::of(HangKind::Frozen, Duration::ZERO))),
            FaultKind::Slow => {
                Cause::Slow { computing: usual.mul_f64(self.injection.factor), usual }
            }
            FaultKind::Partition => Cause::NodeLost(Loss::Silent),
            FaultKind::Reboot => Cause::Unhealthy(injection::health_issue()),
            FaultKind::AgentCrash => Cause::NodeLost(Loss::Closed),
            FaultKind::BitFlip => Cause::Corrupt { tensor: String::new(), tainted: (0, 0) },
        }
    }

    /// Asks the leader and the node. `doomed` are the seats that earlier shots still hold. None if
    /// either cannot say just now.
    pub(super) async fn cock(
        &self,
        operator: &Operator,
        cluster_status: &ClusterStatus,
        doomed: &[Seat],
    ) -> Result<Option<Cocked>, Error> {
        let (mut seats, cause) = (self.seats.clone(), self.cause(cluster_status));
        seats.extend(doomed.iter().filter(|seat| !self.seats.contains(seat)));
        let (mut ends_the_job, mut effect) = match operator
            .ask(Request::Foresee(seats, cause))
            .await?
        {
            Some(Reply::Foreseen { .. })
                if self.kind == FaultKind::AgentCrash && cluster_status.nodes.len() == 1 =>
            {
                (false, "training goes on without an agent".into())
            }
            Some(Reply::Foreseen { decision, .. })
                if decision.action == Action::Report && self.kind == FaultKind::BitFlip =>
            {
                let repair =
                    "a repair from another replica, after one step with a slightly wrong weight";
                (false, format!("{repair} ({})", decision.reason()))
            }
            Some(Reply::Foreseen { decision, .. }) if decision.action == Action::Report => {
                (false, format!("a warning at most, and training goes on ({})", decision.reason()))
            }
            Some(Reply::Foreseen { decision, .. }) if decision.action == Action::Restart => {
                let cost =
                    "which loses the work since the last checkpoint, or all if there is none";
                (false, format!("a restart of all workers, {cost} ({})", decision.reason()))
            }
            Some(Reply::Foreseen { decision, vacant, ranks }) => {
                let vacant = if decision.action == Action::ScaleIn { Vec::new() } else { vacant };
                let ends = decision.action == Action::Stop;
                (
                    ends,
                    reknit_events::line(&Event::Decision { decision, vacant, ranks })
                        .unwrap_or_default(),
                )
            }
            Some(Reply::Refused(why)) => return Err(Error::Failed(why)),
            _ => return Ok(None),
        };
        let Ok(mut stream) =
            operator.reach(Some(&self.node), &Call::Drill(self.injection.clone())).await
        else {
            return Ok(None);
        };
        match tokio::time::timeout(link::PATIENCE, link::read(&mut stream)).await {
            Ok(Ok(Outlook::Fine)) => {}
            Ok(Ok(Outlook::Caveat(caveat))) => effect = format!("{effect}; {caveat}"),
            Ok(Ok(Outlook::EndsTheJob(why))) => (ends_the_job, effect) = (true, why),
            Ok(Ok(Outlook::Impossible(why))) => {
                return Err(Error::WrongCall(format!(
                    "node {} cannot undergo `{}`: {why}",
                    self.node,
                    self.kind.name()
                )));
            }
            _ => return Ok(None),
        }
        Ok(Some(Cocked { effect, ends_the_job, stream }))
    }
}

impl Cocked {
    /// The fault lasts no longer than the stream that this gives.
    pub(super) async fn fire(mut self) -> Result<UnixStream, Error> {
        let fired = async {
            link::write(&mut self.stream, &true).await?;
            link::read::<bool>(&mut self.stream).await
        };
        match tokio::time::timeout(link::PATIENCE, fired).await {
            Ok(Ok(_)) => Ok(self.stream),
            _ => Err(Error::Failed("the node's agent has not confirmed the fault".into())),
        }
    }
}
