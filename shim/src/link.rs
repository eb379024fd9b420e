//! The link to the runner, as Python sees it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use reknit_comm::{Kind, Topology};
use reknit_protocol::worker::{Edge, Verdict, VoteError};
use reknit_protocol::{
    Cause, Commit, Epoch, NodeId, Notice, Plan, Round, Seat, Section, Sums, ToRunner, Tunnel,
    Welcome, WorkerId, wire,
};

use crate::UsageError;
use crate::communicator::Communicator;
use crate::connection::{Connection, dismissal, interruption};

/// The most characters of a reason or a name that are sent to the runner.
const MAX_TEXT: usize = 4096;

/// What a vote came to: the sums, and the facts of rank 0 and of the first rank that differs.
type Tally = (Sums, Vec<(u32, Vec<u8>)>);

/// The part of a plan that the shim acts on.
#[pyclass(frozen, get_all, module = "reknit._native", name = "Plan")]
pub struct PlanView {
    epoch: u64,
    /// The members' seats, in rank order.
    seats: Vec<u32>,
    replicas: Vec<Vec<u32>>,
    /// Each as (donor, joiner).
    transfers: Vec<(u32, u32)>,
}

impl From<&Plan> for PlanView {
    fn from(plan: &Plan) -> Self {
        Self {
            epoch: plan.epoch.0,
            seats: plan.members.iter().map(|holder| holder.seat.0).collect(),
            replicas: plan
                .replicas
                .iter()
                .map(|seats| seats.iter().map(|seat| seat.0).collect())
                .collect(),
            transfers: plan.transfers().iter().map(|t| (t.donor.0, t.joiner.0)).collect(),
        }
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Link {
    connection: Arc<Connection>,
    #[pyo3(get)]
    seat: u32,
    #[pyo3(get)]
    full_seats: u32,
    #[pyo3(get)]
    full_replicas: u32,
    #[pyo3(get)]
    is_joiner: bool,
    #[pyo3(get)]
    record: Option<Vec<u8>>,
}

#[pymethods]
impl Link {
    #[new]
    fn connect(py: Python<'_>, socket: &str, worker: u64) -> PyResult<Self> {
        let id = WorkerId(worker);
        let unreachable = |error| {
            PyRuntimeError::new_err(format!(
                "this process cannot join its reknit job ({error}); only the worker itself can, not a child of it"
            ))
        };
        let (connection, welcome) = py
            .detach(|| Connection::open(socket, id))
            .map_err(unreachable)?
            .ok_or_else(dismissal)?;
        let (seat, start, is_joiner, record) = match welcome {
            Welcome::Founder(plan) => {
                (plan.holder(id).ok_or_else(dismissal)?.seat, plan.start, false, None)
            }
            Welcome::Joiner { seat, start, record } => (seat, start, true, record),
        };
        Ok(Self {
            connection,
            seat: seat.0,
            full_seats: start.seats,
            full_replicas: start.replicas,
            is_joiner,
            record,
        })
    }

    /// The plan that the script is in, if it is a member of it.
    #[getter]
    fn plan(&self) -> Option<PlanView> {
        self.connection.with(|state| {
            state.worker.plan().filter(|_| state.worker.is_member()).map(PlanView::from)
        })
    }

    /// None while this worker has no committed state.
    #[getter]
    fn next_step(&self) -> Option<u64> {
        self.connection.with(|state| state.worker.commit().map(|commit| commit.next_step))
    }

    fn is_halted(&self, epoch: u64) -> bool {
        self.connection.with(|state| Some(Epoch(epoch)) <= state.halted)
    }

    /// `seats` are the group's members in its rank order. No peer is waited for.
    fn open(
        &self,
        py: Python<'_>,
        epoch: u64,
        name: String,
        seats: Vec<u32>,
        timeout: Duration,
    ) -> PyResult<Communicator> {
        let epoch = Epoch(epoch);
        let rank = seats.iter().position(|&seat| seat == self.seat);
        let rank = rank.ok_or_else(|| PyValueError::new_err("this worker is not in the group"))?;
        let nodes = self.nodes_of(epoch, &seats).ok_or_else(interruption)?;
        let topology = Topology::new(rank, &nodes);
        let members = topology.neighbours().len() as u32;
        let memory =
            self.ask_for_fd(py, epoch, &ToRunner::Memory { epoch, name: name.clone(), members })?;
        let sockets = topology.peers().map(|peer| {
            let tunnel = Tunnel { epoch, group: name.clone(), peer: nodes[peer].clone() };
            self.ask_for_fd(py, epoch, &ToRunner::Tunnel(tunnel))
        });
        let sockets = sockets.collect::<PyResult<_>>()?;
        let inner = Arc::new(reknit_comm::Communicator::open(memory, topology, sockets, timeout)?);
        self.connection.enrol(epoch, seats.into_iter().map(Seat).collect(), &inner);
        Ok(Communicator::new(inner, Arc::clone(&self.connection), epoch, timeout))
    }

    /// Casts a ballot, and gives the tally once the vote has passed.
    fn vote(
        &self,
        py: Python<'_>,
        world: &Communicator,
        round: &str,
        detail: &Bound<'_, PyAny>,
        sums: Sums,
        facts: &[u8],
    ) -> PyResult<Tally> {
        let round = match round {
            "open" => Round::Open(detail.extract()?),
            "step" => Round::Step(detail.extract()?),
            "run" => Round::Run(detail.extract()?),
            "edge" => Round::Edge,
            "enter" => Round::Enter,
            "close" => Round::Close { early: detail.extract()? },
            _ => return Err(PyValueError::new_err(format!("no such round: {round}"))),
        };
        let kind = if matches!(round, Round::Close { .. }) { Kind::Close } else { Kind::Vote };
        let ballot = self.connection.with(|state| state.worker.ballot(round, sums, facts.to_vec()));
        let ballots = world.vote(py, kind, &wire::encode(&ballot).map_err(malformed)?)?;
        let ballots = ballots
            .iter()
            .map(|ballot| wire::decode(ballot))
            .collect::<Result<_, _>>()
            .map_err(malformed)?;
        self.connection.with(|state| state.worker.pass(ballots)).map(tally).map_err(refusal)
    }

    /// Waits to learn what became of the round that was cut short: its tally if it committed.
    fn verdict(&self, py: Python<'_>) -> PyResult<Option<Tally>> {
        Ok(match self.connection.wait(py, |state| state.worker.verdict())? {
            Verdict::Committed(commit) => Some(tally(commit)),
            Verdict::Failed => None,
        })
    }

    fn edge(&self, py: Python<'_>) -> PyResult<&'static str> {
        self.connection.wait(py, |state| match state.worker.edge() {
            Edge::Wait => None,
            Edge::Go => Some("go"),
            Edge::Vote => Some("vote"),
            Edge::Switched => Some("switched"),
            Edge::Enter => Some("enter"),
        })
    }

    /// Waits to be released after the closing vote.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.connection.wait(py, |state| state.worker.leave().then_some(()))
    }

    /// A donor's newest commit, for its joiner's `load`.
    fn export_commit(&self) -> PyResult<Vec<u8>> {
        let commit = self.connection.with(|state| state.worker.commit().cloned());
        // A donor has none only if it has just been set aside.
        wire::encode(&commit.ok_or_else(interruption)?).map_err(malformed)
    }

    fn load(&self, commit: &[u8]) -> PyResult<()> {
        let commit = wire::decode(commit).map_err(malformed)?;
        self.connection.with(|state| state.worker.load(commit)).map_err(refusal)
    }

    fn announce_job(&self) {
        self.connection.tell(&ToRunner::Notice(Notice::HasJob));
    }

    /// Says that set-up is over. A founder's record is safe with the runner when this returns.
    fn ready(&self, py: Python<'_>, record: Option<&[u8]>) -> PyResult<()> {
        if let Some(record) = record {
            self.connection.tell(&ToRunner::Record(record.to_vec()));
        }
        self.tell_for_sure(py, Notice::Ready)
    }

    /// Tells the runner why this worker is about to exit.
    fn give_up(&self, py: Python<'_>, kind: &str, text: &str) -> PyResult<()> {
        let text = clipped(text);
        let cause = match kind {
            "join_refused" => Cause::JoinRefused { reason: text },
            "stranded" => Cause::Stranded { reason: text },
            _ => Cause::BadInput { message: text },
        };
        self.tell_for_sure(py, Notice::Failed(cause))
    }

    fn joiner_barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.connection.ask(py, &ToRunner::Barrier).map(drop)
    }

    fn enter_section(&self, name: &str, timeout: Option<Duration>) {
        self.connection.tell(&ToRunner::EnterSection(Section { name: clipped(name), timeout }));
    }

    fn leave_section(&self) {
        self.connection.tell(&ToRunner::LeaveSection);
    }
}

impl Link {
    /// The node of each seat. None if the script's plan is no longer that of `epoch`.
    fn nodes_of(&self, epoch: Epoch, seats: &[u32]) -> Option<Vec<NodeId>> {
        self.connection.with(|state| {
            let members = &state.worker.plan().filter(|plan| plan.epoch == epoch)?.members;
            let rank = |seat: &u32| members.binary_search_by_key(seat, |holder| holder.seat.0).ok();
            seats.iter().map(|seat| Some(members[rank(seat)?].node.clone())).collect()
        })
    }

