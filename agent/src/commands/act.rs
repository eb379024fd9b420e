//! `reknit drain`, `resume`, `scale`, `checkpoint` and `stop`. Each returns once its change is done.

use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use reknit_base::console::one_line;
use reknit_base::error::Error;
use reknit_config::{job_flag, json_flag};
use reknit_events::Entry;
use reknit_events::{count, numbers};
use reknit_node::operator::Operator;
use reknit_protocol::{Activity, NodeId, NodeState, Reply, Request, SeatState, Span};
use serde_json::{Value, json};

const ASK_EVERY: Duration = Duration::from_millis(200);

/// What to print: a line, and for --json further fields.
type Done = Result<(String, Value), Error>;

pub fn commands() -> [Command; 5] {
    let node = Arg::new("node")
        .value_name("NODE")
        .help("As `reknit status` names it [default: this node]");
    let ranks =
        Arg::new("ranks").value_name("RANKS").required(true).value_parser(reknit_config::count);
    let timeout = Arg::new("timeout").long("timeout").value_name("TIME").default_value("10m");
    let timeout =
        timeout.value_parser(reknit_config::interval).help("How long to wait for the change");
    let command = |name: &'static str, about: &'static str, example: &str| {
        let command =
            Command::new(name).about(about).args([job_flag(), timeout.clone(), json_flag()]);
        command.after_help(format!("Example:\n  reknit {name} {example}"))
    };
    [
        command(
            "drain",
            "Take a node out at a step boundary. Its runner stays, with no workers",
            "gpu-07/6",
        )
        .arg(node.clone()),
        command(
            "resume",
            "Let a node that is drained or set aside take seats again, after its check",
            "gpu-07/6",
        )
        .arg(node),
        command("scale", "Go on with this many ranks, from a step boundary", "48")
            .arg(ranks.help("Whole replicas, up to the full size")),
        command(
            "checkpoint",
            "Save a checkpoint at the next step boundary, and print its path",
            "--json",
        ),
        command(
            "stop",
            "Save if the job keeps checkpoints, and stop it on every node",
            "--job gpt",
        ),
    ]
}

pub fn run(name: &str, flags: &ArgMatches) -> Result<u8, Error> {
    let timeout = flags.get_one::<Duration>("timeout").copied().unwrap_or_default();
    super::block_on(async {
        let operator = &Operator::find(flags.get_one::<String>("job").map(String::as_str)).await?;
        let act = async {
            match name {
                "drain" => drain(operator, node(operator, flags)?).await,
                "resume" => resume(operator, node(operator, flags)?).await,
                "scale" => {
                    scale(operator, flags.get_one("ranks").copied().unwrap_or_default()).await
                }
                "checkpoint" => checkpoint(operator).await,
                _ => stop(operator).await,
            }
        };
        let late = |_| {
            Error::Failed(format!(
                "this is not done after {}, and may yet be; `reknit status` shows the job",
                Span(timeout)
            ))
        };
        let (line, mut fields) = tokio::time::timeout(timeout, act).await.map_err(late)??;
        (fields["version"], fields["job"]) = (1.into(), operator.job().into());
        super::print(&format!(
            "{}\n",
            if flags.get_flag("json") { fields.to_string() } else { one_line(&line) }
        ));
        Ok(0)
    })
}

fn node(operator: &Operator, flags: &ArgMatches) -> Result<NodeId, Error> {
    match (flags.get_one::<String>("node"), &operator.nodes[..]) {
        (Some(name), _) => Ok(NodeId::new(name)),
        (None, [only]) => Ok(only.clone()),
        (None, _) => {
            Err(Error::WrongCall("several of the job's nodes are on this machine; name one".into()))
        }
    }
}

/// Asks until a leader has granted it, or with `to_the_end` until it is done. Gives whether it is.
async fn ask(operator: &Operator, request: Request, to_the_end: bool) -> Result<bool, Error> {
    loop {
        match operator.ask(request.clone()).await? {
            Some(Reply::Done) => return Ok(true),
            Some(Reply::Underway) if !to_the_end => return Ok(false),
            Some(Reply::Refused(why)) => return Err(Error::Failed(why)),
            _ => tokio::time::sleep(ASK_EVERY).await,
        }
    }
}

