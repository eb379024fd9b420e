//! The agent: it runs the leader for one runner's job, and puts its plans through the store.

use std::time::Duration;

use reknit_policies::{Layout, Policy, PolicyPlanner};
use reknit_protocol::leader::{Input, Leader, Output, Timeouts};
use reknit_protocol::{Action, Event, FromAgent, Plan, Register, ToAgent, Wishes, wire};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::Instant;

use crate::link;
use crate::store::{self, Entry, MemoryStore, Store};

const PLAN_KEY: &str = "plan";
const HALT_TIMEOUT: Duration = Duration::from_secs(10);
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Link(#[from] link::Error),
    #[error(transparent)]
    Wire(#[from] wire::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Layout(#[from] reknit_policies::LayoutError),
    #[error("the planner drew up a plan that must not be used: {0}")]
    Flawed(#[from] reknit_policies::Flaw),
    #[error("the runner did not register")]
    NotRegistered,
}

/// Greets a runner and learns what job it has.
pub async fn register(stream: &mut UnixStream) -> Result<Register, Error> {
    wire::agree(link::welcome(stream).await?.versions, wire::VERSIONS)?;
    match tokio::time::timeout(link::PATIENCE, link::read(stream)).await {
        Ok(Ok(ToAgent::Register(register)))
            if register.seats as usize <= reknit_comm::MAX_MEMBERS =>
        {
            Ok(*register)
        }
        _ => Err(Error::NotRegistered),
    }
}

/// Leads the job until its runner hangs up. `defaults` stand where the runner has no wish.
pub async fn lead(
    stream: UnixStream,
    register: Register,
    defaults: Wishes,
    mut tell: impl FnMut(&Event),
) -> Result<(), Error> {
    let Register { node, seats, wishes, standing, .. } = register;
    let layout = Layout::new(&[(node, seats)], 1)?;
    let policy = Policy {
        on_failure: wishes.on_failure.or(defaults.on_failure).unwrap_or(Action::Auto),
        max_restarts: wishes.max_restarts.or(defaults.max_restarts).unwrap_or(0),
    };
    let join = wishes.join_timeout.or(defaults.join_timeout).unwrap_or(JOIN_TIMEOUT);
    let (planner, timeouts) =
        (PolicyPlanner::new(layout.clone(), policy), Timeouts { halt: HALT_TIMEOUT, join });

    let (store, began) = (MemoryStore::default(), Instant::now());
    let mut leader = match standing {
        Some(standing) => {
            store.compare_and_swap(PLAN_KEY, None, wire::encode(&standing.plan)?).await?;
            Leader::take_over(planner, timeouts, standing, began.elapsed())
        }
        None => Leader::new(planner, timeouts),
    };
    let mut plans = store.watch(PLAN_KEY).await?;

    let (mut reader, mut writer) = stream.into_split();
    let (sender, mut messages) = mpsc::channel(256);
    tokio::spawn(async move {
        while let Ok(message) = link::read::<ToAgent>(&mut reader).await
            && sender.send(message).await.is_ok()
        {}
    });

    loop {
        while let Some(output) = leader.poll() {
            match output {
                Output::Store(plan) => {
                    publish(&store, &layout, &plan).await?;
                    relay_plan(&mut plans, &mut writer).await?;
                    leader.handle(Input::Stored, began.elapsed());
                }
                Output::Order(_, order) => {
                    link::write(&mut writer, &FromAgent::Order(order)).await?
                }
                Output::Event(event) => {
                    tell(&event);
                    link::write(&mut writer, &FromAgent::Event(event)).await?;
                }
            }
        }
        let input = tokio::select! {
            message = messages.recv() => match message {
                Some(ToAgent::Notice(worker, notice)) => Input::Notice(worker, notice),
                Some(ToAgent::Ended(outcome)) => Input::End(outcome),
                Some(ToAgent::Register(_)) | None => break,
            },
            () = crate::commands::sleep_until(leader.deadline().map(|due| began + due)) => Input::Tick,
        };
        leader.handle(input, began.elapsed());
    }
    let _ = writer.shutdown().await;
    Ok(())
}

/// Writes a plan, if it is a sound child of the one that the store holds.
async fn publish(store: &impl Store, layout: &Layout, plan: &Plan) -> Result<(), Error> {
    let entry = store.get(PLAN_KEY).await?;
    let parent: Option<Plan> =
        entry.as_ref().map(|entry| wire::decode(&entry.value)).transpose()?;
    reknit_policies::check(layout, parent.as_ref(), plan)?;
    store
        .compare_and_swap(PLAN_KEY, entry.map(|entry| entry.revision), wire::encode(plan)?)
        .await?;
    tracing::debug!(epoch = plan.epoch.0, phase = "plan", "stored");
    Ok(())
}

/// The runner gets what the store holds, not what the leader meant to write.
async fn relay_plan(
    plans: &mut UnboundedReceiver<Entry>,
    writer: &mut OwnedWriteHalf,
) -> Result<(), Error> {
    if let Some(entry) = plans.recv().await {
        link::write(writer, &FromAgent::Plan(wire::decode(&entry.value)?)).await?;
    }
    Ok(())
}
