//! `reknit._native`: a worker's link to its runner, its progress page, and its communicators.
//!
//! Nothing here knows of tensors. Every wait releases the GIL.

mod communicator;
mod connection;
mod express;
mod link;
mod mesh;
mod pieces;
mod plan;
mod post;
mod progress_page;
mod shelf;
mod socket;

use pyo3::exceptions::{PyBaseException, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pyo3::create_exception!(
    reknit,
    Interrupted,
    PyBaseException,
    "A worker was lost, so this collective or step cannot complete. `with step` absorbs it."
);
pyo3::create_exception!(
    reknit,
    UsageError,
    PyValueError,
    "The script asks for something that cannot work, however often it is tried."
);
pyo3::create_exception!(
    reknit,
    Starved,
    PyRuntimeError,
    "The runner lacks the files or the memory for a group, so all of its workers fail alike."
);

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Interrupted", module.py().get_type::<Interrupted>())?;
    module.add("UsageError", module.py().get_type::<UsageError>())?;
    module.add("Starved", module.py().get_type::<Starved>())?;
    module.add("SOCKET_VARIABLE", reknit_protocol::wire::SOCKET_VARIABLE)?;
    module.add("WORKER_VARIABLE", reknit_protocol::wire::WORKER_VARIABLE)?;
    module.add("REHEARSAL_VARIABLE", reknit_protocol::wire::REHEARSAL_VARIABLE)?;
    module.add("MAX_SECTION_DEPTH", reknit_protocol::runner::MAX_SECTION_DEPTH)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<link::Link>()?;
    module.add_class::<plan::PlanView>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<communicator::Pending>()?;
    module.add_class::<express::Express>()?;
    module.add_class::<pieces::Pieces>()?;
    module.add_class::<post::Post>()?;
    module.add_class::<progress_page::ProgressPage>()?;
    module.add_class::<progress_page::Ticket>()?;
    module.add_class::<mesh::MeshView>()?;
    module.add_class::<shelf::Shelf>()?;
    module.add_function(wrap_pyfunction!(communicator::checksum, module)?)
}