async fn drain(operator: &Operator, node: NodeId) -> Done {
    ask(operator, Request::Drain(node.clone()), true).await?;
    Ok((format!("node {node} is drained; `reknit resume` brings it back"), json!({ "node": node })))
}

async fn resume(operator: &Operator, node: NodeId) -> Done {
    ask(operator, Request::Resume(node.clone()), false).await?;
    loop {
        if let Some(cluster_status) = operator.status().await?.cluster_status {
            let is_joining = cluster_status
                .seats
                .iter()
                .any(|it| it.node.as_ref() == Some(&node) && it.state == SeatState::Joining);
            let is_calm = matches!(cluster_status.activity, Activity::Training | Activity::Running)
                && !is_joining;
            let gone = || Error::Failed(format!("node {node} has left the job"));
            let report = cluster_status.nodes.iter().find(|it| it.node == node).ok_or_else(gone)?;
            let fields = json!({ "node": node, "seats": report.seats });
            let seats =
                numbers("seat", &report.seats.iter().map(|seat| seat.0).collect::<Vec<_>>());
            match report.state {
                NodeState::Seated if is_calm => {
                    return Ok((format!("node {node} has {seats}"), fields));
                }
                NodeState::Spare if is_calm => {
                    return Ok((format!("node {node} waits as a spare"), fields));
                }
                NodeState::Quarantined => {
                    return Err(Error::Failed(format!(
                        "node {node} has failed its check; `reknit events` says why"
                    )));
                }
                // A leader has died before the node had passed.
                NodeState::Drained | NodeState::Barred => {
                    _ = ask(operator, Request::Resume(node.clone()), false).await?
                }
                _ => {}
            }
        }
        tokio::time::sleep(ASK_EVERY).await;
    }
}

async fn scale(operator: &Operator, ranks: u32) -> Done {
    ask(operator, Request::Scale(ranks), true).await?;
    Ok((format!("the job has {}", count(ranks, "rank")), json!({ "ranks": ranks })))
}

async fn checkpoint(operator: &Operator) -> Done {
    let ((_, mut feed), mut begun) = (operator.follow(None).await?, None);
    ask(operator, Request::Checkpoint, false).await?;
    while let Some(told) = feed.next().await {
        let is_ours = |step| begun.is_some_and(|begun| step >= begun);
        match told.entry() {
            Entry::CheckpointBegun { step } => begun = begun.or(Some(step)),
            Entry::CheckpointSaved { step, path } if is_ours(step) => {
                return Ok((path.clone(), json!({ "step": step, "path": path })));
            }
            Entry::CheckpointFailed { step, .. } if is_ours(step) => {
                return Err(Error::Failed(told.line.unwrap_or_default()));
            }
            // A new epoch drops a checkpoint that is on its way, and a new leader may not have heard.
            Entry::Plan(_) | Entry::NodeLeads(_) | Entry::NodeSeated(_) | Entry::NodeSpare(_) => {
                _ = ask(operator, Request::Checkpoint, false).await?
            }
            _ => {}
        }
    }
    Err(Error::Failed(
        "the job, or its agent on this node, has ended before the checkpoint was saved".into(),
    ))
}

async fn stop(operator: &Operator) -> Done {
    let (_, mut feed) = operator.follow(None).await?;
    let mut last_word = None;
    let listen = async {
        while let Some(told) = feed.next().await {
            if let Entry::Ended(end) = told.entry() {
                last_word = Some((end.outcome, told.line.unwrap_or_default()));
            }
        }
    };
    // A leader may die before the job has ended, and the next must be asked too.
    let keep_asking = async {
        let _ = ask(operator, Request::Stop, true).await;
        std::future::pending().await
    };
    tokio::select! {
        () = keep_asking => {}
        () = listen => {}
    }
    match last_word {
        Some((outcome, line)) => Ok((line, json!({ "outcome": outcome }))),
        None => Err(Error::Failed(
            "the agent on this node has gone before the job's end; look on another".into(),
        )),
    }
}
