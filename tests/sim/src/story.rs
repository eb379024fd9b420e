//! Plays a scenario that is written as text: what is done to a job, and what its leader must tell.
//!
//! The first line has the job's settings. Each further line is an action, or if it is indented, the
//! next event. `World::act` lists the actions, and `describe` the events.

use std::time::Duration;

use reknit_protocol::snapshots::Level;
use reknit_protocol::{
    Action, Call, Cause, Doing, Epoch, Event, Exit, HealthIssue, Holder, Ledger, Limits, Need,
    News, Notice, ProgressPage, Request, Seat, Signal, Source, StallReport, ToRunner, agent,
    runner,
};

use crate::Scenario;
use crate::faults::Later;
use crate::node::{host_of, killed, name};
use crate::world::World;

/// The job trains for this long before each action, and after the last event.
const QUIET: Duration = Duration::from_secs(3);
/// The longest that an event may take: more than the wait for a lost node, and less than a reboot.
const PATIENCE: Duration = Duration::from_secs(700);
const HANG_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives the text back, with the events that did follow each action under this seed.
pub fn play(text: &str, seed: u64) -> String {
    let mut lines = text.lines().peekable();
    let settings = lines.next().expect("a line of settings");
    let (mut world, mut played) = (World::new(scenario(settings), seed), format!("{settings}\n"));
    // The first to come leads.
    world.agenda.iter_mut().skip(1).for_each(|(due, _)| *due = QUIET);
    world.run_until(PATIENCE, |world| {
        world.events.iter().any(|it| matches!(it, Event::LoopOpened(_)))
    });
    world.run_until(QUIET, |_| false);
    // Which node is a spare depends on the seed, so the text names them in the order of their seats.
    let blocks = world.store.ledger().and_then(Ledger::plan).expect("a plan").blocks.clone();
    let mut hosts: Vec<_> =
        blocks.iter().flat_map(|it| &it.node).map(|it| host_of(&it.node)).collect();
    hosts.extend((0..world.nodes.len()).filter(|host| !hosts.contains(host)).collect::<Vec<_>>());
    let told =
        |world: &World| -> Vec<String> { world.events.iter().filter_map(describe).collect() };
    while let Some(action) = lines.next() {
        let expected = std::iter::from_fn(|| lines.next_if(|line| line.starts_with(' '))).count();
        world.events.clear();
        world.act(action, &hosts);
        world.run_until(PATIENCE, |world| told(world).len() >= expected);
        world.run_until(QUIET, |_| false);
        played += &format!("{action}\n");
        for mut event in told(&world) {
            for (host, letter) in hosts.iter().zip('a'..) {
                event = event.replace(name(*host).as_str(), &format!("node {letter}"));
            }
            played += &format!("  {event}\n");
        }
        let ended = world.store.ledger().and_then(|ledger| ledger.ended.as_ref());
        played
            .extend(ended.or(world.outcomes.first()).map(|it| format!("  the job ends: {it:?}\n")));
    }
    played
}

fn scenario(settings: &str) -> Scenario {
    let mut it = Scenario { steps: u64::MAX, saves: false, is_elastic: true, ..Scenario::of(0) };
    let (mut spares, mut mesh) = (0, None);
    for setting in settings.split(' ') {
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        let number = || value.parse::<u32>().expect(setting);
        match key {
            "nodes" => (it.min_nodes, it.max_nodes) = (number(), number()),
            "least" => it.min_nodes = number(),
            "spares" => spares = number(),
            "seats" => it.seats_per_node = number(),
            "mesh" => mesh = Some(value.to_owned()),
            "on-failure" => {
                it.on_failure =
                    Action::ALL.into_iter().find(|it| it.to_string() == value).expect(setting)
            }
            "saves" => it.saves = true,
            "snapshots" => it.snapshots = Some(Level::Copied),
            "own-state" => it.has_own_state = true,
            "not-elastic" => it.is_elastic = false,
            _ => panic!("no such setting: {setting}"),
        }
    }
    let mesh = mesh.unwrap_or(format!("dp={}", it.max_nodes * it.seats_per_node));
    Scenario { nodes: (it.max_nodes + spares) as usize, mesh: mesh.parse().expect("a mesh"), ..it }
}

