//! A seat's slots for snapshots, and what the votes have shown of them, as Python sees it.

use std::os::fd::IntoRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::{PyLookupError, PyOSError};
use pyo3::prelude::*;
use reknit_protocol::snapshots::{
    self, Agreed, Level, Part, Placement, Restore, SnapshotId, Wishes,
};
use reknit_protocol::{Block, Epoch, Notice, Remark, Seat, Sums, ToRunner, wire};

use crate::connection::Connection;
use crate::link::{malformed, refusal};

/// The epoch, the commit and the step.
type Id = (u64, u64, u64);
/// Whose part it is, and the seats that send and receive it.
type Move = (u32, u32, u32);

fn id_from((epoch, commit, step): Id) -> SnapshotId {
    SnapshotId { epoch: Epoch(epoch), commit, step }
}

fn id_of(id: SnapshotId) -> Id {
    (id.epoch.0, id.commit, id.step)
}

fn part_from((seat, id): (u32, Id)) -> Part {
    Part { seat: Seat(seat), id: id_from(id) }
}

fn level_from(number: usize) -> Level {
    Level::ALL.get(number).copied().unwrap_or_default()
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Shelf {
    connection: Arc<Connection>,
    inner: Mutex<snapshots::Shelf>,
    blocks: Vec<Block>,
    parts: u32,
    /// The seat that keeps the copies of this one's snapshots.
    #[pyo3(get)]
    holder: Option<u32>,
    /// The seats whose copies this one keeps.
    #[pyo3(get)]
    guests: Vec<u32>,
    /// The seats of its node, itself among them.
    #[pyo3(get)]
    neighbours: Vec<u32>,
}

impl Shelf {
    pub fn new(connection: &Arc<Connection>, seat: Seat) -> Option<Self> {
        let (blocks, parts) = connection.with(|state| {
            let plan = state.worker.plan().filter(|_| state.worker.is_member())?;
            Some((plan.blocks.clone(), plan.members.len() as u32))
        })?;
        let placement = Placement::new(&blocks, parts);
        let (holder, guests) = (placement.holder_of(seat), placement.guests_of(seat));
        Some(Self {
            connection: Arc::clone(connection),
            holder: holder.map(|seat| seat.0),
            guests: guests.iter().map(|seat| seat.0).collect(),
            neighbours: blocks.get(Block::find(&blocks, seat))?.seats().map(|it| it.0).collect(),
            inner: Mutex::new(snapshots::Shelf::new(seat, guests, holder.is_some())),
            blocks,
            parts,
        })
    }

    fn lock(&self) -> MutexGuard<'_, snapshots::Shelf> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn agreed(&self) -> Agreed {
        self.connection.with(|state| state.worker.agreed())
    }
}

#[pymethods]
impl Shelf {
    /// How many slots a seat of this node may use at a level.
    fn slots_of(&self, seat: u32, level: usize) -> usize {
        let guests = Placement::new(&self.blocks, self.parts).guests_of(Seat(seat));
        snapshots::Shelf::slots_for(level_from(level), guests.len())
    }

    /// A file descriptor of a slot's memory, which the caller must close.
    fn open(&self, py: Python<'_>, seat: u32, slot: u32) -> PyResult<i32> {
        match self.connection.ask(py, &ToRunner::Slot(Seat(seat), slot))? {
            Ok(Some(memory)) => Ok(memory.into_raw_fd()),
            Ok(None) => Err(PyOSError::new_err("this worker has no free file descriptor")),
            Err(reason) => Err(PyOSError::new_err(reason)),
        }
    }

    /// Of the step boundary at which the script stands, before `step`.
    fn id_before(&self, step: u64) -> Id {
        id_of(self.connection.with(|state| state.worker.snapshot_id(step)))
    }

    /// Whether all want a snapshot at the next step boundary, and a copy; and their lowest level.
    fn wishes(&self) -> (bool, bool, usize) {
        let Wishes { snapshot_is_due, copy_is_due, level } = self.agreed().wishes;
        (snapshot_is_due, copy_is_due, level as usize)
    }

    fn copied(&self) -> Option<Id> {
        self.agreed().copied.map(id_of)
    }

    fn news(&self, snapshot_is_due: bool, copy_is_due: bool, level: usize) -> Sums {
        self.lock().news(Wishes { snapshot_is_due, copy_is_due, level: level_from(level) })
    }

    fn find(&self, part: (u32, Id)) -> Option<usize> {
        self.lock().find(part_from(part))
    }

    fn set(&self, slot: usize, part: Option<(u32, Id)>) {
        self.lock().set(slot, part.map(part_from));
    }

    fn claim(&self) -> Option<usize> {
        let agreed = self.agreed();
        self.lock().claim(agreed)
    }

    fn claim_to_receive(&self, id: Id) -> Option<usize> {
        let agreed = self.agreed();
        self.lock().claim_to_receive(agreed, id_from(id))
    }

    fn trim(&self) -> Vec<usize> {
        let agreed = self.agreed();
        self.lock().trim(agreed)
    }

    /// From the parts that each seat holds: the snapshot to go back to, the level, and the moves.
    fn choose(&self, held: Vec<Vec<(u32, Id)>>) -> PyResult<(Id, usize, Vec<Move>)> {
        let held: Vec<Vec<Part>> =
            held.into_iter().map(|it| it.into_iter().map(part_from).collect()).collect();
        let Restore { id, level, moves } =
            Restore::choose(&held, Placement::new(&self.blocks, self.parts)).map_err(|seat| {
                PyLookupError::new_err(format!("no node has a usable snapshot of seat {seat}"))
            })?;
        Ok((
            id_of(id),
            level as usize,
            moves.iter().map(|it| (it.part.0, it.from.0, it.to.0)).collect(),
        ))
    }

    /// For the others' `go_back`.
    fn export_commit(&self) -> PyResult<Vec<u8>> {
        wire::encode(&self.connection.with(|state| state.worker.commit().cloned()))
            .map_err(malformed)
    }

    /// It has loaded the snapshot before `step`.
    fn go_back(&self, commits: Vec<Vec<u8>>, step: u64) -> PyResult<()> {
        let commits: Result<Vec<Option<_>>, _> =
            commits.iter().map(|it| wire::decode(it)).collect();
        let commits = commits.map_err(malformed)?.into_iter().flatten().collect();
        self.connection.with(|state| state.worker.go_back(commits, step)).map_err(refusal)
    }

    /// The one that the leader wants on disk, since the job is ending.
    #[getter]
    fn to_save(&self) -> Option<Id> {
        self.connection.with(|state| state.worker.snapshot_to_save()).map(id_of)
    }

    fn report_copy(&self, step: u64, age: Duration) {
        self.connection.tell(&ToRunner::Notice(Notice::Copied(step, age)));
    }

    fn report_going_back(&self, step: u64, reached: u64, from_copies: bool) {
        self.connection.tell(&ToRunner::Remark(Remark::WentBack { step, reached, from_copies }));
    }
}
