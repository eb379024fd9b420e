//! Blames the rank that others wait for, and never one that waits.

use std::cmp::Reverse;
use std::time::Duration;

use reknit_protocol::{
    Awaits, Doing, Finding, Hang, HangKind, HangVerdict, Part, Seen, StallReport, Time,
};

use crate::waits::Waits;

/// How long a process may be stopped. A job is suspended one process after another.
pub const STOP_GRACE: Duration = Duration::from_millis(400);
/// How long after a suspension a process may still be stopped.
const RESUME_GRACE: Duration = Duration::from_secs(5);
/// How long ranks must have waited for one another. It is more than a stall report's greatest age, so
/// that all of them were waiting at one instant.
const CYCLE: Duration = Duration::from_secs(3);
/// The same in a send or a receive of NCCL or Gloo, which may only be waiting for a device.
const DELEGATED_CYCLE: Duration = Duration::from_secs(30);
/// A rank is ended at least this long before the group of one that waits for it times out.
const AHEAD_OF_TIMEOUT: Duration = Duration::from_secs(3);
/// Without a Job nothing says that the loop has ended, or has yet to begin. But a wait in a barrier
/// is most likely for a chore of that kind, such as an upload, so it may last this long.
const CHORE: Duration = Duration::from_secs(600);
/// A step that hangs again may only be slow, so it gets this many times as long as the last time.
const GROWTH: u32 = 4;
/// The most hang verdicts at one time, and the most ranks that an error names.
const MAX_NAMED: usize = 4;

#[derive(Clone, Debug, Default)]
pub(crate) struct Blame {
    /// When all workers were last seen stopped.
    suspended: Option<Time>,
}

/// Turns a hang verdict into a warning until its step has had more time than when it last hung.
pub(crate) fn allow_more(finding: &mut Finding, (step, after): (u64, Duration)) {
    if let Finding::HangVerdict(HangVerdict { hang, is_fatal, can_wait: true, .. }) = finding
        && hang.kind != HangKind::Frozen
        && hang.step == Some(step)
    {
        *is_fatal &= hang.after >= after.saturating_mul(GROWTH);
    }
}

impl Blame {
    pub(crate) fn judge(&mut self, seen: &[Seen<'_>], members: usize, now: Time) -> Vec<Finding> {
        let is_stopped = |seen: &&Seen<'_>| seen.stall_report.stopped.is_some();
        if members > 0 && seen.iter().filter(is_stopped).filter(|s| s.is_member).count() >= members
        {
            self.suspended = Some(now);
        }
        if self.suspended.is_some_and(|at| now < at + RESUME_GRACE) {
            return Vec::new();
        }
        let frozen = seen.iter().filter_map(|seen| {
            let stopped = seen.stall_report.stopped.filter(|&time| time >= STOP_GRACE)?;
            Some(hang_verdict(seen, Hang::of(HangKind::Frozen, stopped), true))
        });
        let frozen: Vec<Finding> = frozen.collect();
        if seen.iter().any(|seen| is_stopped(&seen)) {
            return frozen;
        }
        let seen: Vec<Seen<'_>> = seen.iter().filter(|seen| seen.is_member).copied().collect();
        let waits = Waits::of(&seen);
        if let Some(disagreement) = disagreement(&seen, &waits) {
            return vec![Finding::Disagreement(disagreement)];
        }
        let awaited = awaited(&seen, &waits);
        if awaited.is_empty() && seen.len() >= members {
            standstill(&seen, &waits)
        } else {
            awaited
        }
    }
}

fn hang_verdict(seen: &Seen<'_>, hang: Hang, is_fatal: bool) -> Finding {
    let progress_page = &seen.stall_report.progress_page;
    let last_call = progress_page.last_call.as_ref().map(ToString::to_string);
    let can_wait = hang.kind == HangKind::Frozen
        || seen.stall_report.limits.are_learned && hang.beats_timeout.is_none();
    let hang =
        Hang { step: progress_page.step, part: progress_page.part.clone(), last_call, ..hang };
    let (worker, beats) = (seen.holder.worker, progress_page.beats);
    Finding::HangVerdict(HangVerdict { worker, beats, hang, is_fatal, can_wait })
}

/// What a worker's stillness is called, by what it has done for most of that time or of its limit.
fn hang_of(stall_report: &StallReport) -> Hang {
    if stall_report.idle >= stall_report.limits.idle.min(stall_report.still) / 2 {
        Hang::of(HangKind::Deadlocked, stall_report.idle)
    } else {
        Hang::of(HangKind::Busy, stall_report.still)
    }
}

fn disagreement(seen: &[Seen<'_>], waits: &Waits<'_>) -> Option<String> {
    let call = |at: usize| seen[at].stall_report.progress_page.last_call.as_ref();
    let are_messages_counted =
        seen.iter().all(|seen| !seen.stall_report.progress_page.takes_from_any);
    let is_certain = |at: usize| {
        call(at).is_some_and(|call| match call.awaits {
            Awaits::Any => false,
            Awaits::Peer(_) if !are_messages_counted => false,
            Awaits::Peer(_) if call.is_delegated => seen[at].stall_report.still >= DELEGATED_CYCLE,
            _ => seen[at].stall_report.still >= CYCLE,
        })
    };
    // The native plane sees two kinds of call in one place by itself. NCCL and Gloo only hang.
    let unlike =
        waits.waits.iter().filter(|wait| wait.call.awaits == Awaits::All).find_map(|wait| {
            let mut certain = wait.waiters.iter().copied().filter(|&at| is_certain(at));
            let (first, kind) = (certain.next()?, |at| call(at).map(|call| &call.kind));
            Some(vec![first, certain.find(|&other| kind(other) != kind(first))?])
        });
    let mut ranks = unlike.or_else(|| waits.cycle(is_certain))?;
    ranks.sort_by_key(|&at| seen[at].holder.seat);
    let side = |&at: &usize| Some(format!("seat {} waits in {}", seen[at].holder.seat, call(at)?));
    let sides: Vec<String> = ranks.iter().take(MAX_NAMED).filter_map(side).collect();
    Some(format!(
        "ranks wait for one another: {}; every member of a group must make the same calls in the same order",
        sides.join(", but ")
    ))
}

/// One that is only seen to be blocked may wait for any that is not.
fn blocked<'a>(seen: &[Seen<'a>]) -> impl Iterator<Item = &'a StallReport> {
    seen.iter()
        .map(|seen| seen.stall_report)
        .filter(|stall_report| stall_report.progress_page.doing == Doing::Blocked)
}

