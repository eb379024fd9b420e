//! The hand that breaks things, and mends each some time later.

use std::time::Duration;

use reknit_protocol::{
    Action, Cause, Event, Hang, HangKind, HealthIssue, Need, News, Notice, Request, Signal, Source,
    ToRunner, agent, runner,
};

use crate::network::{Host, Lane, Message, STORE};
use crate::node::{killed, name};
use crate::world::World;

/// How long a tunnel outlives a partition.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(9);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Later {
    Boot(Host),
    StartAgent(Host),
    Crash(Host),
    Resume(Host),
    Heal(Vec<(Host, Host)>),
    CutTunnels(Host, Host),
    EndDrain(Host),
    Recover(Host),
    /// An operator lets the node have seats again, and asks for the full size.
    Restore(Host),
}

impl World {
    /// Some come at once, and some after most of `seconds`.
    pub(crate) fn within(&mut self, seconds: u64, later: Later) {
        let most = (seconds * 1000) >> self.rng.u32(..8);
        self.agenda.push((self.now + Duration::from_millis(self.rng.u64(..=most)), later));
    }

    pub(crate) fn bring_about_a_fault(&mut self) {
        let nodes = self.nodes.len();
        let leader =
            self.nodes.iter().position(|n| n.agent.as_ref().is_some_and(|a| a.is_leading()));
        let host =
            leader.filter(|_| self.rng.u8(..3) == 0).unwrap_or_else(|| self.rng.usize(..nodes));
        let other = (host + self.rng.usize(1..nodes.max(2))) % nodes;
        let others = || (0..nodes).filter(move |&other| other != host);
        if self.scenario.gentle {
            return self.fail_gently(host);
        } else if self.scenario.health_issues && self.rng.bool() {
            return self.sicken(host);
        } else if self.scenario.requests && self.rng.bool() {
            let ranks = self.rng.u32(1..=self.full_size());
            let request =
                if self.rng.bool() { Request::Scale(ranks) } else { Request::Drain(name(host)) };
            self.ask(other, request);
            return self.within(20, Later::Restore(host));
        }
        let kind = self.rng.u8(..if nodes == 1 { 6 } else { 16 });
        self.trace(format_args!("fault {kind} on {host}, other {other}"));
        match kind {
            0..3 => {
                let victim = self.rng.choice(self.nodes[host].processes.keys().copied());
                victim.into_iter().for_each(|victim| self.end(host, victim, killed(Signal::KILL)));
            }
            3 | 4 => {
                self.stop_agent(host, true, true);
                self.within(20, Later::StartAgent(host));
            }
            5 => self.break_a_communicator(host),
            6 | 15 => self.carry_out(Later::Crash(host)),
            7 => self.pause(host),
            8 => self.pause(STORE),
            9 => self.block(others().chain([STORE]).flat_map(|o| [(host, o), (o, host)]).collect()),
            10 => self.block(others().flat_map(|other| [(host, other), (other, host)]).collect()),
            11 => self.block(others().map(|other| (other, host)).collect()),
            12 => self.block(vec![(host, other)]),
            13 => self.block(vec![(host, STORE), (STORE, host)]),
            _ => self.drain(host),
        }
    }

    pub(crate) fn break_a_communicator(&mut self, host: Host) {
        let mut scripts = self.nodes[host].processes.iter();
        let member = scripts.find_map(|(id, it)| Some((*id, it.as_ref()?.worker.plan()?.epoch)));
        if let Some((worker, epoch)) = member {
            let notice = ToRunner::Notice(Notice::Broken { epoch, reason: "a link flaps".into() });
            self.drive_runner(host, runner::Input::Message(worker, notice));
        }
    }

    fn fail_gently(&mut self, host: Host) {
        let (kind, everywhere) = (self.rng.u8(..12), self.rng.bool());
        self.trace(format_args!("gentle fault {kind} on {host}, everywhere: {everywhere}"));
        let hosts = if everywhere { 0..self.nodes.len() } else { host..host + 1 };
        match kind {
            // A leader that has not heard of the loop cannot know that there is anything to save.
            0 | 1 if !self.has_opened() => {}
            0 => self.ask(host, Request::Stop),
            1 => (0..self.nodes.len()).for_each(|host| self.signal(host)),
            _ => hosts.for_each(|host| self.fail_scripts(host, kind % 2 == 0)),
        }
    }

    fn has_opened(&self) -> bool {
        let restarts = |it: &Event| matches!(it, Event::Decision { decision, .. } if decision.action == Action::Restart);
        self.events
            .iter()
            .rev()
            .take_while(|it| !restarts(it))
            .any(|it| matches!(it, Event::LoopOpened(_)))
    }

