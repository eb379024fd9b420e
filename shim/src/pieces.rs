//! Many small stretches of memory, which one call copies into one and back.

use pyo3::prelude::*;
use reknit_comm::Tape;

use crate::communicator::{Raw, span};

#[pyclass(frozen, module = "reknit._native")]
pub struct Pieces(Vec<Raw>);

#[pymethods]
impl Pieces {
    #[new]
    fn new(pieces: Vec<Raw>) -> Self {
        Self(pieces)
    }

    fn gather(&self, whole: Raw) {
        self.tape().play(span(whole));
    }

    fn scatter(&self, whole: Raw) {
        self.tape().record(span(whole));
    }
}

impl Pieces {
    fn tape(&self) -> Tape {
        Tape::new(self.0.iter().copied().map(span))
    }
}
