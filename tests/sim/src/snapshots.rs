//! A stand-in for the part of the shim that keeps snapshots. The real `Shelf` says which slot is
//! written, and the real `Restore` what the job goes back to.

use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::snapshots::{
    Level, Move, Part, Placement, Restore, Shelf, SnapshotId, Wishes,
};
use reknit_protocol::worker::Worker;
use reknit_protocol::{Commit, Epoch, Plan, Round, RunId, Seat, Sums};

use crate::script::{Reach, State};

/// What a runner keeps, by seat and slot.
pub(crate) type Memory = BTreeMap<(Seat, usize), (Part, State)>;

/// What a worker tells the others before they go back.
type Holdings = (Vec<Part>, Option<Commit>);

/// What workers have sent one another.
#[derive(Default)]
pub(crate) struct Mail {
    arrived: BTreeSet<(RunId, SnapshotId, Seat)>,
    held: BTreeMap<(RunId, Epoch, Seat), Holdings>,
    parts: BTreeMap<(RunId, Epoch, SnapshotId, Seat), State>,
}

impl Mail {
    pub(crate) fn posts(&self) -> usize {
        self.arrived.len() + self.held.len() + self.parts.len()
    }
}

/// All that a move can touch, beside the script itself.
pub(crate) struct Around<'a> {
    pub(crate) worker: &'a mut Worker,
    pub(crate) memory: &'a mut Memory,
    pub(crate) mail: &'a mut Mail,
    pub(crate) reach: Reach<'a>,
}

impl Around<'_> {
    fn plan(&self) -> &Plan {
        self.worker.plan().expect("a member has a plan")
    }

    fn hears(&self, seat: Seat) -> bool {
        (self.reach)(self.plan(), &self.plan().members[seat.0 as usize])
    }

    fn seats(&self) -> impl Iterator<Item = Seat> + use<> {
        (0..self.plan().members.len() as u32).map(Seat)
    }
}

/// Parts on their way.
struct Exchange {
    id: SnapshotId,
    /// None until all have their own part.
    awaited: Option<Vec<(Move, usize)>>,
    /// The commit from which on the network delivers.
    not_before: u64,
}

pub(crate) struct Snapshots {
    seat: Seat,
    shelf: Shelf,
    level: Level,
    filling: Option<(usize, SnapshotId)>,
    exchange: Option<Exchange>,
    restoring: Option<(SnapshotId, Vec<Commit>)>,
}

impl Snapshots {
    /// For a member. It has room for `level` at most.
    pub(crate) fn new(plan: &Plan, seat: Seat, level: Level) -> Self {
        let placement = Placement::new(&plan.blocks, plan.members.len() as u32);
        let among_nodes = placement.holder_of(seat).is_some();
        let shelf = Shelf::new(seat, placement.guests_of(seat), among_nodes);
        let level = if among_nodes { level } else { level.min(Level::Local) };
        Self { seat, shelf, level, filling: None, exchange: None, restoring: None }
    }

    pub(crate) fn level(&self) -> Level {
        self.level
    }

    pub(crate) fn guests(&self) -> &[Seat] {
        self.shelf.guests()
    }

    pub(crate) fn news(&self, round: &Round, next_step: u64) -> Sums {
        let trains = matches!(round, Round::Step(_) | Round::Run(_));
        let snapshot_is_due = trains && self.exchange.is_none() && next_step % 7 != 6;
        let copy_is_due = next_step.is_multiple_of(3);
        self.shelf.news(Wishes { snapshot_is_due, copy_is_due, level: self.level })
    }

    pub(crate) fn is_exchanging(&self) -> bool {
        self.exchange.is_some()
    }

    /// The first half of a snapshot, which spoils a slot.
    pub(crate) fn begin(&mut self, step: u64, around: &mut Around<'_>) {
        let slot = self.shelf.claim(around.worker.agreed()).expect("invariant 12: no slot is free");
        around.memory.remove(&(self.seat, slot));
        self.filling = Some((slot, around.worker.snapshot_id(step)));
    }

    pub(crate) fn finish(&mut self, state: &State, around: &mut Around<'_>) {
        let Some((slot, id)) = self.filling.take() else { return };
        self.put(slot, Part { seat: self.seat, id }, state.clone(), around.memory);
        if around.worker.agreed().wishes.copy_is_due
            || id.commit == 0 && self.level == Level::Copied
        {
            around.mail.arrived.insert((around.plan().start.run, id, self.seat));
            let not_before = id.commit + id.commit.min(u64::from(self.seat.0) + id.step) % 3;
            self.exchange = Some(Exchange { id, awaited: None, not_before });
        }
    }

    fn put(&mut self, slot: usize, part: Part, state: State, memory: &mut Memory) {
        memory.insert((self.seat, slot), (part, state));
        self.shelf.set(slot, Some(part));
        let used = memory.keys().filter(|(seat, _)| *seat == self.seat).count();
        let most = Shelf::slots_for(self.level, self.guests().len());
        assert!(used <= most, "invariant 12: snapshots take {used} slots");
    }

