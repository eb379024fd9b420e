//! The agent's side of an operator's connection, from this node or through another's agent.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use reknit_network::link;
use reknit_network::peers::{Pipe, Service};
use reknit_protocol::{NodeId, wire};
use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;
use tokio::sync::Semaphore;
use tokio::sync::broadcast::error::RecvError;

use super::{Call, Identity, SOCKET_PREFIX};
use crate::bench;
use crate::injection;
use crate::status_cache::{StatusCache, Told};

/// Further ones wait, so that they cannot use up the agent's file descriptors.
const MAX_CLIENTS: usize = 128;

pub fn listen(status_cache: Rc<StatusCache>) -> io::Result<()> {
    let listener =
        UnixListener::bind(format!("\0{SOCKET_PREFIX}{}", uuid::Uuid::new_v4().simple()))?;
    let room = Arc::new(Semaphore::new(MAX_CLIENTS));
    tokio::task::spawn_local(async move {
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let (mut stream, status_cache) =
                (link::accept(&listener).await, Rc::clone(&status_cache));
            tokio::task::spawn_local(async move {
                let _place = place;
                wire::agree(link::welcome(&mut stream).await?.versions, wire::VERSIONS)?;
                attend(Box::new(stream), status_cache).await
            });
        }
    });
    Ok(())
}

/// For a client that is known to be trusted.
pub async fn attend(mut pipe: Pipe, status_cache: Rc<StatusCache>) -> Result<(), link::Error> {
    loop {
        let call = tokio::time::timeout(link::PATIENCE, link::read(&mut pipe)).await;
        match call.map_err(io::Error::from)?? {
            Call::Who => {
                let identity = status_cache.with(|job| Identity {
                    job: job.name.clone(),
                    run: job.plan.as_ref().map(|plan| plan.start.run),
                    node: job.node.clone(),
                });
                link::write(&mut pipe, &identity).await?
            }
            Call::Status => link::write(&mut pipe, &status_cache.status().await).await?,
            Call::Ask(request) => {
                let _unsent = status_cache.unsent.subscribe();
                link::write(&mut pipe, &status_cache.ask(request).await).await?
            }
            Call::Follow => return follow(pipe, &status_cache).await,
            Call::Drill(injection) => {
                return injection::undergo(pipe, injection, &status_cache).await;
            }
            Call::Bench(errand) => return bench::agents::serve(pipe, errand, &status_cache).await,
            Call::Via(node) if status_cache.with(|job| job.node == node) == Some(true) => {
                link::write(&mut pipe, &Ok::<(), String>(())).await?
            }
            Call::Via(node) => {
                let other = dial(&node, &status_cache).await;
                link::write(&mut pipe, &other.as_ref().map(drop)).await?;
                let Ok(mut other) = other else { continue };
                let _unsent = status_cache.unsent.subscribe();
                return Ok(tokio::io::copy_bidirectional(&mut pipe, &mut other).await.map(drop)?);
            }
        }
    }
}

async fn dial(node: &NodeId, status_cache: &StatusCache) -> Result<Pipe, String> {
    let contact = status_cache.with(|job| job.plan.as_ref()?.contact(node).cloned()).flatten();
    let (Some(contact), Some((trust, _))) =
        (contact, status_cache.reach().and_then(|reach| reach.network))
    else {
        return Err(format!("node {node} has no seats"));
    };
    let stream = trust.connect(&contact.address, Service::Operator).await;
    Ok(stream.map_err(|error| format!("node {node} cannot be reached: {error}"))?.into_pipe())
}

/// A client that falls behind misses events, and holds nobody up.
async fn follow(mut pipe: Pipe, status_cache: &StatusCache) -> Result<(), link::Error> {
    let (Some((recent, mut feed)), _unsent) =
        (status_cache.follow(), status_cache.unsent.subscribe())
    else {
        return Ok(());
    };
    for told in recent.into_iter().map(Some).chain([None]) {
        link::write(&mut pipe, &told).await?;
    }
    loop {
        tokio::select! {
            told = feed.recv() => match told {
                Ok(told) => link::write(&mut pipe, &Some::<&Told>(&told)).await?,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            },
            _ = pipe.read_u8() => return Ok(()),
        }
    }
}
