//! Joins the nodes of a benchmark by tunnels like those of a job, with no store and no leader.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use reknit_base::runtime::within;
use reknit_network::peers::tunnel::{self, Options};
use reknit_network::peers::{self, Trust};
use reknit_protocol::{Address, Epoch, NodeId, Tunnel};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::{Bench, Row, Wire};

const NEXT_TRY: Duration = Duration::from_millis(100);
const DIFFERS: &str =
    "was given other flags or another host file; run the same command on each host";

pub struct Rendezvous {
    pub listener: TcpListener,
    /// Where each node listens.
    pub addresses: Vec<Address>,
    pub trust: Trust,
    pub encrypt: Option<bool>,
}

fn name(wire: Wire) -> String {
    format!("{:?} {}", wire.ranks, wire.for_messages)
}

impl Rendezvous {
    pub async fn run(self, bench: &Bench, on_row: &mut impl AsyncFnMut(Row)) -> Result<(), String> {
        let Self { listener, addresses, trust, encrypt } = self;
        peers::allow_bursts(&listener);
        let (node, partitions) = (NodeId::new(&bench.node.to_string()), watch::channel(0).1);
        let cuts = mpsc::unbounded_channel().0;
        let patience = watch::channel(bench.timeout).1;
        let options = Options { node, trust, encrypt, patience, cuts, partitions };
        let host = |node: usize| addresses.get(node).map_or("a host", |address| &address.host);
        // In the place of an epoch, so that nodes which would measure different things do not meet.
        let epoch = Epoch(twox_hash::XxHash3_64::oneshot(
            format!("{:?}", (&bench.series, &bench.nodes)).as_bytes(),
        ));

        let mut missing = bench.wires();
        missing.retain(|_, node| *node != bench.node);
        let mut opening = JoinSet::new();
        for (&wire, &node) in missing.iter().filter(|(_, node)| **node > bench.node) {
            let address = addresses.get(node).cloned().ok_or("a host has no address")?;
            let (tunnel, options) =
                (Tunnel { epoch, group: name(wire), peer: options.node.clone() }, options.clone());
            opening.spawn_local(async move {
                loop {
                    match tunnel::dial(address.clone(), None, tunnel.clone(), options.clone()).await
                    {
                        Ok(stream) => return Ok(Some((tunnel, stream))),
                        Err(error) if error.is_hopeless() => {
                            return Err(format!("{}: {error}", address.host));
                        }
                        Err(_) => tokio::time::sleep(NEXT_TRY).await,
                    }
                }
            });
        }
        let (mut ends, mut relays) = (BTreeMap::new(), JoinSet::new());
        let meet = async {
            while !missing.is_empty() {
                let opened = tokio::select! {
                    Some(opened) = opening.join_next() => opened.map_err(|error| error.to_string())??,
                    stream = peers::accept(&listener) => {
                        let answered = tunnel::answer(stream, options.clone());
                        opening.spawn_local(async { Ok(answered.await.ok().map(|(said, stream)| (said.tunnel, stream))) });
                        None
                    }
                };
                let Some((tunnel, stream)) = opened else { continue };
                if tunnel.epoch != epoch {
                    return Err(format!(
                        "{} {DIFFERS}",
                        host(tunnel.peer.as_str().parse().unwrap_or(usize::MAX))
                    ));
                }
                if let Some((wire, _)) =
                    missing.extract_if(.., |&wire, _| name(wire) == tunnel.group).next()
                {
                    let (ranks, ours) = UnixStream::pair().map_err(|error| error.to_string())?;
                    ends.insert(wire, ranks.into());
                    relays.spawn_local(tunnel::relay(ours.into(), stream, options.clone()));
                }
            }
            Ok(())
        };
        within(bench.timeout, meet).await.unwrap_or_else(|| {
            let late = missing.values().next().map_or("a host", |&node| host(node));
            let waited = reknit_protocol::Span(bench.timeout);
            Err(format!("{late} has not come within {waited}; run the same command there, with the same secret"))
        })?;
        drop(listener);
        bench.run(ends, on_row).await?;
        // The other nodes may not have this one's last bytes yet.
        within(bench.timeout, relays.join_all()).await;
        Ok(())
    }
}
