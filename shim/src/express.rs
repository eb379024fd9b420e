//! The shortest way for the commonest call: a blocking all-reduce, and its note in the progress page.

use std::time::Duration;

use pyo3::prelude::*;
use reknit_comm::{DType, Operation, ReduceOp};

use crate::communicator::{Communicator, span};
use crate::progress_page::{ProgressPage, Ticket};

/// For one group in one epoch.
#[pyclass(frozen, module = "reknit._native")]
pub struct Express {
    communicator: Py<Communicator>,
    progress_page: Py<ProgressPage>,
    ticket: Ticket,
}

#[pymethods]
impl Express {
    #[new]
    fn new(
        communicator: Py<Communicator>,
        progress_page: Py<ProgressPage>,
        group: &str,
        timeout: Duration,
    ) -> Self {
        let ticket = progress_page.get().blank_ticket("all_reduce", group, timeout);
        Self { communicator, progress_page, ticket }
    }

    /// False, with nothing done, for a type or an operation that it does not know.
    fn all_reduce(
        &self,
        py: Python<'_>,
        address: usize,
        bytes: usize,
        dtype: &str,
        op: &str,
        in_backward: bool,
    ) -> PyResult<bool> {
        let (Some(dtype), Some(op)) = (DType::from_name(dtype), ReduceOp::from_name(op)) else {
            return Ok(false);
        };
        let (Communicator { inner, context }, progress_page) =
            (self.communicator.get(), self.progress_page.get());
        context.check_owner()?;
        let operation = Operation::AllReduce { data: span((address, bytes)), dtype, op };
        let is_waiting = progress_page.call_and_wait(&self.ticket, in_backward);
        let result = py.detach(move || inner.run(&operation));
        let result = result.map(|()| true).map_err(|error| context.explain(py, error));
        if is_waiting {
            progress_page.end_wait();
        }
        result
    }
}
