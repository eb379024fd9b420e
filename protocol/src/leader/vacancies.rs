//! Which empty seats get a joiner now, later, or no more.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Seat, Time};

#[derive(Debug, Default)]
pub(super) struct Vacancies {
    given_up: BTreeSet<Seat>,
    /// The same, as the runners were last told.
    told: BTreeSet<Seat>,
    /// Seats that the present `reknit scale` has asked joiners for.
    asked_for: BTreeSet<Seat>,
    /// Seats that get their next joiner after a back-off, and when.
    resting: BTreeMap<Seat, Time>,
}

impl Vacancies {
    pub(super) fn give_up(&mut self, seats: impl IntoIterator<Item = Seat>) {
        self.given_up.extend(seats);
    }

    pub(super) fn is_given_up(&self, seat: Seat) -> bool {
        self.given_up.contains(&seat)
    }

    pub(super) fn try_again(&mut self, seat: Seat) {
        self.given_up.remove(&seat);
    }

    pub(super) fn try_all_again(&mut self) {
        self.given_up.clear();
    }

    /// The seats that are given up, if the runners have yet to hear of a change.
    pub(super) fn take_change(&mut self) -> Option<Vec<Seat>> {
        (self.told != self.given_up).then(|| {
            self.told.clone_from(&self.given_up);
            self.told.iter().copied().collect()
        })
    }

    /// An operator's request gives a seat one more round of tries. False once that has failed.
    pub(super) fn ask_for(&mut self, seat: Seat) -> bool {
        if self.asked_for.insert(seat) {
            self.try_again(seat);
        }
        !self.is_given_up(seat)
    }

    pub(super) fn end_request(&mut self) {
        self.asked_for.clear();
    }

    pub(super) fn rest(&mut self, seat: Seat, until: Time) {
        self.resting.entry(seat).or_insert(until);
    }

    pub(super) fn is_resting(&self, seat: Seat) -> bool {
        self.resting.contains_key(&seat)
    }

    /// When the next back-off ends.
    pub(super) fn deadline(&self) -> Option<Time> {
        self.resting.values().copied().min()
    }

    pub(super) fn take_rested(&mut self, now: Time) -> Vec<Seat> {
        self.resting.extract_if(.., |_, due| *due <= now).map(|(seat, _)| seat).collect()
    }
}