fn waiters(seen: &[Seen<'_>], waits: &Waits<'_>, at: usize) -> u32 {
    waits.count_waiters(at) + blocked(seen).count() as u32
}

/// Blames those who have kept others waiting for too long.
fn awaited(seen: &[Seen<'_>], waits: &Waits<'_>) -> Vec<Finding> {
    let mut longest_first: Vec<usize> = (0..waits.waits.len()).collect();
    longest_first.sort_by_key(|&index| Reverse(waits.waits[index].waited));
    let timeout_of = |index: usize| {
        let wait = &waits.waits[index];
        let timeout = wait.call.timeout.filter(|&timeout| timeout >= AHEAD_OF_TIMEOUT * 2)?;
        (wait.waited + AHEAD_OF_TIMEOUT.max(timeout / 10) >= timeout).then_some(timeout)
    };
    let held = waits.held_up_by(longest_first.iter().copied());
    let expiring =
        waits.held_up_by(longest_first.iter().copied().filter(|&i| timeout_of(i).is_some()));
    let blocked_for = blocked(seen).map(|stall_report| stall_report.idle).max();
    let mut waiting =
        seen.iter().map(|s| &s.stall_report.progress_page).filter(|p| p.doing != Doing::Working);
    let in_barriers =
        waiting.all(|p| p.last_call.as_ref().is_some_and(|call| call.kind == "barrier"));

    let working = seen
        .iter()
        .enumerate()
        .filter(|(_, s)| s.stall_report.progress_page.doing == Doing::Working);
    let judged = working.filter_map(|(at, worker)| {
        let StallReport { still, idle, limits, ref progress_page, .. } = *worker.stall_report;
        let waited = held[at].map(|index| waits.waits[index].waited).max(blocked_for)?;
        let is_chore = in_barriers && progress_page.part == Part::Heartbeat && !limits.are_given;
        let most = if is_chore { limits.at_least(CHORE) } else { limits };
        let is_late = idle.min(waited) >= most.idle || still.min(waited) >= most.busy;
        // Before the loop there are no survivors to save, and the group's own error says more.
        let has_survivors =
            !matches!(progress_page.part, Part::SetUp | Part::AfterLoop | Part::Heartbeat);
        let beats_timeout = expiring[at].and_then(timeout_of).filter(|_| has_survivors && !is_late);
        let is_fatal = is_late || beats_timeout.is_some();
        (is_fatal || idle.min(waited) >= limits.warn).then_some((at, beats_timeout, is_fatal))
    });
    let mut judged: Vec<_> = judged.collect();
    judged.sort_by_key(|&(at, _, is_fatal)| (!is_fatal, Reverse(seen[at].stall_report.idle)));
    // Where waits are only guessed, the others that work may be waiting too, on a device.
    let first = judged.first().map(|&(at, ..)| at);
    judged.retain(|&(at, ..)| held[at].is_some() || Some(at) == first);
    let accuse = |(at, beats_timeout, is_fatal): (usize, _, _)| {
        let waiters = waiters(seen, waits, at);
        hang_verdict(
            &seen[at],
            Hang { waiters, beats_timeout, ..hang_of(seen[at].stall_report) },
            is_fatal,
        )
    };
    judged.into_iter().take(MAX_NAMED).map(accuse).collect()
}

/// For a job in which all stand still, and nobody is known to wait for a rank that works.
fn standstill(seen: &[Seen<'_>], waits: &Waits<'_>) -> Vec<Finding> {
    let Some(still) = seen.iter().map(|seen| seen.stall_report.still).min() else {
        return Vec::new();
    };
    let working = seen
        .iter()
        .enumerate()
        .filter(|(_, s)| s.stall_report.progress_page.doing == Doing::Working);
    // The one that is furthest behind, and of those the one that does least.
    let Some((at, suspect)) = working
        .min_by_key(|(_, s)| (s.stall_report.progress_page.step, Reverse(s.stall_report.idle)))
    else {
        let is_late = seen.iter().all(|seen| still >= seen.stall_report.limits.idle);
        let whole = waits.waits.iter().find(|wait| is_late && wait.blockers.is_empty());
        return whole.map(|wait| Finding::Unexplained(wait.call.clone())).into_iter().collect();
    };
    let StallReport { idle, limits, .. } = *suspect.stall_report;
    let is_idle = |limit| idle.min(still) >= limit;
    let Some(alone) = limits.alone else { return Vec::new() };
    let is_fatal = still >= alone && (limits.are_given || is_idle(limits.idle));
    if is_fatal || is_idle(limits.warn) {
        vec![hang_verdict(
            suspect,
            Hang { waiters: waiters(seen, waits, at), ..hang_of(suspect.stall_report) },
            is_fatal,
        )]
    } else {
        Vec::new()
    }
}
