//! Connections between nodes: where to listen, whom to trust, and the two kinds of traffic.

mod links;
mod plane;
mod secret;
mod site;
mod trust;
pub mod tunnel;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

pub use links::{LinkNews, Links};
pub use plane::Plane;
use rustix::net::sockopt;
pub use secret::new_secret;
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

/// BBR paces a connection at the rate that it has seen, which for a collective's bursts is too low.
/// Pacing stays on once it has begun, so this is for a listener, or a socket that has yet to connect.
pub fn allow_bursts(socket: &impl AsFd) {
    if sockopt::tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr")) {
        let choose = |name| sockopt::set_tcp_congestion(socket, name);
        let _ = choose("cubic").or_else(|_| choose("reno"));
    }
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
