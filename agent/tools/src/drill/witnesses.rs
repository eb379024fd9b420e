//! Follows the job's events through several nodes, since a drill may cut any of them off.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use reknit_base::error::Error;
use reknit_node::operator::{Feed, Operator};
use reknit_node::status_cache::Told;
use reknit_protocol::NodeId;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

const REDIAL: Duration = Duration::from_millis(200);

type Heard = (Instant, Told);

pub(super) struct Witnesses {
    seen: HashSet<u64>,
    heard: UnboundedReceiver<Heard>,
    _tasks: JoinSet<()>,
}

impl Witnesses {
    pub(super) async fn call(operator: &Rc<Operator>, nodes: Vec<NodeId>) -> Result<Self, Error> {
        let ((sender, heard), mut seen, mut _tasks) =
            (mpsc::unbounded_channel(), HashSet::new(), JoinSet::new());
        for node in nodes {
            let (past, feed) = operator.follow(Some(&node)).await?;
            seen.extend(past.iter().map(|told| told.id));
            _tasks.spawn_local(listen(Rc::clone(operator), node, feed, sender.clone()));
        }
        Ok(Self { seen, heard, _tasks })
    }

    /// The next event that none has told of before, with its time by this machine's clock.
    pub(super) fn poll(&mut self) -> Option<Heard> {
        std::iter::from_fn(|| self.heard.try_recv().ok())
            .find(|(_, told)| self.seen.insert(told.id))
    }
}

async fn listen(
    operator: Rc<Operator>,
    node: NodeId,
    mut feed: Feed,
    heard: UnboundedSender<Heard>,
) {
    let pass_on = |told: Told| {
        drop(heard.send((Instant::now().checked_sub(told.age).unwrap_or_else(Instant::now), told)))
    };
    loop {
        while let Some(told) = feed.next().await {
            pass_on(told);
        }
        tokio::time::sleep(REDIAL).await;
        if let Ok((missed, next)) = operator.follow(Some(&node)).await {
            missed.into_iter().for_each(pass_on);
            feed = next;
        }
    }
}
