//! Many small stretches of memory, which one call copies into one and back.

use pyo3::prelude::*;
use reknit_comm::Span;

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
        self.places_in(whole).for_each(|(piece, place)| place.copy_from(piece));
    }

    fn scatter(&self, whole: Raw) {
        self.places_in(whole).for_each(|(piece, place)| piece.copy_from(place));
    }
}

impl Pieces {
    fn places_in(&self, whole: Raw) -> impl Iterator<Item = (Span, Span)> {
        self.0.iter().map(|&raw| span(raw)).scan(span(whole), |rest, piece| {
            Some((piece, std::mem::replace(rest, rest.part(piece.len(), usize::MAX))))
        })
    }
}
