//! Channels that keep order but not pace, and that a partition or a pause holds up.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use reknit_protocol::{
    FromAgent, Ledger, LinkId, Revision, Time, ToWorker, WorkerId, agent, runner,
};

/// A node by its index, or the store.
pub(crate) type Host = usize;
pub(crate) const STORE: Host = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// One direction of a connection between agents, by the receiver's number for it.
    Peer(LinkId),
    Store,
    ToAgent,
    ToRunner,
    /// An exit is seen on a pidfd, and may overtake what the worker wrote to its socket.
    Exit(WorkerId),
    FromWorker(WorkerId),
    ToWorker(WorkerId),
    Move(WorkerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Channel {
    pub(crate) from: Host,
    pub(crate) to: Host,
    pub(crate) lane: Lane,
}

#[derive(Debug)]
pub(crate) enum Message {
    /// The instances of the agents at both ends, and the dialler's number for the link.
    Dial {
        from: u32,
        to: u32,
        link: LinkId,
    },
    /// For the agent of this instance.
    Agent(u32, agent::Input),
    Write {
        instance: u32,
        expected: Option<Revision>,
        ledger: Ledger,
    },
    Read {
        instance: u32,
    },
    Doubt,
    FromAgent(FromAgent),
    Runner(runner::Input),
    Worker(WorkerId, ToWorker),
    /// A script gets to run.
    Move(WorkerId),
}

#[derive(Default)]
pub(crate) struct Network {
    channels: BTreeMap<Channel, VecDeque<(Time, Message)>>,
    /// Each as (from, to).
    pub(crate) blocked: BTreeSet<(Host, Host)>,
    pub(crate) paused: BTreeSet<Host>,
}

impl Network {
    pub(crate) fn send(
        &mut self,
        channel: Channel,
        message: Message,
        now: Time,
        rng: &mut fastrand::Rng,
    ) {
        // Most take a moment, and a few take long enough for much else to happen.
        let most = if rng.u8(..32) == 0 { 300_000 } else { 3_000 };
        let due = now + Duration::from_micros(rng.u64(..most));
        self.channels.entry(channel).or_default().push_back((due, message));
    }

    pub(crate) fn is_idle(&self, channel: Channel) -> bool {
        !self.channels.contains_key(&channel)
    }

    pub(crate) fn connects(&self, from: Host, to: Host) -> bool {
        !self.blocked.contains(&(from, to))
    }

    /// The channel whose message comes first, of those that can be delivered.
    pub(crate) fn next(&self) -> Option<(Time, Channel)> {
        let is_open = |c: &Channel| !self.paused.contains(&c.to) && self.connects(c.from, c.to);
        let open = self.channels.iter().filter(|(channel, _)| is_open(channel));
        open.map(|(channel, queue)| (queue[0].0, *channel)).min()
    }

    pub(crate) fn take(&mut self, channel: Channel) -> Message {
        let queue = self.channels.get_mut(&channel).expect("it came from `next`");
        let (_, message) = queue.pop_front().expect("empty channels are removed");
        if queue.is_empty() {
            self.channels.remove(&channel);
        }
        message
    }

    /// Loses the newest messages of each such channel, as many as `keep` leaves.
    pub(crate) fn cut(
        &mut self,
        is_hit: impl Fn(&Channel) -> bool,
        mut keep: impl FnMut(usize) -> usize,
    ) {
        self.channels.retain(|channel, queue| {
            if is_hit(channel) {
                queue.truncate(keep(queue.len()));
            }
            !queue.is_empty()
        });
    }
}
