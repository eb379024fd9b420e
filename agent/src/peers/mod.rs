//! Connections between nodes: where to listen, whom to trust, and the two kinds of traffic.

mod links;
mod plane;
mod site;
mod trust;

use std::io;
use std::time::Duration;

pub use links::{LinkNews, Links};
pub use plane::{Options as PlaneOptions, Plane};
pub use site::{Hosting, Site, host_name, host_store, interface};
use tokio::net::{TcpListener, TcpStream};
pub use trust::{Pipe, Service, Trust, crypto};

/// How many connections may wait to be accepted. The kernel cuts it down to its own limit.
const BACKLOG: i32 = 16_384;

/// Hands a listener to the event loop of this thread.
pub fn adopt(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// The next client. After an error, such as no free file descriptor, it stays in the queue.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
