//! The slots of memory that one seat has: what each holds, and which may be written next.

use super::{Level, Part, SnapshotId};
use crate::{Epoch, Seat, Sums, Tally};

/// The most slots of one seat, and so twice the most copies that it keeps, and two.
pub const MAX_SLOTS: usize = 66;

/// No name that a script gives to a mean begins so.
const PREFIX: &str = "\0snapshot ";

pub fn is_about_snapshots(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// What a voter asks for. Nothing is due until all say so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    pub snapshot_is_due: bool,
    pub copy_is_due: bool,
    /// The most that it has room for.
    pub level: Level,
}

/// What a vote has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Agreed {
    /// The newest snapshot of which every seat has its part.
    pub whole: Option<SnapshotId>,
    /// The newest of which every part also has its copy.
    pub copied: Option<SnapshotId>,
    /// For the next step boundary.
    pub wishes: Wishes,
}

impl Agreed {
    pub fn of(tally: &Tally) -> Self {
        let ours =
            tally.sums.iter().filter_map(|(name, (_, n))| Some((name.strip_prefix(PREFIX)?, *n)));
        let ours: Vec<(&str, u64)> = ours.collect();
        let count = |key: &str| ours.iter().find(|it| it.0 == key).map_or(0, |it| it.1);
        let of_level = |level: Level| count(&format!("{level:?}"));
        let voters: u64 = Level::ALL.map(of_level).into_iter().fold(0, u64::saturating_add);
        let by_all = || ours.iter().filter(|it| it.1 == voters).map(|it| it.0);
        let newest = |kind| by_all().filter_map(|key| parse(key.strip_prefix(kind)?)).max();
        let level = Level::ALL.into_iter().find(|&level| of_level(level) > 0).unwrap_or_default();
        let snapshot_is_due = level > Level::Off && count("due") == voters;
        let copy_is_due = snapshot_is_due && level == Level::Copied && count("copy due") == voters;
        Self {
            whole: newest("whole "),
            copied: newest("copied "),
            wishes: Wishes { snapshot_is_due, copy_is_due, level },
        }
    }

    /// The one that still stands on every seat's own node, however far each has gone on since.
    /// A copy that is due takes the place of the newest.
    pub fn on_own_nodes(self) -> Option<SnapshotId> {
        if self.wishes.copy_is_due { self.copied } else { self.whole }
    }
}

fn key(kind: &str, SnapshotId { epoch, commit, step }: SnapshotId) -> String {
    format!("{kind} {epoch} {commit} {step}")
}

fn parse(numbers: &str) -> Option<SnapshotId> {
    let mut numbers = numbers.split(' ').map(|number| number.parse().ok());
    Some(SnapshotId {
        epoch: Epoch(numbers.next()??),
        commit: numbers.next()??,
        step: numbers.next()??,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    Empty,
    Filling,
    Whole(Part),
}

#[derive(Clone, Debug)]
pub struct Shelf {
    seat: Seat,
    guests: Vec<Seat>,
    slots: Vec<Slot>,
}

impl Shelf {
    /// `guests` are the seats whose copies it keeps.
    pub fn new(seat: Seat, guests: Vec<Seat>, among_nodes: bool) -> Self {
        let level = if among_nodes { Level::Copied } else { Level::Local };
        Self { seat, slots: vec![Slot::Empty; Self::slots_for(level, guests.len())], guests }
    }

    /// A new snapshot needs a slot beside the newest whole one. Among nodes, the newest that was
    /// copied stays too, and the next takes its place only once that is on all of them.
    pub fn slots_for(level: Level, guests: usize) -> usize {
        match level {
            Level::Off => 0,
            Level::Local => 2,
            Level::Copied => (2 + 2 * guests).max(3),
        }
    }

    pub fn guests(&self) -> &[Seat] {
        &self.guests
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    pub fn parts(&self) -> impl Iterator<Item = (usize, Part)> {
        let whole = |slot: &Slot| if let Slot::Whole(part) = slot { Some(*part) } else { None };
        self.slots.iter().enumerate().filter_map(move |(at, slot)| Some((at, whole(slot)?)))
    }

    pub fn find(&self, wanted: Part) -> Option<usize> {
        self.parts().find(|(_, part)| *part == wanted).map(|(at, _)| at)
    }

    /// With none, the slot holds nothing of use.
    pub fn set(&mut self, at: usize, part: Option<Part>) {
        if let Some(slot) = self.slots.get_mut(at) {
            *slot = part.map_or(Slot::Empty, Slot::Whole);
        }
    }

    /// A slot for the seat's next snapshot.
    pub fn claim(&mut self, agreed: Agreed) -> Option<usize> {
        // The copies of a snapshot that a fault has kept from reaching all holders are of no use.
        let own = agreed.whole.map(|id| Part { seat: self.seat, id });
        self.claim_but(|part| Some(part) == own || Some(part.id) == agreed.copied)
    }

    /// A slot for a part of `id` from another seat, once every part of that is known to exist.
    /// Only a restore that needs all slots gives up the newest that was copied.
    pub fn claim_to_receive(&mut self, agreed: Agreed, id: SnapshotId) -> Option<usize> {
        (self.claim_but(|part| part.id == id || Some(part.id) == agreed.copied))
            .or_else(|| self.claim_but(|part| part.id == id))
    }

    /// One that is in use comes first, so that no more of them take memory than must.
    fn claim_but(&mut self, is_kept: impl Fn(Part) -> bool) -> Option<usize> {
        let spent = self.parts().filter(|(_, part)| !is_kept(*part));
        let oldest = spent.min_by_key(|(_, part)| part.id).map(|(at, _)| at);
        let at = oldest.or_else(|| self.slots.iter().position(|slot| *slot == Slot::Empty))?;
        self.slots[at] = Slot::Filling;
        Some(at)
    }

    /// Empties the slots that a lower level has no use for, and gives all that are empty.
    pub fn trim(&mut self, agreed: Agreed) -> Vec<usize> {
        let kept = agreed.whole.filter(|_| agreed.wishes.level > Level::Off);
        let kept = kept.and_then(|id| self.find(Part { seat: self.seat, id }));
        let others: Vec<usize> = (0..self.slots.len()).filter(|&at| Some(at) != kept).collect();
        others.iter().for_each(|&at| self.set(at, None));
        others
    }

    /// Its part of a ballot.
    pub fn news(&self, wishes: Wishes) -> Sums {
        let own = || self.parts().filter(|(_, it)| it.seat == self.seat).map(|(_, it)| it.id);
        let has_copies = |&id: &SnapshotId| {
            wishes.level == Level::Copied
                && self.guests.iter().all(|&seat| self.find(Part { seat, id }).is_some())
        };
        let keys = (own().map(|id| key("whole", id)))
            .chain(own().filter(has_copies).map(|id| key("copied", id)))
            .chain(wishes.snapshot_is_due.then(|| "due".into()))
            .chain(wishes.copy_is_due.then(|| "copy due".into()))
            .chain([format!("{:?}", wishes.level)]);
        keys.map(|key| (format!("{PREFIX}{key}"), (0.0, 1))).collect()
    }
}
