//! A group's sends and receives as Python sees them. A peer is connected when it is first named.

use std::sync::Arc;

use pyo3::prelude::*;
use reknit_comm::{DType, Message};
use reknit_protocol::{NodeId, ToRunner, Tunnel};

use crate::UsageError;
use crate::communicator::{Context, Pending, Raw, span};

#[pyclass(frozen, module = "reknit._native")]
pub struct Post {
    pub inner: Arc<reknit_comm::Post>,
    pub context: Context,
    pub name: String,
    pub rank: usize,
    /// The node of each rank.
    pub nodes: Vec<NodeId>,
}

#[pymethods]
impl Post {
    /// Starts a send or a receive. Only a receive may name no peer.
    fn submit(
        &self,
        py: Python<'_>,
        sends: bool,
        data: Raw,
        dtype: &str,
        tag: i64,
        peer: Option<usize>,
    ) -> PyResult<Pending> {
        self.context.check_owner()?;
        let size = self.nodes.len();
        if let Some(peer) = peer.filter(|&peer| peer >= size) {
            return Err(UsageError::new_err(format!(
                "there is no rank {peer} in a group of {size}"
            )));
        }
        for peer in peer.map_or(0..size, |peer| peer..peer + 1) {
            if !self.inner.is_connected(peer) {
                self.connect(py, peer)?;
            }
        }
        let dtype = DType::from_name(dtype).unwrap_or(DType::U8);
        let message = Message { data: span(data), dtype, tag, peer };
        self.context
            .pending(py, if sends { self.inner.send(message) } else { self.inner.receive(message) })
    }

    fn abort(&self) -> PyResult<()> {
        self.context.check_owner().map(|()| self.inner.abort())
    }
}

impl Post {
    fn connect(&self, py: Python<'_>, peer: usize) -> PyResult<()> {
        let (epoch, node) = (self.context.epoch, &self.nodes[peer]);
        let name =
            format!("{} between {} and {}", self.name, self.rank.min(peer), self.rank.max(peer));
        let request = if *node == self.nodes[self.rank] {
            ToRunner::Pipe { epoch, name }
        } else {
            ToRunner::Tunnel(Tunnel { epoch, group: name, peer: node.clone() })
        };
        self.inner.connect(peer, self.context.connection.ask_for_fd(py, epoch, &request)?);
        Ok(())
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        // In a forked child, the thread that was left behind may have held the lock.
        if self.context.check_owner().is_err() {
            std::mem::forget(Arc::clone(&self.inner));
        }
    }
}
