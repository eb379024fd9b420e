//! Who waits for whom. A rank waits for those members of its group that have not made its call.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Awaits, Call, Doing, Epoch, Seen};

/// The ranks that wait in one call.
pub(crate) struct Wait<'a> {
    pub(crate) call: &'a Call,
    pub(crate) waiters: Vec<usize>,
    /// Those who keep them waiting, of the workers that were seen.
    pub(crate) blockers: Vec<usize>,
    /// How long the first of them has.
    pub(crate) waited: Duration,
}

/// Workers go by their places in `seen`. Its size is linear in their number, not square.
pub(crate) struct Waits<'a> {
    pub(crate) waits: Vec<Wait<'a>>,
    /// For each worker, the wait that it is in.
    wait_of: Vec<Option<usize>>,
}

impl<'a> Waits<'a> {
    pub(crate) fn of(seen: &[Seen<'a>]) -> Self {
        let mut groups: BTreeMap<u64, Vec<(usize, Epoch, u64)>> = BTreeMap::new();
        for (at, Seen { stall_report, .. }) in seen.iter().enumerate() {
            for &(key, calls) in stall_report.progress_page.calls.iter().flatten() {
                groups.entry(key).or_default().push((at, stall_report.progress_page.epoch, calls));
            }
        }
        let by_seat: BTreeMap<_, _> =
            seen.iter().enumerate().map(|(at, s)| (s.holder.seat, at)).collect();
        let (mut waits, mut wait_of) = (Vec::<Wait<'a>>::new(), vec![None; seen.len()]);
        let mut known = BTreeMap::new();
        for (at, Seen { stall_report, holder, .. }) in seen.iter().enumerate() {
            let progress_page = &stall_report.progress_page;
            let Some(call) =
                progress_page.last_call.as_ref().filter(|_| progress_page.doing == Doing::Calling)
            else {
                continue;
            };
            let group = groups.get(&call.key).map_or(&[][..], Vec::as_slice);
            let has_called = |&(_, epoch, calls): &(usize, Epoch, u64)| {
                (epoch, calls) >= (progress_page.epoch, call.number)
            };
            let blockers = || match call.awaits {
                Awaits::All => group.iter().filter(|m| !has_called(m)).map(|m| m.0).collect(),
                Awaits::Any => group.iter().map(|m| m.0).filter(|&other| other != at).collect(),
                Awaits::Peer(seat) => {
                    let peer = by_seat.get(&seat).copied().filter(|&peer| peer != at);
                    let is_known =
                        |&peer: &usize| seen[peer].stall_report.progress_page.calls.is_some();
                    let is_behind = |&peer: &usize| {
                        progress_page.takes_from_any
                            || !group.iter().any(|m| m.0 == peer && has_called(m))
                    };
                    peer.filter(is_known).filter(is_behind).into_iter().collect()
                }
            };
            let alone = (call.awaits != Awaits::All).then_some(holder.seat);
            let index = *known
                .entry((progress_page.epoch, call.key, call.number, alone))
                .or_insert_with(|| {
                    waits.push(Wait {
                        call,
                        waiters: Vec::new(),
                        blockers: blockers(),
                        waited: Duration::ZERO,
                    });
                    waits.len() - 1
                });
            waits[index].waiters.push(at);
            waits[index].waited = waits[index].waited.max(stall_report.still);
            wait_of[at] = Some(index);
        }
        Self { waits, wait_of }
    }

    /// For each worker, the first of `order` whose waiters it holds up, directly or through others.
    pub(crate) fn held_up_by(&self, order: impl Iterator<Item = usize>) -> Vec<Option<usize>> {
        let (mut found, mut visited) =
            (vec![None; self.wait_of.len()], vec![false; self.waits.len()]);
        for first in order {
            let mut open = vec![first];
            while let Some(wait) = open.pop() {
                if !std::mem::replace(&mut visited[wait], true) {
                    for &blocker in &self.waits[wait].blockers {
                        found[blocker].get_or_insert(first);
                        open.extend(self.wait_of[blocker]);
                    }
                }
            }
        }
        found
    }

    /// How many wait for `worker`, directly or through others.
    pub(crate) fn count_waiters(&self, worker: usize) -> u32 {
        let mut blocks = vec![Vec::new(); self.wait_of.len()];
        for (index, wait) in self.waits.iter().enumerate() {
            wait.blockers.iter().for_each(|&blocker| blocks[blocker].push(index));
        }
        let (mut open, mut visited, mut count) = (vec![worker], vec![false; self.waits.len()], 0);
        while let Some(blocker) = open.pop() {
            for &index in &blocks[blocker] {
                if !std::mem::replace(&mut visited[index], true) {
                    count += self.waits[index].waiters.len() as u32;
                    open.extend(&self.waits[index].waiters);
                }
            }
        }
        count
    }

    /// Workers of which each waits for the next, and the last for the first. Only those count for
    /// whom `is_certain` holds.
    pub(crate) fn cycle(&self, is_certain: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnPath,
            Done,
        }
        let wait_of = |worker: usize| self.wait_of[worker].filter(|_| is_certain(worker));
        let mut marks = vec![Mark::New; self.waits.len()];
        for (first, wait) in (0..self.wait_of.len()).filter_map(|w| Some((w, wait_of(w)?))) {
            if marks[wait] != Mark::New {
                continue;
            }
            marks[wait] = Mark::OnPath;
            // Each worker on the way, its wait, and how many of that one's blockers were tried.
            let mut path = vec![(first, wait, 0)];
            while let Some((_, wait, tried)) = path.last_mut() {
                let Some(&blocker) = self.waits[*wait].blockers.get(*tried) else {
                    marks[*wait] = Mark::Done;
                    path.pop();
                    continue;
                };
                *tried += 1;
                match wait_of(blocker).map(|next| (next, marks[next])) {
                    Some((next, Mark::New)) => {
                        marks[next] = Mark::OnPath;
                        path.push((blocker, next, 0));
                    }
                    Some((next, Mark::OnPath)) => {
                        let behind = path.iter().skip_while(|step| step.1 != next).skip(1);
                        return Some(
                            [blocker].into_iter().chain(behind.map(|step| step.0)).collect(),
                        );
                    }
                    _ => {}
                }
            }
        }
        None
    }
}
