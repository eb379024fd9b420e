//! A communicator as Python sees it: collectives on raw memory, and their errors as exceptions.

#![allow(unsafe_code)]

use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use reknit_comm::{Clock, DType, Error, Kind, Operation, ReduceOp, Span};
use reknit_protocol::Epoch;

use crate::connection::{Connection, dismissal, interruption};
use crate::{Starved, UsageError};

/// An address and a length in bytes. The package keeps that memory alive until the work is done.
pub type Raw = (usize, usize);

/// What it takes to say what a communicator's error means for the script.
#[derive(Clone)]
pub struct Context {
    pub connection: Arc<Connection>,
    pub epoch: Epoch,
    pub timeout: Duration,
    /// A forked child, such as a loader process, has neither the memory nor the threads.
    owner: u32,
}

impl Context {
    pub fn new(connection: &Arc<Connection>, epoch: Epoch, timeout: Duration) -> Self {
        Self { connection: Arc::clone(connection), epoch, timeout, owner: std::process::id() }
    }

    pub fn check_owner(&self) -> PyResult<()> {
        if self.owner == std::process::id() {
            return Ok(());
        }
        Err(UsageError::new_err(
            "a worker's child, such as a loader process, cannot take part in collectives",
        ))
    }

    pub fn pending(
        &self,
        py: Python<'_>,
        started: Result<reknit_comm::Pending, Error>,
    ) -> PyResult<Pending> {
        let inner = started.map_err(|error| self.explain(py, error))?;
        Ok(Pending { inner, context: self.clone() })
    }

    pub fn explain(&self, py: Python<'_>, error: Error) -> PyErr {
        if let Error::Mismatch { mine, theirs, .. } = &error
            && theirs.kind == Kind::Close
            && mine.kind != Kind::Close
        {
            // It has left its loop alone and is about to exit, which is an ordinary fault.
            let (mut clock, epoch, timeout) = (Clock::default(), Some(self.epoch), self.timeout);
            if let Err(error) = self
                .connection
                .wait(py, |s| (epoch <= s.halted || clock.now() > timeout).then_some(()))
            {
                return error;
            }
        }
        match self.connection.with(|state| (state.dismissed, Some(self.epoch) <= state.halted)) {
            (true, _) => dismissal(),
            (_, true) if !matches!(error, Error::Invalid(_)) => interruption(),
            _ if matches!(error, Error::Mismatch { .. } | Error::Invalid(_)) => {
                UsageError::new_err(error.to_string())
            }
            _ if matches!(error, Error::NoSocket(_)) => Starved::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        }
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Communicator {
    pub inner: Arc<reknit_comm::Communicator>,
    pub context: Context,
}

#[pymethods]
impl Communicator {
    /// Runs a collective, or starts it if `background`. An in-place one names only `outputs`.
    #[expect(
        clippy::too_many_arguments,
        reason = "one call for each collective keeps Python's part small"
    )]
    fn submit(
        &self,
        py: Python<'_>,
        kind: &str,
        inputs: Vec<Raw>,
        outputs: Vec<Raw>,
        dtype: &str,
        op: &str,
        root: usize,
        background: bool,
    ) -> PyResult<Option<Pending>> {
        self.context.check_owner()?;
        let operation = operation(kind, spans(inputs), spans(outputs), dtype, op, root)?;
        let explain = |error| self.context.explain(py, error);
        if background {
            return self.context.pending(py, self.inner.start(operation)).map(Some);
        }
        py.detach(move || self.inner.run(&operation)).map(|()| None).map_err(explain)
    }

    /// Gives every rank's short message, in rank order.
    fn exchange(&self, py: Python<'_>, message: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        self.context.check_owner()?;
        let messages = py.detach(|| self.inner.vote(Kind::Exchange, message));
        messages.map_err(|error| self.context.explain(py, error))
    }

    fn abort(&self) -> PyResult<()> {
        self.context.check_owner().map(|()| self.inner.abort())
    }
}

