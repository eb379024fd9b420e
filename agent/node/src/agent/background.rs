//! What the leader has this node do, while its agent goes on: a reboot, its check, a pair's test.

use std::os::unix::net::UnixStream;
use std::rc::Rc;

use reknit_protocol::{News, PairTest, RunId};

use super::Session;
use crate::health::{Depth, sums};

impl Session<'_> {
    pub(super) fn reboot(&mut self, run: RunId, block: u32) {
        let Some(rebooter) = self.cluster.as_ref().and_then(|cluster| cluster.rebooter.clone())
        else {
            return;
        };
        let reboot = rebooter.reboot(self.node.clone(), run, block);
        self.is_rebooting = true;
        self.say("this node runs its reboot action".into());
        self.background.spawn_local(async { reboot.await.err().map(News::RebootFailed) });
    }

    pub(super) fn check(&mut self) {
        let (health, timeout) = (Rc::clone(&self.host.health), self.timeouts.check);
        self.background.spawn_local(async move {
            Some(News::Checked(health.check(Depth::Full, timeout).await))
        });
    }

    pub(super) fn test_with_peer(&mut self, test: PairTest) {
        let Some(cluster) = &self.cluster else { return };
        let (round, timeout, rank) =
            (test.round, test.timeout, usize::from(test.peer.node < self.node));
        let socket = UnixStream::pair().map(|(ours, planes)| {
            cluster.plane.open_for_test(test, planes.into());
            ours
        });
        self.background.spawn_local(async move {
            let result = match socket {
                Ok(socket) => sums::with_peer(rank, socket.into(), timeout).await,
                Err(error) => Err(format!("no socket: {error}")),
            };
            Some(News::Paired(round, result))
        });
    }
}