    fn ask_for_fd(&self, py: Python<'_>, epoch: Epoch, request: &ToRunner) -> PyResult<OwnedFd> {
        match self.connection.ask(py, request)? {
            Ok(Some(fd)) => Ok(fd),
            _ if self.is_halted(epoch.0) => Err(interruption()),
            Ok(None) => Err(PyRuntimeError::new_err("this worker has no free file descriptor")),
            Err(reason) => {
                Err(PyRuntimeError::new_err(format!("a group cannot be made: {reason}")))
            }
        }
    }

    /// An exit is seen on a pidfd, and would overtake a notice that is still in the socket.
    fn tell_for_sure(&self, py: Python<'_>, notice: Notice) -> PyResult<()> {
        self.connection.tell(&ToRunner::Notice(notice));
        self.connection.ask(py, &ToRunner::Flush).map(drop)
    }
}

fn tally(Commit { tally, .. }: Commit) -> Tally {
    (tally.sums, tally.facts.into_iter().map(|(rank, facts)| (rank.0, facts)).collect())
}

fn clipped(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

fn malformed(error: wire::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

fn refusal(error: VoteError) -> PyErr {
    match error {
        VoteError::Halted => interruption(),
        VoteError::Disagreement { .. } => UsageError::new_err(error.to_string()),
    }
}
