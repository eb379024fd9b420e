//! A benchmark whose ranks run in the agents of a job, for as long as the command's connections last.

use reknit_base::error::Error;
use reknit_network::link;
use reknit_network::peers::{Pipe, Trust};
use reknit_protocol::{Address, NodeId};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UnixStream};

use super::rendezvous::Rendezvous;
use super::{Bench, Row};
use crate::operator::{Call, Operator};
use crate::status_cache::StatusCache;

#[derive(Debug, Serialize, Deserialize)]
pub struct Errand {
    bench: Bench,
    encrypt: Option<bool>,
}

/// A row, the end, or why there are no more.
type Answer = Result<Option<Row>, String>;

/// The command's side. Each agent says where it listens, is told of the others, and sends its rows.
pub async fn run(
    operator: &Operator,
    nodes: &[NodeId],
    bench: &Bench,
    encrypt: Option<bool>,
    on_row: &mut impl AsyncFnMut(Row),
) -> Result<(), Error> {
    let failed = |node: usize, why: String| Error::Failed(format!("node {}: {why}", nodes[node]));
    let broke =
        |node| move |error: link::Error| failed(node, format!("its agent is gone ({error})"));
    let (mut streams, mut addresses): (Vec<UnixStream>, Vec<Address>) = Default::default();
    for (node, name) in nodes.iter().enumerate() {
        let call = Call::Bench(Errand { bench: Bench { node, ..bench.clone() }, encrypt });
        let mut stream = operator.reach(Some(name), &call).await?;
        let address: Result<Address, String> =
            link::read(&mut stream).await.map_err(broke(node))?;
        addresses.push(address.map_err(|why| failed(node, why))?);
        streams.push(stream);
    }
    for (node, stream) in streams.iter_mut().enumerate() {
        link::write(stream, &addresses).await.map_err(broke(node))?;
    }
    for (node, stream) in streams.iter_mut().enumerate() {
        while let Some(row) = link::read::<Answer>(stream)
            .await
            .map_err(broke(node))?
            .map_err(|why| failed(node, why))?
        {
            on_row(row).await;
        }
    }
    Ok(())
}

/// The agent's side.
pub async fn serve(
    mut pipe: Pipe,
    Errand { bench, encrypt }: Errand,
    status_cache: &StatusCache,
) -> Result<(), link::Error> {
    let listening = listen(&bench, encrypt, status_cache).await;
    link::write(&mut pipe, &listening.as_ref().map(|(_, address)| address)).await?;
    let Ok((listener, _)) = listening else { return Ok(()) };
    let addresses = tokio::time::timeout(link::PATIENCE, link::read(&mut pipe)).await;
    let addresses = addresses.map_err(std::io::Error::from)??;
    let trust = trust(status_cache);
    let (mut from_command, mut to_command) = tokio::io::split(pipe);
    let (hang_up, hung_up) = tokio::sync::oneshot::channel::<()>();
    let (sender, mut answers) = tokio::sync::mpsc::unbounded_channel::<Answer>();
    let listener = listener.into_std()?;
    // On a thread of its own, where relaying cannot delay a heartbeat.
    reknit_base::runtime::on_a_thread("bench", move || async move {
        let mut on_row = async |row| drop((bench.node == 0).then(|| sender.send(Ok(Some(row)))));
        let run = async {
            let listener = TcpListener::from_std(listener).map_err(|error| error.to_string())?;
            Rendezvous { listener, addresses, trust, encrypt }.run(&bench, &mut on_row).await
        };
        let result = tokio::select! {
            result = run => result,
            _ = hung_up => Ok(()),
        };
        let _ = sender.send(result.map(|()| None));
        Ok(())
    })?;
    loop {
        tokio::select! {
            Some(answer) = answers.recv() => link::write(&mut to_command, &answer).await?,
            _ = from_command.read_u8() => break,
        }
    }
    drop(hang_up);
    Ok(())
}

fn trust(status_cache: &StatusCache) -> Trust {
    status_cache
        .reach()
        .and_then(|reach| reach.network)
        .map_or_else(Trust::none, |(trust, _)| trust)
}

async fn listen(
    bench: &Bench,
    encrypt: Option<bool>,
    status_cache: &StatusCache,
) -> Result<(TcpListener, Address), String> {
    if status_cache.reach().is_some_and(|reach| reach.refuses_drills) {
        return Err("it runs with --no-drills, which also keeps benchmarks from its job".into());
    }
    if encrypt == Some(true) && !trust(status_cache).has_secret() {
        return Err("--encrypt-data needs a job with a secret".into());
    }
    bench.check()?;
    let host =
        status_cache.with(|job| Some(job.plan.as_ref()?.contact(&job.node)?.address.host.clone()));
    let host = host.flatten().filter(|host| !host.is_empty()).unwrap_or("127.0.0.1".into());
    let bind = async {
        let listener = TcpListener::bind((host.as_str(), 0)).await?;
        listener.local_addr().map(|address| (listener, address.port()))
    };
    let (listener, port) =
        bind.await.map_err(|error| format!("it cannot listen at {host}: {error}"))?;
    Ok((listener, Address { host, port }))
}
