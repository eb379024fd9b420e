//! The job at a glance, and its JSON. Programs rely on the fields: add, but never rename or remove.

use std::time::Duration;

use reknit_events::milliseconds;
use reknit_events::record::ForecastFields;
use reknit_protocol::{Census, NodeId, NodeReport, Reply, Request, SeatReport};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Board, Told};

/// How many of the latest lines it holds.
const LINES: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub job: String,
    /// The one that answers.
    pub node: NodeId,
    /// None if no leader answers.
    pub census: Option<Census>,
    pub store_is_away: bool,
    /// The newest one's step and age.
    pub checkpoint: Option<(u64, Duration)>,
    pub recent: Vec<Told>,
}

impl Board {
    /// None while the agent has no job.
    pub async fn status(&self) -> Option<Status> {
        let census = match self.ask(Request::Census).await {
            Some(Reply::Census(census)) => Some(*census),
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
                census,
                store_is_away,
                checkpoint,
                recent,
            }
        })
    }
}

impl Status {
    pub fn state(&self) -> &'static str {
        self.census.as_ref().map_or("no_leader", |census| census.activity.name())
    }

    pub fn to_json(&self) -> Value {
        let census = self.census.as_ref();
        let seat = |seat: &SeatReport| {
            json!({
                "seat": seat.seat, "state": seat.state.name(), "rank": seat.rank, "node": seat.node,
                "pid": seat.pid, "step": seat.pace.and_then(|pace| pace.at),
                "step_ms": seat.pace.map(|pace| milliseconds(pace.step)),
                "computing_ms": seat.pace.map(|pace| milliseconds(pace.computing)),
                "straggler": seat.is_straggler, "still_ms": seat.still.map(milliseconds),
            })
        };
        let node = |NodeReport { node, state, seats, ailment }: &NodeReport| json!({ "node": node, "state": state.name(), "seats": seats, "ailment": ailment });
        let event = |told: &Told| json!({ "time": told.record().time, "event": told.kind, "text": told.line });
        json!({
            "version": 1, "job": self.job, "node": self.node, "state": self.state(),
            "store_away": self.store_is_away, "leader": census.map(|it| &it.leader),
            "epoch": census.map(|it| it.epoch), "ranks": census.map(Census::ranks),
            "full_size": census.map(|it| it.start.seats), "restarts": census.map(|it| it.start.restarts),
            "step": census.and_then(Census::step), "step_ms": census.and_then(Census::step_time).map(milliseconds),
            "time_left_ms": census.and_then(Census::time_left).map(milliseconds),
            "checkpoint_step": self.checkpoint.map(|(step, _)| step),
            "checkpoint_age_ms": self.checkpoint.map(|(_, age)| milliseconds(age)),
            "seats": census.iter().flat_map(|it| &it.seats).map(seat).collect::<Value>(),
            "nodes": census.iter().flat_map(|it| &it.nodes).map(node).collect::<Value>(),
            "forecast": census.and_then(|it| it.forecast.as_ref()).map(ForecastFields::from),
            "recent": self.recent.iter().map(event).collect::<Value>(),
        })
    }
}
