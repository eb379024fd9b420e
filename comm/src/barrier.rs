//! The barrier of a channel. It knows its memory only as words, so that loom can check it.

use std::time::Duration;

use crate::{Clock, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Lingers,
    /// For rounds that take far longer than a wake-up, in which another thread can use the core.
    Sleeps,
}

#[derive(Clone, Copy)]
pub(crate) enum Word {
    /// How many barriers a rank has reached.
    Reached(usize),
    /// The futex word: it changes whenever sleepers should look again.
    Rings,
    Sleepers,
    // These two are a process's own: a frozen peer that wakes cannot touch them.
    Aborted,
    Departed(usize),
}

/// One rank's view. Every access to a word is sequentially consistent.
pub(crate) trait Barrier {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn timeout(&self) -> Duration;
    fn get(&self, word: Word) -> u64;
    /// It may wrap around.
    fn add(&self, word: Word, amount: i32);
    /// Looks for a short while with no sleep, and gives whether `is_done` came to hold.
    fn linger(&self, is_done: impl Fn() -> bool) -> bool;
    /// Unless `Rings` has changed from `rings`. It may end early.
    fn sleep(&self, rings: u64, most: Duration);
    fn wake(&self);

    /// Ends every wait of this process, now and from now on.
    fn abort(&self) {
        self.add(Word::Aborted, 1);
        self.ring();
    }

    /// Ends every wait for `rank`.
    fn depart(&self, rank: usize) {
        if rank < self.size() {
            self.add(Word::Departed(rank), 1);
            self.ring();
        }
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.get(Word::Aborted) > 0 { Err(Error::Aborted) } else { Ok(()) }
    }

    fn round(&self) -> u64 {
        self.get(Word::Reached(self.rank()))
    }

    /// Which of all slots is `rank`'s, for the round that was `age` rounds ago.
    fn slot_of(&self, rank: usize, age: u64) -> usize {
        rank * 2 + (self.round().wrapping_sub(age) % 2) as usize
    }

    /// Ends the round, and waits until every rank has.
    fn barrier(&self) -> Result<(), Error> {
        self.barrier_that(Wait::Lingers)
    }

    fn barrier_that(&self, wait: Wait) -> Result<(), Error> {
        self.check_open()?;
        let goal = self.round() + 1;
        self.add(Word::Reached(self.rank()), 1);
        let is_missing = |&rank: &usize| self.get(Word::Reached(rank)) < goal;
        let missing = || (0..self.size()).filter(is_missing);
        let all_are_here = || missing().next().is_none();
        // Of the ranks that arrive together, at least one sees all the others, and wakes them.
        if all_are_here() {
            if self.get(Word::Sleepers) > 0 {
                self.ring();
            }
            return Ok(());
        }
        if wait == Wait::Lingers && self.linger(all_are_here) {
            return Ok(());
        }
        self.add(Word::Sleepers, 1);
        let mut clock = Clock::default();
        let result = loop {
            let rings = self.get(Word::Rings);
            // In this order: a rank that arrived and then left is not missing.
            let gone = |rank: &usize| self.get(Word::Departed(*rank)) > 0 && is_missing(rank);
            if all_are_here() {
                break Ok(());
            } else if let Err(error) = self.check_open() {
                break Err(error);
            } else if let Some(rank) = (0..self.size()).find(gone) {
                break Err(Error::Departed { rank });
            }
            let left = clock.nap(self.timeout());
            if left.is_zero() {
                break Err(Error::Timeout { missing: missing().collect(), waited: self.timeout() });
            }
            self.sleep(rings, left);
        };
        self.add(Word::Sleepers, -1);
        result
    }

    fn ring(&self) {
        self.add(Word::Rings, 1);
        self.wake();
    }
}

#[cfg(test)]
mod model;
