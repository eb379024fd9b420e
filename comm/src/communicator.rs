//! One rank's end of a group: runs its collectives in the order given, in the background or not.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crate::barrier::Barrier;
use crate::bridge::Bridge;
use crate::channel::Channel;
use crate::opening::{Fold, malformed};
use crate::{Dial, Error, Kind, MAX_BALLOT, Operation, Signature, Topology, collectives};

/// How much longer than its gateway a rank waits, so that the gateway's error, which names the
/// ranks that are really missing, comes first.
const GATEWAY_FIRST: Duration = Duration::from_secs(5);

/// A call that was started in the background. Its spans are in use until it is done.
#[derive(Clone, Debug, Default)]
pub struct Pending(Arc<OnceLock<Result<usize, Error>>>);

impl Pending {
    pub fn is_done(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.source().map(drop)
    }

    /// Waits, and for a receive gives the rank that has sent.
    pub fn source(&self) -> Result<usize, Error> {
        self.0.wait().clone()
    }

    pub(crate) fn end(&self, result: Result<usize, Error>) {
        self.0.get_or_init(|| result);
    }
}

#[derive(Debug, Default)]
struct Queue {
    waiting: VecDeque<(Operation, u64, Pending)>,
    /// Some thread is using the channel.
    busy: bool,
    /// How many threads wait for their turn. Waking even nobody costs a system call.
    in_line: usize,
    has_thread: bool,
    closed: bool,
}

#[derive(Debug)]
struct Shared {
    channel: Channel,
    topology: Topology,
    /// None where the group is on one node.
    bridge: Option<Bridge>,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Counts the calls, also those that are refused here and never reach a peer.
    calls: AtomicU64,
}

#[derive(Debug)]
pub struct Communicator(Arc<Shared>);

impl Communicator {
    /// `memory` comes from [`crate::create_memory`], for the topology's neighbours, and `sockets`
    /// lead to its peers. `dial` is for other nodes. `timeout` bounds each wait for another rank.
    pub fn open(
        memory: impl AsFd,
        topology: Topology,
        sockets: Vec<OwnedFd>,
        dial: Dial,
        timeout: Duration,
    ) -> io::Result<Self> {
        let rank = topology.local_rank(topology.rank().0).unwrap_or_default();
        let margin =
            if topology.spans_nodes() && rank > 0 { GATEWAY_FIRST } else { Duration::ZERO };
        let channel = Channel::open(
            memory,
            rank,
            topology.neighbours().len(),
            timeout.saturating_add(margin),
        )?;
        let bridge =
            topology.spans_nodes().then(|| Bridge::new(topology.clone(), (sockets, dial), timeout));
        let (bridge, queue, changed) = (bridge.transpose()?, Mutex::default(), Condvar::new());
        Ok(Self(Arc::new(Shared { channel, topology, bridge, queue, changed, calls: 0.into() })))
    }

    /// Runs a collective on this thread, after those that were started before it.
    pub fn run(&self, operation: &Operation) -> Result<(), Error> {
        let number = self.admit(operation)?;
        self.0.in_turn(|| self.0.run(operation, number))
    }

    /// Starts a collective on the communicator's own thread.
    pub fn start(&self, operation: Operation) -> Result<Pending, Error> {
        let number = self.admit(&operation)?;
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
        queue.waiting.push_back((operation, number, pending.clone()));
        drop(queue);
        self.0.changed.notify_all();
        Ok(pending)
    }

    /// Gives every rank's ballot, in rank order, once all have cast one of the same kind.
    pub fn vote(&self, kind: Kind, ballot: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (Shared { channel, bridge, .. }, signature) =
            (&*self.0, self.admit_vote(kind, ballot)?);
        self.0.in_turn(|| match bridge {
            Some(bridge) => bridge.cross(channel, |it| it.vote(signature, ballot)),
            None => collectives::vote(channel, signature, ballot),
        })
    }

    /// The same, but gives only what `fold` makes of the ballots. Across nodes it also gets what it
    /// has made of some of them, so that no message grows with the group.
    pub fn count(&self, kind: Kind, ballot: &[u8], fold: Fold<'_>) -> Result<Vec<u8>, Error> {
        let (Shared { channel, bridge, .. }, signature) =
            (&*self.0, self.admit_vote(kind, ballot)?);
        self.0.in_turn(|| match bridge {
            Some(bridge) => bridge.cross(channel, |it| it.count(signature, ballot, fold)),
            None => fold(&collectives::vote(channel, signature, ballot)?).ok_or_else(malformed),
        })
    }

    fn admit_vote(&self, kind: Kind, ballot: &[u8]) -> Result<Signature, Error> {
        let (most, len) = (MAX_BALLOT, ballot.len());
        if len > most {
            return Err(Error::Invalid(format!("a vote carries {most} bytes at most, not {len}")));
        }
        Ok(Signature::bare(kind).numbered(self.next_number()))
    }

    /// Makes every collective of this rank fail, from any thread. It needs nothing from a peer.
    pub fn abort(&self) {
        self.0.channel.abort();
        self.0.bridge.iter().for_each(Bridge::ring);
    }

    /// Makes every collective fail that `rank` has not finished its part of.
    pub fn depart(&self, rank: usize) {
        match self.0.topology.local_rank(rank) {
            Some(neighbour) => self.0.channel.depart(neighbour),
            None => self.0.bridge.iter().for_each(|bridge| bridge.depart(rank)),
        }
    }

    fn admit(&self, operation: &Operation) -> Result<u64, Error> {
        let ((rank, size), number) = (self.0.topology.rank(), self.next_number());
        operation.check(rank, size).map(|()| number).map_err(Error::Invalid)
    }

    fn next_number(&self) -> u64 {
        self.0.calls.fetch_add(1, Ordering::Relaxed) + 1
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.0.queue().closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn run(&self, operation: &Operation, number: u64) -> Result<(), Error> {
        match &self.bridge {
            Some(bridge) => bridge.cross(&self.channel, |it| it.run(operation, number)),
            None => collectives::run(&self.channel, operation, number),
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until<'a>(
        &self,
        queue: MutexGuard<'a, Queue>,
        ready: impl Fn(&Queue) -> bool,
    ) -> MutexGuard<'a, Queue> {
        let waited = self.changed.wait_while(queue, |queue| !ready(queue));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    fn occupy<T>(&self, mut queue: MutexGuard<'_, Queue>, work: impl FnOnce() -> T) -> T {
        queue.busy = true;
        drop(queue);
        let result = work();
        let mut queue = self.queue();
        queue.busy = false;
        if queue.in_line > 0 || queue.closed || !queue.waiting.is_empty() {
            self.changed.notify_all();
        }
        result
    }

    fn in_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut queue = self.queue();
        queue.in_line += 1;
        let mut queue = self.wait_until(queue, |queue| !queue.busy && queue.waiting.is_empty());
        queue.in_line -= 1;
        self.occupy(queue, work)
    }

    fn serve(&self) {
        loop {
            let mut queue =
                self.wait_until(self.queue(), |q| !q.busy && (q.closed || !q.waiting.is_empty()));
            let Some((operation, number, pending)) = queue.waiting.pop_front() else { return };
            let result = self.occupy(queue, || self.run(&operation, number));
            pending.end(result.map(|()| self.topology.rank));
        }
    }
}
