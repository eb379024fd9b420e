//! Workers that have ended, of which every node must hear. At a job's end all do so at once, so
//! the nodes hear of many in one order.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Seat, Time};

/// After an order to all nodes, the next waits this long for each of them.
const PAUSE_FOR_A_NODE: Duration = Duration::from_micros(100);

#[derive(Debug, Default)]
pub(super) struct Departures {
    untold: BTreeSet<Seat>,
    not_before: Time,
}

impl Departures {
    pub(super) fn add(&mut self, seat: Seat) {
        self.untold.insert(seat);
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.untold.first().map(|_| self.not_before)
    }

    pub(super) fn take_due(
        &mut self,
        nodes: usize,
        now: Time,
    ) -> Option<Vec<RangeInclusive<Seat>>> {
        self.deadline().filter(|due| *due <= now)?;
        self.not_before = now + PAUSE_FOR_A_NODE * nodes as u32;
        let seats = Vec::from_iter(std::mem::take(&mut self.untold));
        Some(seats.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| run[0]..=run[run.len() - 1]).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_is_told_at_once_and_the_rest_together() {
        let (mut departures, now) = (Departures::default(), Duration::from_secs(5));
        departures.add(Seat(7));
        assert_eq!(departures.take_due(10_000, now), Some(vec![Seat(7)..=Seat(7)]));
        (0..80_000).rev().filter(|seat| *seat != 7).for_each(|seat| departures.add(Seat(seat)));
        assert_eq!(departures.take_due(10_000, now), None);
        let due = departures.deadline().unwrap();
        assert_eq!(due, now + Duration::from_secs(1));
        let rest = vec![Seat(0)..=Seat(6), Seat(8)..=Seat(79_999)];
        assert_eq!((departures.take_due(10_000, due), departures.deadline()), (Some(rest), None));
    }
}
