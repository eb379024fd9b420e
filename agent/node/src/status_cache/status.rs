//! The job at a glance, and its JSON. Programs rely on the fields: add, but never rename or remove.

use std::time::Duration;

use reknit_events::milliseconds;
use reknit_events::record::ForecastFields;
use reknit_protocol::{ClusterStatus, NodeId, NodeReport, Reply, Request, SeatReport};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{StatusCache, Told};

/// How many of the latest lines it holds.
const LINES: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub job: String,
    /// The one that answers.
    pub node: NodeId,
    /// None if no leader answers.
    pub cluster_status: Option<ClusterStatus>,
    pub store_is_away: bool,
    /// The newest one's step and age.
    pub checkpoint: Option<(u64, Duration)>,
    pub recent: Vec<Told>,
}

impl StatusCache {
    /// None while the agent has no job.
    pub async fn status(&self) -> Option<Status> {
        let cluster_status = match self.ask(Request::ClusterStatus).await {
            Some(Reply::ClusterStatus(cluster_status)) => Some(*cluster_status),
            _ => None,
        };
        self.with(|job| {
            let mut recent: Vec<_> =
                job.recent().rev().filter(|told| told.line.is_some()).take(LINES).collect();
            recent.reverse();
            let store_is_away = job.ties.store_is_away || job.reach.is_none();
            let checkpoint = job.checkpoint.map(|(step, at)| (step, at.elapsed()));
            Status {
                job: job.name.clone(),
                node: job.node.clone(),
                cluster_status,
                store_is_away,
                checkpoint,
                recent,
            }
        })
    }
}

impl Status {
    pub fn state(&self) -> &'static str {
        self.cluster_status
            .as_ref()
            .map_or("no_leader", |cluster_status| cluster_status.activity.name())
    }

    pub fn to_json(&self) -> Value {
        let cluster_status = self.cluster_status.as_ref();
        let seat = |seat: &SeatReport| {
            json!({
                "seat": seat.seat, "state": seat.state.name(), "rank": seat.rank, "node": seat.node,
                "pid": seat.pid, "step": seat.pace.and_then(|pace| pace.at),
                "step_ms": seat.pace.map(|pace| milliseconds(pace.step)),
                "computing_ms": seat.pace.map(|pace| milliseconds(pace.computing)),
                "straggler": seat.is_straggler, "still_ms": seat.still.map(milliseconds),
            })
        };
        let node = |NodeReport { node, state, seats, health_issue }: &NodeReport| json!({ "node": node, "state": state.name(), "seats": seats, "ailment": health_issue });
        let event = |told: &Told| json!({ "time": told.record().time, "event": told.kind, "text": told.line });
        json!({
            "version": 1, "job": self.job, "node": self.node, "state": self.state(),
            "store_away": self.store_is_away, "leader": cluster_status.map(|it| &it.leader),
            "epoch": cluster_status.map(|it| it.epoch), "ranks": cluster_status.map(ClusterStatus::ranks),
            "full_size": cluster_status.map(|it| it.start.seats), "restarts": cluster_status.map(|it| it.start.restarts),
            "step": cluster_status.and_then(ClusterStatus::step), "step_ms": cluster_status.and_then(ClusterStatus::step_time).map(milliseconds),
            "time_left_ms": cluster_status.and_then(ClusterStatus::time_left).map(milliseconds),
            "checkpoint_step": self.checkpoint.map(|(step, _)| step),
            "checkpoint_age_ms": self.checkpoint.map(|(_, age)| milliseconds(age)),
            "copy_step": cluster_status.and_then(|it| it.newest_copy).map(|(step, _)| step),
            "copy_age_ms": cluster_status.and_then(|it| it.newest_copy).map(|(_, age)| milliseconds(age)),
            "seats": cluster_status.iter().flat_map(|it| &it.seats).map(seat).collect::<Value>(),
            "nodes": cluster_status.iter().flat_map(|it| &it.nodes).map(node).collect::<Value>(),
            "forecast": cluster_status.and_then(|it| it.forecast.as_ref()).map(ForecastFields::from),
            "recent": self.recent.iter().map(event).collect::<Value>(),
        })
    }
}