    fn fail_scripts(&mut self, host: Host, hangs: bool) {
        for worker in self.nodes[host].processes.keys().copied().collect::<Vec<_>>() {
            let script = self.nodes[host].processes.get_mut(&worker).and_then(Option::as_mut);
            if script.is_some_and(|script| script.fail(hangs, &mut self.status_cache)) && hangs {
                let hang = Cause::Hung(Box::new(Hang::of(HangKind::Deadlocked, Duration::ZERO)));
                let notice = ToRunner::Notice(Notice::Failed(hang));
                // A runner has read all that a worker has said long before it finds a hang.
                let found = Message::Runner(runner::Input::Message(worker, notice));
                self.send(host, host, Lane::FromWorker(worker), found);
            }
            self.wake(host, worker);
        }
    }

    fn full_size(&self) -> u32 {
        self.scenario.max_nodes * self.scenario.seats_per_node
    }

    pub(crate) fn ask(&mut self, host: Host, request: Request) {
        self.trace(format_args!("{host} asks {request:?}"));
        self.tell_agent(host, agent::Input::News(News::Request(0, request)));
    }

    /// What the policy puts down to a node.
    fn sicken(&mut self, host: Host) {
        let need = self
            .rng
            .choice([Need::Look, Need::Quarantine, Need::Reboot])
            .filter(|_| self.rng.bool());
        self.trace(format_args!("{host} needs {need:?}"));
        let Some(need) = need else {
            let victim = self.rng.choice(self.nodes[0].processes.keys().copied());
            return victim.into_iter().for_each(|victim| self.end(0, victim, killed(Signal(11))));
        };
        let health_issue = HealthIssue::new(Source::Probe, need, "it ails");
        if need.bars_the_node() {
            self.nodes[host].health_issue = Some(health_issue.clone());
            self.within(60, Later::Recover(host));
        }
        self.tell_agent(host, agent::Input::News(News::Unwell(health_issue)));
    }

    fn pause(&mut self, host: Host) {
        self.network.paused.insert(host);
        self.within(40, Later::Resume(host));
    }

    fn block(&mut self, pairs: Vec<(Host, Host)>) {
        self.network.blocked.extend(&pairs);
        for &(from, to) in pairs.iter().filter(|(from, to)| *from != STORE && *to != STORE) {
            self.agenda.push((self.now + TUNNEL_TIMEOUT, Later::CutTunnels(from, to)));
        }
        self.within(60, Later::Heal(pairs));
    }

    fn drain(&mut self, host: Host) {
        // A job whose last nodes are drained stops, which would end the run too soon.
        if self.nodes[host].runner.is_some() && !std::mem::replace(&mut self.has_drained, true) {
            self.signal(host);
        }
    }

    pub(crate) fn signal(&mut self, host: Host) {
        if self.nodes[host].runner.is_some() {
            self.nodes[host].is_draining = true;
            self.tell_agent(host, agent::Input::News(News::Drain(Signal::TERM)));
            let end = Later::EndDrain(host);
            self.agenda.push((self.now + Duration::from_secs(30), end));
        }
    }

    pub(crate) fn carry_out(&mut self, later: Later) {
        self.trace(format_args!("{later:?}"));
        match later {
            Later::Boot(host) if self.nodes[host].runner.is_none() && !self.has_ended() => {
                self.boot(host)
            }
            Later::Boot(_) => {}
            Later::StartAgent(host) => self.start_agent(host),
            Later::Crash(host) if self.nodes[host].runner.is_some() => {
                let closes = self.rng.bool();
                self.power_off(host, closes);
                self.within(40, Later::Boot(host));
            }
            Later::Crash(_) => {}
            Later::Resume(host) => drop(self.network.paused.remove(&host)),
            Later::Heal(pairs) => {
                self.network.blocked.retain(|pair| !pairs.contains(pair));
                self.wake_all();
            }
            Later::CutTunnels(from, to) if !self.network.connects(from, to) => {
                for (host, peer) in [(from, to), (to, from)] {
                    let plan = self.nodes[host].runner.as_ref().and_then(|runner| runner.plan());
                    let has =
                        |host| plan.is_some_and(|p| p.members.iter().any(|h| h.node == name(host)));
                    if let Some(epoch) = plan
                        .filter(|_| has(host) && has(peer))
                        .map(|plan| (plan.start.run, plan.epoch))
                    {
                        self.cut_tunnels.insert((epoch, peer, host));
                        self.tell_agent(host, agent::Input::News(News::Cut(epoch.1, name(peer))));
                    }
                }
                self.agenda.push((self.now + TUNNEL_TIMEOUT, Later::CutTunnels(from, to)));
            }
            Later::CutTunnels(..) => {}
            Later::EndDrain(host) => self.end_drain(host),
            Later::Restore(host) => {
                self.ask(host, Request::Resume(name(host)));
                self.ask(host, Request::Scale(self.full_size()));
                // A request may be lost with a leader, or come at a bad time.
                if !self.has_ended() {
                    self.agenda.push((self.now + Duration::from_secs(5), Later::Restore(host)));
                }
            }
            Later::Recover(host) => {
                self.nodes[host].health_issue = None;
                self.tell_agent(host, agent::Input::News(News::Well));
            }
        }
    }
}
