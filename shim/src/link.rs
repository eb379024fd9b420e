//! The link to the runner, as Python sees it.

use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use reknit_comm::{Kind, Topology};
use reknit_protocol::snapshots::{Level, is_about_snapshots};
use reknit_protocol::worker::{Edge, Verdict, VoteError};
use reknit_protocol::{
    Alert, Ballot, Cause, Commit, Constraints, Epoch, NodeId, Notice, Progress, Remark, Round,
    Seat, Section, Start, Sums, ToRunner, Tunnel, Welcome, WorkerId, wire,
};

use crate::UsageError;
use crate::communicator::{Communicator, Context};
use crate::connection::{Connection, State, dismissal, interruption};
use crate::mesh::MeshView;
use crate::plan::PlanView;
use crate::post::Post;
use crate::shelf::Shelf;

/// The most characters of a reason or a name that are sent to the runner.
const MAX_TEXT: usize = 4096;

/// What a vote came to: the sums, and the facts of rank 0 and of the first rank that differs.
type Tally = (Sums, Vec<(u32, Vec<u8>)>);

/// The fields of `Constraints`, from a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Found {
    has_stepped: bool,
    not_elastic: Option<(String, u32)>,
    unrecoverable: Option<String>,
    cannot_join: Option<String>,
    replicas_differ: bool,
    cannot_abort: Option<String>,
    is_a_frameworks: bool,
    own_state: Option<(String, u32)>,
    snapshots: Option<usize>,
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Link {
    connection: Arc<Connection>,
    #[pyo3(get)]
    seat: u32,
    start: Start,
    /// How many ranks there are in set-up.
    #[pyo3(get)]
    first_ranks: u32,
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
        let (seat, start, first_ranks, is_joiner, record) = match welcome {
            Welcome::Founder(plan) => (
                plan.holder(id).ok_or_else(dismissal)?.seat,
                plan.start,
                plan.members.len() as u32,
                false,
                None,
            ),
            Welcome::Joiner { seat, start, ranks, record } => (seat, start, ranks, true, record),
        };
        Ok(Self { connection, seat: seat.0, start, first_ranks, is_joiner, record })
    }

    #[getter]
    fn mesh(&self) -> MeshView {
        MeshView(self.start.mesh)
    }

    #[getter]
    fn full_seats(&self) -> u32 {
        self.start.seats
    }

    /// A random number that stays the same through all restarts.
    #[getter]
    fn run(&self) -> u64 {
        self.start.run.0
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

    /// Waits until `epoch` is over, or one of `seats` has exited. Gives whether it is over.
    fn await_halt(&self, py: Python<'_>, epoch: u64, seats: Vec<u32>, timeout: Duration) -> bool {
        let (connection, epoch) = (&self.connection, Epoch(epoch));
        let is_gone = |state: &State| seats.iter().any(|it| state.departed.contains(&Seat(*it)));
        py.detach(|| {
            connection.holds_within(timeout, |state| state.is_over(epoch) || is_gone(state))
        });
        connection.with(|state| state.is_over(epoch))
    }

    /// Whether the runner says within `timeout` that it will have this worker save.
    fn await_stop(&self, py: Python<'_>, timeout: Duration) -> bool {
        let is_told = |state: &State| state.stopping || state.worker.is_parting();
        py.detach(|| {
            self.connection.holds_within(timeout, |state| state.dismissed || is_told(state))
        });
        self.connection.with(|state| !state.dismissed && is_told(state))
    }

    /// Whether the job is ending, and this worker is to save.
    #[getter]
    fn is_parting(&self) -> bool {
        self.connection.with(|state| state.worker.is_parting())
    }

    /// Has `callback` called on a thread of its own once this worker is told to save.
    fn on_parting(&self, callback: Py<PyAny>) -> PyResult<()> {
        let connection = Arc::clone(&self.connection);
        let wait = move || {
            // It is no thread of Python's until then, so that forks and the exit do not see it.
            while !connection.holds_within(Duration::from_secs(3600), |it| it.worker.is_parting()) {
            }
            Python::try_attach(|py| callback.call0(py).map_err(|error| error.print(py)));
        };
        std::thread::Builder::new().name("reknit-parting".into()).spawn(wait)?;
        Ok(())
    }

    /// None if this worker has no state that a last save needs.
    #[getter]
    fn step_to_save(&self) -> Option<u64> {
        self.connection.with(|state| state.worker.step_to_save())
    }

    /// For a worker whose script has failed. Unless the leader says otherwise in time, it must save.
    fn must_save_at_exit(&self, py: Python<'_>, timeout: Duration) -> bool {
        let Some(commit) = self.connection.with(|state| state.worker.commit().cloned()) else {
            return false;
        };
        self.connection.tell(&ToRunner::Notice(Notice::Exiting(commit)));
        let is_told = |state: &State| {
            state.saves_at_exit.is_some() || state.dismissed || state.worker.is_parting()
        };
        py.detach(|| self.connection.holds_within(timeout, is_told));
        self.connection.with(|state| state.saves_at_exit.unwrap_or(true) && !state.dismissed)
    }

    /// Where the job has kept its checkpoints so far, if it has begun to.
    fn first_folder(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.connection.ask(py, &ToRunner::Flush).map(drop)?;
        Ok(self.connection.with(|state| state.folder.clone()))
    }

    fn report_progress(&self, folder: &str, resumes_at: u64, has_checkpoint: bool) {
        let (attempt, committed) = (self.start.attempt, self.next_step().unwrap_or(resumes_at));
        let progress =
            Progress { attempt, folder: clipped(folder), resumes_at, has_checkpoint, committed };
        self.connection.tell(&ToRunner::Notice(Notice::Progress(progress)));
    }

    /// Says that the last save has come a little further.
    fn report_saving(&self) {
        self.connection.tell(&ToRunner::Saving);
    }

    /// Says that there is nothing more to save.
    fn report_saved(&self) {
        self.connection.tell(&ToRunner::Saved);
    }

    /// Whether an operator has asked for a checkpoint since the last call.
    fn take_request(&self) -> bool {
        self.connection.with(|state| std::mem::take(&mut state.wants_checkpoint))
    }

    /// Whether a drill has asked for a bit to be flipped since the last call.
    fn take_flip(&self) -> bool {
        self.connection.with(|state| std::mem::take(&mut state.flips_a_bit))
    }

    /// The address at which other nodes reach this one. None in a job of one node.
    #[getter]
    fn host(&self) -> Option<String> {
        self.connection.with(|state| {
            let plan = state.worker.plan()?;
            let node = &plan.holders().find(|holder| holder.seat.0 == self.seat)?.node;
            Some(plan.contact(node)?.address.host.clone()).filter(|host| !host.is_empty())
        })
    }

    #[getter]
    fn newest_epoch(&self) -> u64 {
        self.connection.with(|state| state.worker.newest_epoch().0)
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
        let (rank, nodes) = self.place_among(epoch, &seats)?;
        let topology = Topology::new(rank, &nodes);
        let members = topology.neighbours().len() as u32;
        let memory = self.connection.ask_for_fd(
            py,
            epoch,
            &ToRunner::Memory { epoch, name: name.clone(), members },
        )?;
        let sockets = topology.peers().map(|peer| {
            let tunnel = Tunnel { epoch, group: name.clone(), peer: nodes[peer].clone() };
            self.connection.ask_for_fd(py, epoch, &ToRunner::Tunnel(tunnel))
        });
        let sockets = sockets.collect::<PyResult<_>>()?;
        let connection = Arc::clone(&self.connection);
        let dial = Box::new(move |peer: usize| {
            connection.dial(Tunnel { epoch, group: name.clone(), peer: nodes[peer].clone() })
        });
        let inner = reknit_comm::Communicator::open(memory, topology, sockets, dial, timeout)?;
        let inner = Arc::new(inner);
        self.connection.enrol(
            epoch,
            seats.into_iter().map(Seat).collect(),
            Arc::downgrade(&inner) as _,
        );
        Ok(Communicator::new(inner, Context::new(&self.connection, epoch, timeout)))
    }

    /// As `open`, for the group's sends and receives.
    fn open_post(
        &self,
        epoch: u64,
        name: String,
        seats: Vec<u32>,
        timeout: Duration,
    ) -> PyResult<Post> {
        let epoch = Epoch(epoch);
        let (rank, nodes) = self.place_among(epoch, &seats)?;
        let inner = Arc::new(reknit_comm::Post::open(rank, timeout)?);
        self.connection.enrol(
            epoch,
            seats.into_iter().map(Seat).collect(),
            Arc::downgrade(&inner) as _,
        );
        Ok(Post {
            inner,
            context: Context::new(&self.connection, epoch, timeout),
            name,
            rank,
            nodes,
        })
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
        let kind = if matches!(round, "leave" | "close") { Kind::Close } else { Kind::Vote };
        let round = match round {
            "open" => Round::Open(detail.extract()?),
            "step" => Round::Step(detail.extract()?),
            "run" => Round::Run(detail.extract()?),
            "leave" => Round::Run("the last checkpoint".into()),
            "edge" => Round::Edge,
            "enter" => Round::Enter,
            "close" => Round::Close { early: detail.extract()? },
            _ => return Err(PyValueError::new_err(format!("no such round: {round}"))),
        };
        let ballot = self.connection.with(|state| state.worker.ballot(round, sums, facts.to_vec()));
        let all = world.count(py, kind, &wire::encode(&ballot).map_err(malformed)?, add_ballots)?;
        let all = wire::decode(&all).map_err(malformed)?;
        self.connection.with(|state| state.worker.pass(all)).map(tally).map_err(refusal)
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
            Edge::Join => Some("join"),
            Edge::Save => Some("save"),
        })
    }

    /// Waits to be released after the closing vote. False if the job ends first.
    fn leave(&self, py: Python<'_>) -> PyResult<bool> {
        self.connection.wait(py, |State { worker, .. }| {
            worker.leave().then_some(true).or(worker.is_parting().then_some(false))
        })
    }

    /// It ends by raising `SystemExit`.
    fn await_end(&self, py: Python<'_>) -> PyResult<()> {
        self.connection.wait(py, |_| None)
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

    /// For a member. Its seat's slots for snapshots.
    fn shelf(&self) -> PyResult<Shelf> {
        Shelf::new(&self.connection, Seat(self.seat)).ok_or_else(interruption)
    }

    /// True before the vote on a step whose update has collectives, and false after that update.
    fn set_updating(&self, is_updating: bool) {
        self.connection.set_updating(is_updating);
    }

    fn announce_job(&self, saves: bool) {
        for notice in [Notice::HasJob].into_iter().chain(saves.then_some(Notice::Saves)) {
            self.connection.tell(&ToRunner::Notice(notice));
        }
    }

    /// Tells the leader all that is known of the script.
    fn constrain(&self, found: Found) {
        let clip = |text: Option<String>| text.as_deref().map(clipped);
        let clip_first =
            |it: Option<(String, u32)>| it.map(|(text, ranks)| (clipped(&text), ranks));
        self.connection.tell(&ToRunner::Notice(Notice::Constrained(Box::new(Constraints {
            has_stepped: found.has_stepped,
            not_elastic: clip_first(found.not_elastic),
            unrecoverable: clip(found.unrecoverable),
            cannot_join: clip(found.cannot_join),
            replicas_differ: found.replicas_differ,
            cannot_abort: clip(found.cannot_abort),
            is_a_frameworks: found.is_a_frameworks,
            own_state: clip_first(found.own_state),
            snapshots: found.snapshots.and_then(|level| Level::ALL.get(level).copied()),
        }))));
    }

    /// Waits until the leader lets a step of so few ranks go on. False if it halts the epoch.
    fn hold_back(&self, py: Python<'_>, epoch: u64, ranks: u32) -> PyResult<bool> {
        let epoch = Epoch(epoch);
        self.connection.tell(&ToRunner::Notice(Notice::HoldsBack { epoch, ranks }));
        self.connection.wait(py, |state| {
            let (goes_on, is_halted) = (Some(epoch) <= state.goes_on, Some(epoch) <= state.halted);
            (goes_on || is_halted).then_some(!is_halted)
        })
    }

    /// Asks for a halt, since a communicator has failed.
    fn report_broken(&self, epoch: u64, reason: &str) {
        let (epoch, reason) = (Epoch(epoch), clipped(reason));
        self.connection.tell(&ToRunner::Notice(Notice::Broken { epoch, reason }));
    }

    fn report_corruption(&self, tensor: &str, tainted: (u64, u64)) {
        let cause = Cause::Corrupt { tensor: clipped(tensor), tainted };
        self.connection.tell(&ToRunner::Notice(Notice::Symptom(cause)));
    }

    /// Says that the script has failed. The exit that follows may take seconds.
    fn announce_failure(&self) {
        self.connection.tell(&ToRunner::Notice(Notice::Failing(Duration::ZERO)));
    }

    /// Has the runner give an alert, or tell of a checkpoint: its path, or why there is none.
    fn remark(&self, py: Python<'_>, kind: &str, step: u64, text: &str) -> PyResult<()> {
        self.connection.tell(&ToRunner::Remark(match kind {
            "saved" => Remark::Saved { step, path: clipped(text) },
            "saving" => Remark::Saving { step },
            "resumed" => Remark::Resumed { step, path: clipped(text) },
            _ => match Alert::ALL.into_iter().find(|alert| alert.name() == kind) {
                Some(kind) => Remark::Alert { kind, step, message: clipped(text) },
                None => Remark::NotSaved { step, reason: clipped(text) },
            },
        }));
        self.connection.ask(py, &ToRunner::Flush).map(drop)
    }

    /// Has the runner keep this for the seat's joiners, in place of any earlier one.
    fn keep_record(&self, seat: u32, record: &[u8]) {
        self.connection.tell(&ToRunner::Record(Seat(seat), record.to_vec()));
    }

    /// Says that set-up is over. A founder's record is safe with the runner when this returns.
    fn ready(&self, py: Python<'_>) -> PyResult<()> {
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
    /// This worker's rank among `seats`, and the node of each, in the script's plan of `epoch`.
    fn place_among(&self, epoch: Epoch, seats: &[u32]) -> PyResult<(usize, Vec<NodeId>)> {
        let rank = seats.iter().position(|&seat| seat == self.seat);
        let rank = rank.ok_or_else(|| PyValueError::new_err("this worker is not in the group"))?;
        let nodes: Option<Vec<_>> = self.connection.with(|state| {
            let members = &state.worker.plan().filter(|plan| plan.epoch == epoch)?.members;
            let rank = |seat: &u32| members.binary_search_by_key(seat, |holder| holder.seat.0).ok();
            seats.iter().map(|seat| Some(members[rank(seat)?].node.clone())).collect()
        });
        Ok((rank, nodes.ok_or_else(interruption)?))
    }

    /// The runner adds a worker's last words to such a notice only while that worker lives.
    fn tell_for_sure(&self, py: Python<'_>, notice: Notice) -> PyResult<()> {
        self.connection.tell(&ToRunner::Notice(notice));
        self.connection.ask(py, &ToRunner::Flush).map(drop)
    }
}

fn add_ballots(ballots: &[Vec<u8>]) -> Option<Vec<u8>> {
    let ballots = ballots.iter().map(|ballot| wire::decode::<Ballot>(ballot).ok());
    wire::encode(&ballots.reduce(|sum, next| Some(sum?.and(next?)))??).ok()
}

fn tally(Commit { mut tally, .. }: Commit) -> Tally {
    tally.sums.retain(|name, _| !is_about_snapshots(name));
    (tally.sums, tally.facts.into_iter().map(|(rank, facts)| (rank.0, facts)).collect())
}

fn clipped(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

pub fn malformed(error: wire::Error) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

pub fn refusal(error: VoteError) -> PyErr {
    match error {
        VoteError::Halted => interruption(),
        VoteError::Disagreement { .. } => UsageError::new_err(error.to_string()),
    }
}
