//! The job's mesh as Python sees it.

use pyo3::prelude::*;
use reknit_protocol::{Mesh, MeshError, Seat};

use crate::UsageError;

#[pyclass(frozen, module = "reknit._native", name = "Mesh")]
pub struct MeshView(pub Mesh);

#[pymethods]
impl MeshView {
    /// For a job that reknit has not started. An empty text makes each seat a replica.
    #[new]
    fn parse(text: &str, seats: u32) -> PyResult<Self> {
        let mesh = if text.trim().is_empty() { Ok(Mesh::default()) } else { text.parse() };
        let refuse = |error: MeshError| UsageError::new_err(format!("REKNIT_MESH: {error}"));
        mesh.and_then(|mesh| mesh.fit(seats)).map(Self).map_err(refuse)
    }

    #[getter]
    fn dimensions(&self) -> Vec<(&'static str, u32)> {
        self.0.dimensions().map(|(name, size)| (name.name(), size)).collect()
    }

    #[getter]
    fn seats(&self) -> u32 {
        self.0.seats().unwrap_or_default()
    }

    #[getter]
    fn replicas(&self) -> u32 {
        self.0.replica_axis().size
    }

    fn replica_of(&self, seat: u32) -> u32 {
        self.0.replica_axis().coordinate(Seat(seat))
    }

    fn position_of(&self, seat: u32) -> u32 {
        self.0.replica_axis().group_number(Seat(seat))
    }

    /// The seats that hold the same state as this one, itself among them.
    fn copies_of(&self, seat: u32) -> Vec<u32> {
        self.0.replica_axis().group_of(Seat(seat)).map(|seat| seat.0).collect()
    }

    /// A seat's groups at full size, in the order in which it builds them.
    fn groups_of(&self, seat: u32) -> Vec<(&'static str, Vec<u32>)> {
        let axes = self.0.axes().into_iter();
        axes.map(|(name, axis)| (name.name(), axis.group_of(Seat(seat)).map(|s| s.0).collect()))
            .collect()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
