//! The job at full size: its seats and their replicas.

use reknit_protocol::{Holder, Seat, Start};

/// Each run of `replica_size` seats is a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    seats: u32,
    replica_size: u32,
}

impl Layout {
    pub(crate) fn of(start: Start) -> Self {
        Self { seats: start.seats, replica_size: (start.seats / start.replicas.max(1)).max(1) }
    }

    /// A seat's place within its replica. Seats in the same position hold the same state.
    pub(crate) fn position(self, seat: Seat) -> u32 {
        seat.0 % self.replica_size
    }

    /// The replicas whose every seat is held, as runs of `holders`, which are in seat order.
    pub(crate) fn whole_replicas(self, holders: &[Holder]) -> impl Iterator<Item = &[Holder]> {
        let replica = move |holder: &Holder| holder.seat.0 / self.replica_size;
        let runs = holders.chunk_by(move |a, b| replica(a) == replica(b) && a.seat < b.seat);
        runs.filter(move |run| {
            run.len() == self.replica_size as usize && run[0].seat.0 < self.seats
        })
    }

    /// The first seat whose state none of `copies` has.
    pub(crate) fn lost_state<'a>(self, copies: impl Iterator<Item = &'a Holder>) -> Option<Seat> {
        let mut has = vec![false; self.replica_size as usize];
        copies.for_each(|holder| has[self.position(holder.seat) as usize] = true);
        has.iter().position(|has| !has).map(|position| Seat(position as u32))
    }
}
