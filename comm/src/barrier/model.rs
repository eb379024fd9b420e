//! The barrier and the use of slots, in every interleaving with up to two preemptions.
//!
//! loom fails a run in which a slot is read and written at once, or in which all threads sleep. No
//! sleep here times out, so that finds a lost wake-up.

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering::SeqCst;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use super::{Barrier, Word};
use crate::Error;

const HALF_WRITTEN: u64 = u64::MAX;

struct Memory {
    size: usize,
    words: Vec<AtomicU64>,
    slots: Vec<UnsafeCell<u64>>,
    futex: (Mutex<()>, Condvar),
}

#[derive(Clone)]
struct Rank(usize, Arc<Memory>);

impl Rank {
    /// loom models sequential consistency only for fences.
    fn word(&self, word: Word) -> &AtomicU64 {
        fence(SeqCst);
        let (size, own) = (self.size(), 2 + self.0 * (2 + self.size()));
        &self.1.words[match word {
            Word::Rings => 0,
            Word::Sleepers => 1,
            Word::Reached(rank) => 2 + rank * (2 + size),
            Word::Aborted => own + 1,
            Word::Departed(rank) => own + 2 + rank,
        }]
    }

    /// Puts `value` in a slot, and gives what was there.
    #[allow(unsafe_code)]
    fn swap(&self, slot: usize, value: u64) -> u64 {
        // SAFETY: loom runs one thread at a time, and panics where that would have been needed.
        self.1.slots[slot].with_mut(|slot| unsafe { slot.replace(value) })
    }

    #[allow(unsafe_code)]
    fn read(&self, slot: usize) -> u64 {
        // SAFETY: as in `swap`.
        self.1.slots[slot].with(|slot| unsafe { *slot })
    }

    /// Each round is an all-gather of its number.
    fn gather(&self, rounds: u64) -> Result<(), Error> {
        for round in 1..=rounds {
            self.swap(self.slot_of(self.0, 0), round);
            self.barrier()?;
            (0..self.size()).for_each(|rank| assert_eq!(self.read(self.slot_of(rank, 1)), round));
        }
        Ok(())
    }

    fn die_halfway_through(&self, round: u64) {
        self.gather(round - 1).unwrap();
        self.swap(self.slot_of(self.0, 0), HALF_WRITTEN);
    }

    fn of(&self, rank: usize) -> Self {
        Self(rank, Arc::clone(&self.1))
    }
}

impl Barrier for Rank {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1.size
    }

    fn timeout(&self) -> Duration {
        Duration::MAX
    }

    fn get(&self, word: Word) -> u64 {
        self.word(word).load(SeqCst)
    }

    fn add(&self, word: Word, amount: i32) {
        self.word(word).fetch_add(amount as u64, SeqCst);
        fence(SeqCst);
    }

    fn linger(&self, is_done: impl Fn() -> bool) -> bool {
        is_done()
    }

    fn sleep(&self, rings: u64, _: Duration) {
        let held = self.1.futex.0.lock().unwrap();
        if self.get(Word::Rings) == rings {
            drop(self.1.futex.1.wait(held));
        }
    }

    fn wake(&self) {
        let _held = self.1.futex.0.lock().unwrap();
        self.1.futex.1.notify_all();
    }
}

fn check(size: usize, each: fn(Rank)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 10_000);
    model.check(move || {
        #[allow(clippy::arc_with_non_send_sync, reason = "loom's threads share one real one")]
        let memory = Arc::new(Memory {
            size,
            words: (0..2 + size * (2 + size)).map(|_| AtomicU64::new(0)).collect(),
            slots: (0..2 * size).map(|_| UnsafeCell::new(0)).collect(),
            futex: (Mutex::new(()), Condvar::new()),
        });
        let start = |rank| {
            let rank = Rank(rank, Arc::clone(&memory));
            loom::thread::spawn(move || each(rank))
        };
        let others: Vec<_> = (1..size).map(start).collect();
        each(Rank(0, Arc::clone(&memory)));
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn every_rank_reads_each_round_whole_and_none_is_left_asleep() {
    check(2, |rank| rank.gather(3).unwrap());
    check(3, |rank| rank.gather(1).unwrap());
}

#[test]
fn one_of_a_pair_may_write_to_the_slot_that_it_reads() {
    check(2, |rank| {
        for round in 1..=3 {
            let answer = rank.swap(rank.slot_of(rank.0, 0), round);
            assert_eq!(answer, if round > 2 { 100 + round - 2 } else { 0 });
            rank.barrier().unwrap();
            assert_eq!(rank.swap(rank.slot_of(1 - rank.0, 1), 100 + round), round);
        }
    });
}

#[test]
fn what_a_writer_half_wrote_before_it_died_is_never_read() {
    check(2, |rank| match rank.0 {
        0 => assert!(matches!(rank.gather(2), Err(Error::Aborted))),
        _ => {
            rank.die_halfway_through(2);
            rank.of(0).abort();
        }
    });
}

#[test]
fn a_rank_that_has_left_is_missed_only_in_a_round_that_it_did_not_reach() {
    check(2, |rank| match rank.0 {
        0 => {
            rank.gather(1).unwrap();
            assert!(matches!(rank.barrier(), Err(Error::Departed { rank: 1 })));
        }
        _ => {
            rank.die_halfway_through(2);
            rank.of(0).depart(1);
        }
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_sees_a_slot_that_is_written_while_it_is_read() {
    check(2, |rank| {
        rank.barrier().unwrap();
        match rank.0 {
            0 => rank.swap(rank.slot_of(0, 1), 1),
            _ => rank.read(rank.slot_of(0, 1)),
        };
    });
}
