//! Chooses the snapshot to go back to, from the parts that each seat's node has.

use super::{Level, Part, Placement, SnapshotId};
use crate::Seat;

/// A part that one member sends to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub part: Seat,
    pub from: Seat,
    pub to: Seat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restore {
    pub id: SnapshotId,
    pub level: Level,
    /// After these, every seat has its part, and the job outlives the loss of another node.
    pub moves: Vec<Move>,
}

impl Restore {
    /// The newest of which every part exists. `held` is by seat. Fails with a seat whose part is
    /// missing from the oldest, which is the one that was to be safe.
    pub fn choose(held: &[Vec<Part>], placement: Placement<'_>) -> Result<Self, Seat> {
        let seats = || (0..held.len() as u32).map(Seat);
        let has = |holder: Seat, seat, id| {
            held.get(holder.0 as usize).is_some_and(|parts| parts.contains(&Part { seat, id }))
        };
        let has_copy = |seat, id| placement.holder_of(seat).is_some_and(|it| has(it, seat, id));
        let missing = |id| seats().find(|&seat| !has(seat, seat, id) && !has_copy(seat, id));

        let mut ids: Vec<SnapshotId> = held.iter().flatten().map(|part| part.id).collect();
        ids.sort_unstable();
        ids.dedup();
        let Some(&id) = ids.iter().rfind(|&&id| missing(id).is_none()) else {
            let has_none = |&seat: &Seat| !held.iter().flatten().any(|part| part.seat == seat);
            return Err(seats()
                .find(has_none)
                .or_else(|| missing(*ids.first()?))
                .unwrap_or_default());
        };
        let is_a_copy = |(seat, parts): (Seat, &Vec<Part>)| parts.iter().any(|it| it.seat != seat);
        let level = if seats().zip(held).any(is_a_copy) { Level::Copied } else { Level::Local };
        let is_safe = |&id: &SnapshotId| seats().all(|it| has(it, it, id) && has_copy(it, id));
        let needs_copies = level == Level::Copied && !ids.iter().any(is_safe);
        let moves = seats().filter_map(|part| {
            let holder = placement.holder_of(part)?;
            match (has(part, part, id), has_copy(part, id)) {
                (false, _) => Some(Move { part, from: holder, to: part }),
                (true, false) if needs_copies => Some(Move { part, from: part, to: holder }),
                _ => None,
            }
        });
        Ok(Self { id, level, moves: moves.collect() })
    }
}
