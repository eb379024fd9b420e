//! A stretch of memory that somebody else owns, such as a tensor's bytes or a slot of a channel.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::BorrowedFd;

use rustix::net::{RecvFlags, SendFlags};

/// Spans may overlap and may be shared with other processes, so they are never Rust references.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: whoever made the span promised that its memory stays valid, on whichever thread.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    ///
    /// `len` bytes at `start` must stay valid for as long as the span or an operation that was
    /// given it is in use, and writable if an operation writes to them.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.start
    }

    /// Up to `len` bytes from `offset` on: fewer, or none, where the span ends first.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset) }
    }

    /// Copies as many bytes as both spans have.
    pub(crate) fn copy_from(self, source: Self) {
        let len = self.len.min(source.len);
        if len > 0 && self.start != source.start {
            // SAFETY: both spans are valid for `len` bytes, and `copy` allows them to overlap.
            unsafe { std::ptr::copy(source.start, self.start, len) }
        }
    }

    pub(crate) fn write(self, bytes: &[u8]) {
        self.copy_from(Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() });
    }

    pub(crate) fn read(self, bytes: &mut [u8]) {
        Self { start: bytes.as_mut_ptr(), len: bytes.len() }.copy_from(self);
    }

    /// Sends as much of a span that is not empty as the socket takes at once.
    pub(crate) fn send(self, socket: BorrowedFd<'_>) -> rustix::io::Result<usize> {
        // SAFETY: the span is valid, and the slice lives only for the system call.
        let bytes = unsafe { std::slice::from_raw_parts(self.start, self.len) };
        rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
    }

    pub(crate) fn receive(self, socket: BorrowedFd<'_>) -> rustix::io::Result<usize> {
        // SAFETY: as in `send`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.start, self.len) };
        Ok(rustix::net::recv(socket, bytes, RecvFlags::DONTWAIT)?.0)
    }
}

/// Spans that are read or written piece by piece, as if they lay end to end.
pub(crate) struct Tape(Vec<Span>);

impl Tape {
    pub(crate) fn new(mut spans: Vec<Span>) -> Self {
        spans.reverse();
        Self(spans)
    }

    /// Fills `slot` with the next bytes.
    pub(crate) fn play(&mut self, slot: Span) {
        self.wind(slot, |piece, slot| slot.copy_from(piece));
    }

    /// Takes the next bytes from `slot`.
    pub(crate) fn record(&mut self, slot: Span) {
        self.wind(slot, Span::copy_from);
    }

    fn wind(&mut self, mut slot: Span, copy: fn(Span, Span)) {
        while let Some(span) = self.0.pop_if(|_| !slot.is_empty()) {
            copy(span, slot);
            let rest = span.part(slot.len, usize::MAX);
            self.0.extend((!rest.is_empty()).then_some(rest));
            slot = slot.part(span.len, usize::MAX);
        }
    }
}

/// Memory of a collective's own. Its spans must not be used once it is dropped.
#[derive(Debug)]
pub(crate) struct Buffer(Vec<Cell<u8>>);

impl Buffer {
    pub(crate) fn new(len: usize) -> Self {
        // Zeroed bytes come from the allocator untouched, so a part that is never used costs nothing.
        Self(vec![0; len].into_iter().map(Cell::new).collect())
    }

    /// A copy of `bytes`, filled up to `least`.
    pub(crate) fn of(bytes: &[u8], least: usize) -> Self {
        let buffer = Self::new(bytes.len().max(least));
        buffer.span().write(bytes);
        buffer
    }

    pub(crate) fn span(&self) -> Span {
        Span { start: self.0.as_ptr().cast_mut().cast(), len: self.0.len() }
    }

    pub(crate) fn to_vec(&self) -> Vec<u8> {
        self.0.iter().map(Cell::get).collect()
    }
}