/// Leaves out what depends on the seed, such as whose loss is seen first.
fn describe(event: &Event) -> Option<String> {
    use reknit_protocol::NodeChange::{
        Barred, CoolingDown, Drained, GivenUp, Passed, Quarantined, Seated,
    };
    Some(match event {
        Event::Decision { decision, ranks, .. } => {
            let why = decision.obstacles.iter().map(|obstacle| format!("; {obstacle}"));
            format!("{} with {ranks} ranks{}", decision.action, why.collect::<String>())
        }
        Event::Joined { transfer, .. } => format!("seat {} joins", transfer.joiner),
        Event::Node { node, change, .. } => match change {
            Seated => format!("{node} is seated"),
            CoolingDown(time) => format!("{node} cools down for {time:?}"),
            Quarantined { time, .. } => format!("{node} is set aside for {time:?}"),
            Passed => format!("{node} passes its check"),
            Drained => format!("{node} is drained"),
            Barred(_) | GivenUp => format!("{node} is given up"),
            _ => return None,
        },
        Event::Warning(warning) => format!("warning of {}", warning.node),
        Event::Tested { good, .. } => format!("{good} nodes pass the test in pairs"),
        Event::LoopOpened(_) => "the loop opens".into(),
        _ => return None,
    })
}

impl World {
    fn run_until(&mut self, most: Duration, is_done: impl Fn(&Self) -> bool) {
        let end = self.now + most;
        self.agenda.push((end, Later::Heal(Vec::new())));
        while self.now < end && !self.has_ended() && !is_done(self) {
            self.make_a_move();
        }
    }

    fn act(&mut self, action: &str, hosts: &[usize]) {
        let (verb, objects) = action.split_once(' ').expect("a verb and its objects");
        for object in objects.split(' ') {
            let number = || object.parse::<u32>().expect(action);
            let host = || hosts[usize::from(object.as_bytes()[0] - b'a')];
            match verb {
                "kill" => {
                    let Holder { node, worker, .. } = self.holder(Seat(number()));
                    self.end(host_of(&node), worker, killed(Signal::KILL));
                }
                "raise" => {
                    let Holder { node, worker, .. } = self.holder(Seat(number()));
                    let exit = Exit::Failure(Cause::Exited { code: 1, raised: None });
                    self.end(host_of(&node), worker, exit);
                }
                "misuse" => self.fail(Seat(number()), Cause::BadInput { message: "no".into() }),
                "power-off" => self.power_off(host(), true),
                "break" => self.break_a_communicator(host()),
                "stall" => self.stall(Epoch(number().into())),
                "wait" => self.run_until(Duration::from_secs(number().into()), |_| false),
                "boot" => self.carry_out(Later::Boot(host())),
                "sigterm" => self.signal(host()),
                "ail" => {
                    let issue = HealthIssue::new(Source::Probe, Need::Quarantine, "it ails");
                    self.tell_agent(host(), agent::Input::News(News::Unwell(issue)));
                }
                "drain" => self.ask(hosts[0], Request::Drain(name(host()))),
                "resume" => self.ask(hosts[0], Request::Resume(name(host()))),
                "scale" => self.ask(hosts[0], Request::Scale(number())),
                _ => panic!("no such action: {action}"),
            }
        }
    }

    fn fail(&mut self, seat: Seat, cause: Cause) {
        let Holder { node, worker, .. } = self.holder(seat);
        let notice = ToRunner::Notice(Notice::Failed(cause));
        self.drive_runner(host_of(&node), runner::Input::Message(worker, notice));
    }

    /// Every runner says that its workers have waited in one call of this epoch until their time-out.
    fn stall(&mut self, epoch: Epoch) {
        let call = Call { number: 1, is_delegated: true, ..Call::default() };
        let (doing, last_call, calls) = (Doing::Calling, Some(call), Some(vec![(0, 1)]));
        let report = StallReport {
            progress_page: ProgressPage {
                epoch,
                doing,
                last_call,
                calls,
                ..ProgressPage::default()
            },
            still: HANG_TIMEOUT,
            limits: Limits { idle: HANG_TIMEOUT, ..Limits::default() },
            ..StallReport::default()
        };
        let plan = self.store.ledger().and_then(Ledger::plan).expect("a plan");
        for Holder { node, worker, .. } in plan.members.clone() {
            let notice = ToRunner::Notice(Notice::Sighted(Some(Box::new(report.clone()))));
            self.drive_runner(host_of(&node), runner::Input::Message(worker, notice));
        }
    }

    fn holder(&self, seat: Seat) -> Holder {
        let plan = self.store.ledger().and_then(Ledger::plan).expect("a plan");
        plan.holders().find(|holder| holder.seat == seat).expect("a seat that is held").clone()
    }
}