impl Communicator {
    pub fn new(inner: Arc<reknit_comm::Communicator>, context: Context) -> Self {
        Self { inner, context }
    }

    pub fn count(
        &self,
        py: Python<'_>,
        kind: Kind,
        ballot: &[u8],
        fold: fn(&[Vec<u8>]) -> Option<Vec<u8>>,
    ) -> PyResult<Vec<u8>> {
        self.context.check_owner()?;
        let sum = py.detach(|| self.inner.count(kind, ballot, &fold));
        sum.map_err(|error| self.context.explain(py, error))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // In a forked child, the address of the mapping may be another's by now.
        if self.context.owner != std::process::id() {
            std::mem::forget(Arc::clone(&self.inner));
        }
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Pending {
    inner: reknit_comm::Pending,
    context: Context,
}

#[pymethods]
impl Pending {
    fn is_done(&self) -> bool {
        self.inner.is_done()
    }

    /// Waits until the memory is no longer in use, and says whether the collective succeeded.
    fn finish(&self, py: Python<'_>) -> bool {
        py.detach(|| self.inner.wait()).is_ok()
    }

    /// For a receive, gives the rank that has sent.
    fn wait(&self, py: Python<'_>) -> PyResult<usize> {
        py.detach(|| self.inner.source()).map_err(|error| self.context.explain(py, error))
    }
}

pub fn span((address, len): Raw) -> Span {
    // SAFETY: see `Raw`; the module is private to the package.
    unsafe { Span::new(address as *mut u8, len) }
}

fn spans(raw: Vec<Raw>) -> Vec<Span> {
    raw.into_iter().map(span).collect()
}

fn operation(
    kind: &str,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    dtype: &str,
    op: &str,
    root: usize,
) -> PyResult<Operation> {
    let cannot = |what: String| {
        UsageError::new_err(format!("{kind} on the reknit backend does not take {what}"))
    };
    let op = ReduceOp::from_name(op).ok_or_else(|| cannot(format!("ReduceOp.{op}")))?;
    let reducible = || DType::from_name(dtype).ok_or_else(|| cannot(format!("tensors of {dtype}")));
    let dtype = DType::from_name(dtype).unwrap_or(DType::U8);
    Ok(match (Kind::from_name(kind), &inputs[..], &outputs[..]) {
        (Some(Kind::Barrier), [], []) => Operation::Barrier,
        (Some(Kind::AllReduce), [], &[data]) => {
            Operation::AllReduce { data, dtype: reducible()?, op }
        }
        (Some(Kind::Reduce), [], &[data]) => {
            Operation::Reduce { data, dtype: reducible()?, op, root }
        }
        (Some(Kind::AllToAll), ..) => Operation::AllToAll { inputs, outputs, dtype },
        (Some(Kind::Broadcast), [], _) => Operation::Broadcast { parts: outputs, dtype, root },
        (Some(Kind::Transfer), [], _) => Operation::Transfer { parts: outputs, root },
        (Some(Kind::AllGather), &[input], _) => {
            Operation::Gather { input, outputs, dtype, root: None }
        }
        (Some(Kind::Gather), &[input], _) => {
            Operation::Gather { input, outputs, dtype, root: Some(root) }
        }
        (Some(Kind::Scatter), _, &[output]) => Operation::Scatter { inputs, output, dtype, root },
        (Some(Kind::ReduceScatter), _, &[output]) => {
            Operation::ReduceScatter { inputs, output, dtype: reducible()?, op }
        }
        _ => return Err(PyValueError::new_err(format!("{kind} takes one tensor on each rank"))),
    })
}

/// A 64-bit checksum of `text` and then of each stretch of memory.
#[pyfunction]
pub fn checksum(py: Python<'_>, text: &[u8], memory: Vec<Raw>) -> u64 {
    py.detach(|| {
        let mut hasher = twox_hash::XxHash3_64::new();
        hasher.write(text);
        memory.into_iter().for_each(|raw| span(raw).hash_into(&mut hasher));
        hasher.finish()
    })
}
