//! Connections to workers, to other nodes and to HTTP servers.

pub mod http;
pub mod kubernetes;
pub mod link;
pub mod peers;
