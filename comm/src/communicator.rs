//! One rank's end of a group: runs its collectives in the order given, in the background or not.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crate::channel::Channel;
use crate::{Error, Kind, MAX_BALLOT, Operation, collectives};

/// A collective that was started in the background. Its spans are in use until it is done.
#[derive(Clone, Debug, Default)]
pub struct Pending(Arc<OnceLock<Result<(), Error>>>);

impl Pending {
    pub fn is_done(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.0.wait().clone()
    }
}

#[derive(Debug, Default)]
struct Queue {
    waiting: VecDeque<(Operation, Pending)>,
    /// Some thread is using the channel.
    busy: bool,
    has_thread: bool,
    closed: bool,
}

#[derive(Debug)]
struct Shared {
    channel: Channel,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Debug)]
pub struct Communicator(Arc<Shared>);

impl Communicator {
    /// `memory` comes from [`crate::create_memory`]. `timeout` bounds each wait for a peer.
    pub fn open(
        memory: impl AsFd,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> io::Result<Self> {
        let channel = Channel::open(memory, rank, size, timeout)?;
        Ok(Self(Arc::new(Shared { channel, queue: Mutex::default(), changed: Condvar::new() })))
    }

    /// Runs a collective on this thread, after those that were started before it.
    pub fn run(&self, operation: &Operation) -> Result<(), Error> {
        self.check(operation)?;
        self.0.in_turn(|channel| collectives::run(channel, operation))
    }

    /// Starts a collective on the communicator's own thread.
    pub fn start(&self, operation: Operation) -> Result<Pending, Error> {
        self.check(&operation)?;
        let mut queue = self.0.queue();
        if !queue.has_thread {
            let shared = Arc::clone(&self.0);
            std::thread::Builder::new()
                .name("reknit-comm".into())
                .spawn(move || shared.serve())
                .map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
            queue.has_thread = true;
        }
        let pending = Pending::default();
        queue.waiting.push_back((operation, pending.clone()));
        drop(queue);
        self.0.changed.notify_all();
        Ok(pending)
    }

    /// Gives every rank's ballot, in rank order, once all have cast one of the same kind.
    pub fn vote(&self, kind: Kind, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        if ballot.len() > MAX_BALLOT {
            let len = ballot.len();
            return Err(Error::Invalid(format!(
                "a vote carries {MAX_BALLOT} bytes at most, not {len}"
            )));
        }
        self.0.in_turn(|channel| collectives::vote(channel, kind, ballot))
    }

    /// Makes every collective of this rank fail, from any thread. It needs nothing from a peer.
    pub fn abort(&self) {
        self.0.channel.abort();
    }

    /// Makes every collective fail that `rank` has not finished its part of.
    pub fn depart(&self, rank: usize) {
        self.0.channel.depart(rank);
    }

    fn check(&self, operation: &Operation) -> Result<(), Error> {
        operation.check(self.0.channel.rank, self.0.channel.size).map_err(Error::Invalid)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.0.queue().closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until(&self, ready: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let waited = self.changed.wait_while(self.queue(), |queue| !ready(queue));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    fn occupy<T>(&self, mut queue: MutexGuard<'_, Queue>, work: impl FnOnce(&Channel) -> T) -> T {
        queue.busy = true;
        drop(queue);
        let result = work(&self.channel);
        self.queue().busy = false;
        self.changed.notify_all();
        result
    }

    fn in_turn<T>(&self, work: impl FnOnce(&Channel) -> T) -> T {
        self.occupy(self.wait_until(|queue| !queue.busy && queue.waiting.is_empty()), work)
    }

    fn serve(&self) {
        loop {
            let mut queue = self.wait_until(|q| !q.busy && (q.closed || !q.waiting.is_empty()));
            let Some((operation, pending)) = queue.waiting.pop_front() else { return };
            let result = self.occupy(queue, |channel| collectives::run(channel, &operation));
            pending.0.get_or_init(|| result);
        }
    }
}
