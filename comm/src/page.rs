//! The shared memory of a progress page. One process writes it, and never waits for the one that reads.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use memmap2::MmapRaw;

pub(crate) const HEAD_BYTES: usize = 1024;
pub(crate) const MAX_KEYS: usize = 1024;
pub(crate) const MAX_STEPS: usize = 32;
/// How often a reader tries, while the writer keeps coming between.
const TRIES: usize = 8;

#[repr(C)]
pub(crate) struct Fields {
    /// Odd while the rest is being changed.
    sequence: AtomicU64,
    /// How many keys there are, which may be more than fit, and how many steps there have been.
    pub(crate) keys: AtomicU64,
    pub(crate) steps: AtomicU64,
    pub(crate) head: [AtomicU64; HEAD_BYTES / 8],
    pub(crate) ring: [[AtomicU64; 4]; MAX_STEPS],
    pub(crate) calls: [[AtomicU64; 2]; MAX_KEYS],
    pub(crate) tripwire: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct Page(MmapRaw);

impl Page {
    pub(crate) fn open(memory: impl AsFd) -> io::Result<Self> {
        let map = MmapRaw::map_raw(&memory.as_fd())?;
        if map.len() != size_of::<Fields>() {
            return Err(io::Error::other("this memory is no progress page"));
        }
        Ok(Self(map))
    }

    pub(crate) fn write(&self, change: impl FnOnce(&Fields)) {
        let fields = self.fields();
        let sequence = fields.sequence.load(Relaxed);
        fields.sequence.store(sequence.wrapping_add(1), Relaxed);
        fence(Release);
        change(fields);
        fields.sequence.store(sequence.wrapping_add(2), Release);
    }

    /// It changes with every write.
    pub(crate) fn beats(&self) -> u64 {
        self.fields().sequence.load(Acquire)
    }

    /// None if the writer came between each time, or was stopped in the middle.
    pub(crate) fn read<T>(&self, look: impl Fn(&Fields) -> T) -> Option<(u64, T)> {
        (0..TRIES).find_map(|_| {
            let before = self.beats();
            let seen = look(self.fields());
            fence(Acquire);
            (before.is_multiple_of(2) && self.beats() == before).then_some((before, seen))
        })
    }

    pub(crate) fn fields(&self) -> &Fields {
        // SAFETY: `open` checked the length, the memory is sealed, and atomics allow any bits.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