    /// Makes one move in the background. False if there is none to make.
    pub(crate) fn go_on(&mut self, around: &mut Around<'_>) -> bool {
        let Some(mut exchange) = self.exchange.take() else { return false };
        if around.worker.is_halted() || !around.worker.is_member() {
            exchange.awaited.iter().flatten().for_each(|(_, slot)| self.shelf.set(*slot, None));
            return true;
        }
        let (run, epoch, id) = (around.plan().start.run, around.plan().epoch, exchange.id);
        let is_time = around.worker.snapshot_id(0).commit >= exchange.not_before;
        let Some(awaited) = &mut exchange.awaited else {
            let is_there =
                |seat| around.mail.arrived.contains(&(run, id, seat)) && around.hears(seat);
            let has_passed = around.seats().all(is_there);
            if has_passed {
                let placement =
                    Placement::new(&around.plan().blocks, around.seats().count() as u32);
                let to_holder =
                    |part| Some(Move { part, from: part, to: placement.holder_of(part)? });
                let moves: Vec<Move> = around.seats().filter_map(to_holder).collect();
                exchange.awaited = Some(self.start(id, &moves, around));
            }
            self.exchange = Some(exchange);
            return has_passed;
        };
        let sent = |it: &Move| around.mail.parts.get(&(run, epoch, id, it.part));
        let at = awaited
            .iter()
            .position(|(it, _)| is_time && sent(it).is_some() && around.hears(it.from));
        if let Some((it, slot)) = at.map(|at| awaited.swap_remove(at)) {
            let state = sent(&it).expect("it was sent").clone();
            self.put(slot, Part { seat: it.part, id }, state, around.memory);
        }
        let is_done = awaited.is_empty();
        self.exchange = (!is_done).then_some(exchange);
        is_done || at.is_some()
    }

    /// Sends its own of `moves`, and gives those that it awaits, each with its slot.
    fn start(
        &mut self,
        id: SnapshotId,
        moves: &[Move],
        around: &mut Around<'_>,
    ) -> Vec<(Move, usize)> {
        let (run, epoch, seat) = (around.plan().start.run, around.plan().epoch, self.seat);
        for it in moves.iter().filter(|it| it.from == seat) {
            let slot = self.shelf.find(Part { seat: it.part, id }).expect("a sender has the part");
            around
                .mail
                .parts
                .insert((run, epoch, id, it.part), around.memory[&(seat, slot)].1.clone());
        }
        let claim = |it: &Move| {
            let slot = self.shelf.claim_to_receive(around.worker.agreed(), id);
            let slot = slot.expect("invariant 12: no slot is free for a copy");
            around.memory.remove(&(seat, slot));
            (*it, slot)
        };
        moves.iter().filter(|it| it.to == seat).map(claim).collect()
    }

    pub(crate) fn begin_restore(&mut self, around: &mut Around<'_>) {
        (self.exchange, self.filling, self.restoring) = (None, None, None);
        for slot in 0..self.shelf.slots() {
            self.shelf.set(slot, around.memory.get(&(self.seat, slot)).map(|(part, _)| *part));
        }
        let held =
            (self.shelf.parts().map(|(_, part)| part).collect(), around.worker.commit().cloned());
        around.mail.held.insert((around.plan().start.run, around.plan().epoch, self.seat), held);
    }

    /// None while it waits. Then the state, or a seat whose part is lost. With `mixes`, it takes its
    /// own newest part, whatever the others have.
    pub(crate) fn restore(
        &mut self,
        mixes: bool,
        around: &mut Around<'_>,
    ) -> Option<Result<State, Seat>> {
        if self.restoring.is_none() {
            let (run, epoch) = (around.plan().start.run, around.plan().epoch);
            let told =
                |seat| around.mail.held.get(&(run, epoch, seat)).filter(|_| around.hears(seat));
            let told: Vec<_> =
                around.seats().map(|seat| told(seat).cloned()).collect::<Option<_>>()?;
            let (held, commits): (Vec<_>, Vec<_>) = told.into_iter().unzip();
            let placement = Placement::new(&around.plan().blocks, held.len() as u32);
            let Restore { id, moves, .. } = match Restore::choose(&held, placement) {
                Ok(restore) => restore,
                Err(seat) => return Some(Err(seat)),
            };
            let awaited = Some(self.start(id, &moves, around));
            self.exchange = Some(Exchange { id, awaited, not_before: 0 });
            self.restoring = Some((id, commits.into_iter().flatten().collect()));
            while self.go_on(around) {}
        }
        let (id, commits) = self.restoring.take_if(|_| self.exchange.is_none())?;
        let own =
            self.shelf.parts().filter(|(_, it)| it.seat == self.seat && (mixes || it.id == id));
        let (slot, _) = own.max_by_key(|(_, part)| part.id).expect("its part has come");
        around.worker.go_back(commits, id.step).expect("it is not halted");
        Some(Ok(around.memory[&(self.seat, slot)].1.clone()))
    }
}
