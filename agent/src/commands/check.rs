//! `reknit check`: the node check, and with other nodes the test in pairs.

use std::rc::Rc;

use clap::ArgMatches;
use reknit_base::console::{Console, plain};
use reknit_base::error::{Doing, Error, exit_code};
use reknit_config::{CheckConfig, NodeConfig};
use reknit_network::link;
use reknit_network::peers;
use reknit_node::agent::{self, Defaults, Host};
use reknit_node::health::{Depth, Health, Verdict};
use reknit_protocol::{
    Event, FromAgent, NodeId, Order, Outcome, Overrides, Register, Rendezvous, ToAgent,
};
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let CheckConfig { rendezvous, node, json } = CheckConfig::load(flags, &super::variable)?;
    let show = |text: String| {
        if !json {
            super::print(&plain(&text))
        }
    };
    super::block_on(async {
        let health = Rc::new(Health::start(&node.health).await?);
        let verdicts = health.examine(Depth::Full, node.timeouts.check).await;
        let rows: Vec<_> =
            verdicts.into_iter().map(|(name, verdict)| (name, row(verdict))).collect();
        let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        for (name, (result, message)) in &rows {
            show(format!(
                "{}\n",
                format!("{name:width$}  {result:7}  {}", message.as_deref().unwrap_or_default())
                    .trim_end()
            ));
        }
        let has_failed = rows.iter().any(|(_, (result, _))| *result == "failed");
        show(format!("this node has {} its check\n", if has_failed { "failed" } else { "passed" }));

        let name = node.name.clone().unwrap_or_else(peers::host_name);
        let (outcome, tested) = match rendezvous {
            Some(rendezvous) => among_nodes(rendezvous, node, health).await?,
            None => (if has_failed { Outcome::Failed } else { Outcome::Succeeded }, None),
        };
        tested.iter().flat_map(reknit_events::line).for_each(|line| show(line + "\n"));
        if json {
            let row = |(name, (result, message))| json!({ "name": name, "result": result, "message": message });
            let (checks, pairs) = (
                rows.into_iter().map(row).collect::<Value>(),
                tested.as_ref().and_then(reknit_events::Entry::of),
            );
            let (passed, mut pairs) = (outcome == Outcome::Succeeded, json!(pairs));
            pairs.as_object_mut().map(|fields| fields.shift_remove("event"));
            super::print(&format!(
                "{}\n",
                json!({ "version": 1, "node": name, "passed": passed, "checks": checks, "pairs": pairs })
            ));
        }
        match outcome {
            Outcome::BadInput(message) => Err(Error::WrongCall(message)),
            Outcome::CannotGoOn(message) => Err(Error::Failed(message)),
            outcome => Ok(exit_code(&outcome)),
        }
    })
}

fn row(verdict: Verdict) -> (&'static str, Option<String>) {
    match verdict {
        Verdict::Passed => ("passed", None),
        Verdict::Skipped(why) => ("skipped", Some(why)),
        Verdict::Ails(health_issue) if health_issue.need.bars_the_node() => {
            ("failed", Some(health_issue.message))
        }
        Verdict::Ails(health_issue) => ("warning", Some(health_issue.message)),
    }
}

/// The nodes meet as those of a job do, each with an agent whose runner has no workers.
async fn among_nodes(
    rendezvous: Rendezvous,
    node: NodeConfig,
    health: Rc<Health>,
) -> Result<(Outcome, Option<Event>), Error> {
    let console = &Console::start().doing("start a thread")?;
    let job = format!("{} (check)", rendezvous.job);
    let register = Register {
        rendezvous: Some(Rendezvous { job: job.clone(), ..rendezvous }),
        job,
        has_id: false,
        is_supervised: false,
        node: NodeId::new(&peers::host_name()),
        is_named: false,
        seats: 1,
        overrides: Overrides::default(),
        file: None,
        plan: None,
    };
    let (mut ours, theirs) = UnixStream::pair().doing("start the agent")?;
    let defaults = watch::channel(Defaults { node, only_checks: true, ..Defaults::default() }).1;
    let host = Host {
        defaults,
        health,
        console,
        status_cache: Rc::default(),
        is_standalone: false,
        stays: false,
        oom_watcher: None,
        tell: &mut |_| {},
    };
    let runner = async move {
        let mut tested = None;
        loop {
            match link::read(&mut ours).await? {
                FromAgent::Report => link::write(&mut ours, &ToAgent::NodeSnapshot(None)).await?,
                FromAgent::Event(event @ Event::Tested { .. }) => tested = Some(event),
                FromAgent::Event(event @ Event::Waiting { .. }) => {
                    reknit_events::line(&event).into_iter().for_each(|line| console.say(line))
                }
                FromAgent::Refused(reason) => return Ok((Outcome::BadInput(reason), tested)),
                FromAgent::Order(Order::End(outcome)) => return Ok((outcome, tested)),
                _ => {}
            }
        }
    };
    let ((), ended) =
        tokio::join!(agent::serve(theirs, register, mpsc::unbounded_channel().1, host), runner);
    console.flush();
    ended.map_err(|error: link::Error| Error::Failed(format!("the agent has failed: {error}")))
}
