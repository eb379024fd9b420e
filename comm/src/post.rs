//! Sends and receives between two ranks of a group, matched by tag, on a thread of their own.
//!
//! A sender first offers its message. The bytes follow only once a receive has accepted them, so no
//! socket ever holds what its reader has no room for, and messages may be taken in any order.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::line::{Frame, Heard, Line, Step};
use crate::{Clock, DType, Error, Pending, Span};

/// The most sends and receives of one rank that may be unfinished in a group.
const MAX_OPEN: usize = 65_536;

/// One side of a send and its receive.
#[derive(Debug)]
pub struct Message {
    pub data: Span,
    pub dtype: DType,
    pub tag: i64,
    /// None for a receive from any rank.
    pub peer: Option<usize>,
}

#[derive(Debug)]
struct Open {
    message: Message,
    pending: Pending,
    since: Duration,
}

#[derive(Debug, Default)]
struct PostState {
    /// A rank's line to itself has two ends: the second has the number `usize::MAX`.
    lines: BTreeMap<usize, Line>,
    sends: BTreeMap<u64, Open>,
    /// In the order in which they were posted, and in which they came.
    receives: VecDeque<Open>,
    offers: VecDeque<(usize, Frame)>,
    /// Receives whose bytes are on their way, by line and the sender's number for them.
    accepted: BTreeMap<(usize, u64), Open>,
    departed: Vec<usize>,
    numbered: u64,
    clock: Clock,
    failure: Option<Error>,
}

const LOOPBACK: usize = usize::MAX;

#[derive(Debug)]
struct Shared {
    rank: usize,
    timeout: Duration,
    bell: OwnedFd,
    state: Mutex<PostState>,
}

#[derive(Debug)]
pub struct Post(Arc<Shared>);

