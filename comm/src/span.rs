//! A stretch of memory that somebody else owns, such as a tensor's bytes or a slot of a channel.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::hash::Hasher;
use std::os::fd::BorrowedFd;

use rustix::mm::{Advice, madvise};
use rustix::net::{RecvFlags, SendFlags};
use smallvec::SmallVec;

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
    pub fn part(self, offset: usize, len: usize) -> Self {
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

    pub(crate) fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(&mut bytes);
        bytes
    }

    pub fn hash_into(self, hasher: &mut impl Hasher) {
        if self.len > 0 {
            // SAFETY: the span is valid, and the slice lives only for the call.
            hasher.write(unsafe { std::slice::from_raw_parts(self.start, self.len) });
        }
    }

    /// For memory that is about to be written all over: where it is fresh, it then takes one page
    /// fault for every 2 MiB and not 512.
    pub(crate) fn prefer_huge_pages(self) {
        self.advise(2 << 20, Advice::LinuxHugepage);
    }

    /// Has the kernel give it all of its pages in one call.
    pub(crate) fn populate(self) {
        self.advise(64 << 10, Advice::LinuxPopulateWrite);
    }

    /// On the whole units that lie within it. The kernel is free to refuse.
    fn advise(self, unit: usize, advice: Advice) {
        let whole = self.part(self.start.align_offset(unit), usize::MAX);
        if let len @ 1.. = whole.len / unit * unit {
            // SAFETY: the pages lie within the span, and neither advice changes any of their bytes.
            let _ = unsafe { madvise(whole.start.cast(), len, advice) };
        }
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

/// A short list needs no allocation.
pub(crate) type Spans = SmallVec<[Span; 2]>;

/// Spans at equal distances, such as one in each rank's slot. One of them may lie elsewhere.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) count: usize,
    /// From the start of the first to the end of the last.
    whole: Span,
    stride: usize,
    odd: (usize, Span),
}

impl Row {
    pub(crate) fn new(whole: Span, stride: usize, count: usize) -> Self {
        Self { count, whole, stride, odd: (0, whole) }
    }

    /// With `span` in the place of the one at `index`.
    pub(crate) fn with(self, index: usize, span: Span) -> Self {
        Self { odd: (index, span), ..self }
    }

    pub(crate) fn has_spans_of(self, len: usize) -> bool {
        let last = self.count.checked_sub(1).map(|last| last * self.stride);
        last.is_some_and(|last| last + len <= self.whole.len) && len <= self.odd.1.len
    }

    #[inline(always)]
    pub(crate) fn start(self, index: usize) -> *mut u8 {
        let usual = self.whole.start.wrapping_add(index * self.stride);
        if index == self.odd.0 { self.odd.1.start } else { usual }
    }
}

/// Spans that are read or written piece by piece, as if they lay end to end.
#[derive(Debug)]
pub struct Tape(Spans);

impl Tape {
    pub fn new(spans: impl IntoIterator<Item = Span>) -> Self {
        let mut spans: Spans = spans.into_iter().filter(|span| !span.is_empty()).collect();
        spans.reverse();
        Self(spans)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.is_empty()
    }

    /// The rest of the span that comes next.
    pub(crate) fn peek(&self) -> Option<Span> {
        self.0.last().copied()
    }

    /// Goes on by up to `len` bytes within the span that comes next, and gives them.
    pub(crate) fn take(&mut self, len: usize) -> Option<Span> {
        let span = self.0.pop()?;
        self.0.extend((span.len > len).then(|| span.part(len, usize::MAX)));
        Some(span.part(0, len))
    }

    /// Fills `slot` with the next bytes.
    pub fn play(&mut self, slot: Span) {
        self.wind(slot, |piece, slot| slot.copy_from(piece));
    }

    /// Takes the next bytes from `slot`.
    pub fn record(&mut self, slot: Span) {
        self.wind(slot, Span::copy_from);
    }

    fn wind(&mut self, mut slot: Span, copy: fn(Span, Span)) {
        while !slot.is_empty()
            && let Some(span) = self.take(slot.len)
        {
            copy(span, slot);
            slot = slot.part(span.len, usize::MAX);
        }
    }
}

/// Memory of a collective's own. Its spans must not be used once it is dropped.
#[derive(Debug)]
pub(crate) struct Buffer(Vec<Cell<u8>>);

// SAFETY: its bytes are touched only through spans, by the one collective that is running.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn new(len: usize) -> Self {
        // Zeroed bytes come from the allocator untouched, so a part that is never used costs nothing.
        Self(vec![0; len].into_iter().map(Cell::new).collect())
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        let buffer = Self::new(bytes.len());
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
