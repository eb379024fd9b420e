//! A leader that finds the job already running, as an agent does when it starts again.

use super::{Leader, Output, State, Timeouts};
use crate::{Begin, Event, Notice, Planner, Standing, Time};

impl<P: Planner> Leader<P> {
    /// Goes on from what the runner knows. Healthy workers notice nothing.
    pub fn take_over(planner: P, timeouts: Timeouts, standing: Standing, now: Time) -> Self {
        let Standing { plan, has_job, released, newest_worker, live, notices } = standing;
        let mut leader = Self::with_plan(planner, timeouts, plan.clone(), newest_worker.0);
        leader.state = State::Running;
        leader.has_job = has_job;
        leader.attempt.opened = plan.begin != Begin::Afresh;
        leader.attempt.opening = leader.attempt.opened;
        leader.attempt.released = released;
        leader.attempt.entering = plan.is_at_edge()
            && !notices.iter().any(|(_, notice)| *notice == Notice::Entered(plan.epoch));

        let entering = leader.attempt.entering;
        if released {
            // Its joiners were cancelled, and whoever else is gone had passed the closing vote.
            let killed = notices.iter().filter(|(_, notice)| matches!(notice, Notice::Failed(_)));
            leader.attempt.finished.extend(killed.map(|(worker, _)| *worker));
        } else {
            let pending = plan.members.iter().filter(|h| entering && plan.is_joining(h.seat));
            pending.for_each(|holder| leader.set_aside(holder.clone(), now));
            for holder in live.into_iter().filter(|h| plan.holder(h.worker).is_none()) {
                leader.await_joiner(holder, now);
            }
        }

        let (ends, news): (Vec<_>, Vec<_>) = notices
            .into_iter()
            .partition(|(_, notice)| matches!(notice, Notice::Failed(_) | Notice::Exited(_)));
        news.into_iter().for_each(|(worker, notice)| leader.on_notice(worker, notice, now));
        // The leader before this one has told of these.
        leader
            .outputs
            .retain(|output| !matches!(output, Output::Event(Event::WorkerStarted { .. })));
        if !released && leader.planner.refills(&plan) {
            leader.vacant().into_iter().for_each(|seat| leader.start_joiner(seat, now));
        }
        for (worker, notice) in ends {
            leader.handle(super::Input::Notice(worker, notice), now);
        }
        leader.handle(super::Input::Tick, now);
        leader
    }
}
