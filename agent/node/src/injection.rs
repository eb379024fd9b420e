//! An agent undergoes a drill's fault, and undoes it.

use std::time::Duration;

use reknit_config::FaultKind;
use reknit_network::link;
use reknit_network::peers::Pipe;
use reknit_protocol::{FromAgent, HealthIssue, Need, News, Source, Strike, WorkerId};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use crate::status_cache::{Petition, Reach, StatusCache};

/// It is answered by an `Outlook`. A `true` after that brings it about, which a `true` confirms.
/// It then lasts until its time is up or the connection closes, however the command has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Injection {
    pub kind: FaultKind,
    pub workers: Vec<WorkerId>,
    pub lasts: Duration,
    pub factor: f64,
}

/// What the node itself knows of a fault's effect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outlook {
    Fine,
    Caveat(String),
    EndsTheJob(String),
    Impossible(String),
}

pub async fn undergo(
    mut pipe: Pipe,
    injection: Injection,
    status_cache: &StatusCache,
) -> Result<(), link::Error> {
    let Some(reach) = status_cache.reach() else { return Ok(()) };
    let outlook = outlook(&injection, &reach);
    link::write(&mut pipe, &outlook).await?;
    let is_wanted = tokio::time::timeout(link::PATIENCE, link::read(&mut pipe)).await;
    if !matches!(is_wanted, Ok(Ok(true))) || matches!(outlook, Outlook::Impossible(_)) {
        return Ok(());
    }
    link::write(&mut pipe, &true).await?;
    let Injection { kind, workers, lasts, factor } = injection;
    let strike = |strike| drop(reach.petitions.send(Petition::ToRunner(FromAgent::Strike(strike))));
    let report = |news| drop(reach.petitions.send(Petition::ToLeader(news)));
    let hold = tokio::time::timeout(lasts, pipe.read_u8());
    match (kind, &reach.network) {
        (FaultKind::Kill, _) => strike(Strike::Kill(workers)),
        (FaultKind::BitFlip, _) => {
            workers.into_iter().take(1).for_each(|worker| strike(Strike::FlipABit(worker)));
        }
        (FaultKind::Freeze | FaultKind::Slow, _) => {
            let (id, slowdown) = (fastrand::u64(..), (kind == FaultKind::Slow).then_some(factor));
            strike(Strike::Hold { id, workers, slowdown });
            let _ = hold.await;
            strike(Strike::Release(id));
        }
        (FaultKind::Partition, Some((_, partitions))) => {
            partitions.send_modify(|held| *held += 1);
            let _ = hold.await;
            partitions.send_modify(|held| *held -= 1);
        }
        (FaultKind::Partition, None) => {}
        (FaultKind::Reboot, _) => {
            report(News::Unwell(health_issue()));
            let _ = hold.await;
            let _ = reach.petitions.send(Petition::Reexamine);
        }
        (FaultKind::AgentCrash, _) => {
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            );
        }
    }
    Ok(())
}

/// A reboot goes through the policy, with all of its guards.
pub fn health_issue() -> HealthIssue {
    HealthIssue::new(Source::Drill, Need::Reboot, "a drill says that it needs a reboot")
}

fn outlook(&Injection { kind, factor, .. }: &Injection, reach: &Reach) -> Outlook {
    use FaultKind::{AgentCrash, Partition, Reboot};
    use Outlook::{Caveat, EndsTheJob, Fine, Impossible};
    match kind {
        _ if reach.refuses_drills => Impossible("it has --no-drills".into()),
        _ if !(1.0..=1000.0).contains(&factor) => Impossible("the factor makes no sense".into()),
        Partition | Reboot if reach.network.is_none() => {
            Impossible("it is the job's only node".into())
        }
        Reboot if !reach.can_reboot => {
            Impossible("it has no reboot action; see --reboot-command".into())
        }
        Reboot if reach.hosts_store => Caveat(
            "its reboot action really runs, and the job's store is away until it is back".into(),
        ),
        Reboot => Caveat("its reboot action really runs".into()),
        AgentCrash if reach.is_standalone && reach.hosts_store => Caveat(
            "it hosts the store, so the job waits until something starts the agent again".into(),
        ),
        AgentCrash if reach.is_standalone => {
            Caveat("something must start the agent again, within --agent-timeout".into())
        }
        AgentCrash if reach.network.is_none() || reach.hosts_store => {
            EndsTheJob("the agent is part of a `reknit run` that the job cannot do without".into())
        }
        AgentCrash => {
            Caveat("the agent is part of `reknit run`, which ends with its workers".into())
        }
        Partition => Caveat("nothing follows if it is shorter than --node-timeout".into()),
        _ => Fine,
    }
}