impl Post {
    /// `timeout` bounds how long a send or a receive may stay unfinished.
    pub fn open(rank: usize, timeout: Duration) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (mine, theirs) = std::os::unix::net::UnixStream::pair()?;
        let lines = [(rank, Line::new(mine.into())), (LOOPBACK, Line::new(theirs.into()))].into();
        let state = Mutex::new(PostState { lines, ..PostState::default() });
        let shared = Arc::new(Shared { rank, timeout, bell, state });
        let served = Arc::clone(&shared);
        std::thread::Builder::new().name("reknit-post".into()).spawn(move || served.serve())?;
        Ok(Self(shared))
    }

    pub fn is_connected(&self, peer: usize) -> bool {
        self.0.state().lines.contains_key(&peer)
    }

    /// `socket` leads to the same group's post on `peer`.
    pub fn connect(&self, peer: usize, socket: OwnedFd) {
        self.0.with(|state| {
            state.lines.entry(peer).or_insert_with(|| Line::new(socket));
        });
    }

    pub fn send(&self, message: Message) -> Result<Pending, Error> {
        self.0.with(|state| {
            let (open, number) = (state.admit(message)?, state.numbered);
            let line = open.message.peer.and_then(|peer| state.lines.get_mut(&peer));
            let line = line.ok_or_else(|| Error::Invalid("a send needs a peer".into()))?;
            line.write(Frame::of(Step::Offer, number, &open.message), None);
            state.numbered += 1;
            Ok(state.sends.entry(number).or_insert(open).pending.clone())
        })
    }

    pub fn receive(&self, message: Message) -> Result<Pending, Error> {
        self.0.with(|state| {
            let open = state.admit(message)?;
            let pending = open.pending.clone();
            state.receives.push_back(open);
            Ok(pending)
        })
    }

    /// Makes every send and receive of this rank fail, from any thread.
    pub fn abort(&self) {
        self.0.with(|state| state.fail(&Error::Aborted));
    }

    /// Makes those fail that `rank` has not finished its part of.
    pub fn depart(&self, rank: usize) {
        self.0.with(|state| {
            if !state.departed.contains(&rank) {
                state.departed.push(rank);
            }
        });
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, PostState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Works on the shared state, and has the thread look at it again.
    fn with<T>(&self, work: impl FnOnce(&mut PostState) -> T) -> T {
        let result = work(&mut self.state());
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        result
    }

    /// Spans are touched only under the lock, so none is in use once `fail` has returned.
    fn serve(&self) {
        loop {
            let mut state = self.state();
            let outcome = state.advance(self.rank).and_then(|()| state.time_left(self.timeout));
            let left = outcome.inspect_err(|error| state.fail(error));
            let (Ok(left), None) = (left, &state.failure) else { return };
            let wanted: Vec<_> = state.lines.values().filter_map(Line::interest).collect();
            drop(state);
            let mut waits: Vec<_> = wanted.iter().map(|(fd, on)| PollFd::new(fd, *on)).collect();
            waits.push(PollFd::new(&self.bell, PollFlags::IN));
            // A wait that ends for any reason leads to another look.
            let _ = poll(&mut waits, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }
}

impl PostState {
    fn open(&self) -> impl Iterator<Item = &Open> {
        self.sends.values().chain(&self.receives).chain(self.accepted.values())
    }

    fn admit(&mut self, message: Message) -> Result<Open, Error> {
        if self.sends.len() + self.receives.len() >= MAX_OPEN {
            return Err(Error::Invalid(format!(
                "{MAX_OPEN} sends and receives are unfinished; wait for some of them first"
            )));
        }
        let open = Open { message, pending: Pending::default(), since: self.clock.now() };
        self.failure.clone().map_or(Ok(open), Err)
    }

    fn fail(&mut self, error: &Error) {
        let error = self.failure.get_or_insert_with(|| error.clone()).clone();
        self.open().for_each(|open| open.pending.end(Err(error.clone())));
        // The lines stay open: to a peer, a closed one would look like this rank's exit.
        self.lines.values_mut().for_each(Line::forget);
        (self.sends, self.receives, self.accepted) = Default::default();
    }

    fn time_left(&mut self, timeout: Duration) -> Result<Option<Duration>, Error> {
        let Some(oldest) = self.open().min_by_key(|open| open.since) else { return Ok(None) };
        let missing = oldest.message.peer.into_iter().collect();
        let left = self.clock.nap(oldest.since.saturating_add(timeout));
        if left.is_zero() {
            Err(Error::Timeout { missing, waited: timeout })
        } else {
            Ok(Some(left))
        }
    }

    /// Moves what can be moved without waiting.
    fn advance(&mut self, me: usize) -> Result<(), Error> {
        if self.failure.is_some() {
            return Ok(());
        }
        for peer in self.lines.keys().copied().collect::<Vec<_>>() {
            while let Some(heard) = self.lines.get_mut(&peer).and_then(Line::read) {
                self.hear(me, peer, heard)?;
            }
        }
        self.match_offers(me);
        for line in self.lines.values_mut() {
            for sent in line.flush().iter().filter_map(|number| self.sends.remove(number)) {
                sent.pending.end(Ok(me));
            }
        }
        // A closed line is waited on as a silent one is. Only the leader says who is lost.
        let is_gone = |peer: &usize| {
            self.departed.contains(peer) && self.lines.get(peer).is_some_and(Line::is_spent)
        };
        let gone = self.open().filter_map(|open| open.message.peer).find(is_gone);
        gone.map_or(Ok(()), |rank| Err(Error::Departed { rank }))
    }

    fn hear(&mut self, me: usize, peer: usize, heard: Heard) -> Result<(), Error> {
        let rank = if peer == LOOPBACK { me } else { peer };
        let senseless = || Error::Invalid(format!("rank {rank} sent what is no message"));
        let line = self.lines.get_mut(&peer).ok_or_else(senseless)?;
        match heard {
            Heard::Nonsense => return Err(senseless()),
            Heard::Frame(frame @ Frame { step: Step::Offer, .. }) => {
                if self.offers.len() >= MAX_OPEN * 16 {
                    return Err(senseless());
                }
                self.offers.push_back((peer, frame));
            }
            Heard::Frame(frame @ Frame { step: Step::Answer, number, .. }) => {
                let message = &self.sends.get(&number).ok_or_else(senseless)?.message;
                let mine = Frame::of(Step::Bytes, number, message);
                if mine.fits(frame) {
                    line.write(mine, Some(message.data));
                } else if let Some(open) = self.sends.remove(&number) {
                    open.pending.end(Err(misfit((me, mine), (rank, frame))));
                }
            }
            Heard::Frame(Frame { step: Step::Bytes, number, .. }) => {
                line.expect(
                    self.accepted.get(&(peer, number)).ok_or_else(senseless)?.message.data,
                    number,
                );
            }
            Heard::Bytes(number) => {
                self.accepted.remove(&(peer, number)).ok_or_else(senseless)?.pending.end(Ok(rank));
            }
        }
        Ok(())
    }

    fn match_offers(&mut self, me: usize) {
        let Self { offers, receives, lines, accepted, .. } = self;
        offers.retain(|&(peer, offer)| {
            let rank = if peer == LOOPBACK { me } else { peer };
            let wants = |Open { message, .. }: &Open| {
                message.tag == offer.tag && message.peer.is_none_or(|wanted| wanted == rank)
            };
            let open = receives.iter().position(wants).and_then(|at| receives.remove(at));
            let (Some(mut open), Some(line)) = (open, lines.get_mut(&peer)) else { return true };
            let answer = Frame::of(Step::Answer, offer.number, &open.message);
            line.write(answer, None);
            if answer.fits(offer) {
                open.message.peer = Some(rank);
                accepted.insert((peer, offer.number), open);
            } else {
                open.pending.end(Err(misfit((rank, offer), (me, answer))));
            }
            false
        });
    }
}

fn misfit((sender, sent): (usize, Frame), (receiver, expected): (usize, Frame)) -> Error {
    Error::Invalid(format!(
        "ranks disagree: rank {sender} sends {sent} with tag {}, but rank {receiver} receives {expected}",
        sent.tag
    ))
}
