//! The shared memory of one group.
//!
//! Time passes in rounds, each ended by a barrier. Every rank has two slots. In a round it writes
//! its slot of that round's parity, and reads the slots that were written in the round before.
//! Nobody is more than one barrier ahead, so no slot is read and written at once. A rank that dies
//! while it writes never reaches the barrier, so what it half wrote is never read. With two ranks a
//! slot has one user in each round, who may both read and write it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::thread::futex;

use crate::Span;
use crate::barrier::{Barrier, Word};
use crate::span::Row;

/// The most ranks that one channel takes.
pub const MAX_MEMBERS: usize = 1024;
/// The bytes in a slot: few enough to stay in cache, and enough for a barrier to cost little.
pub(crate) const SLOT: usize = 1 << 20;
const PAGE: usize = 4096;
/// How often a wait looks before it first offers its core to others.
const LOOKS: usize = 64;
/// How long it then keeps offering it before it sleeps. Ranks may outnumber cores, so it must not
/// just spin, and a wake-up from sleep takes longer than most waits.
pub(crate) const PATIENCE: Duration = Duration::from_micros(200);

#[repr(C, align(128))]
struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

#[repr(C, align(128))]
struct Header {
    reached: AtomicU64,
    /// For each parity, the signature of the collective that began in that round.
    signatures: [[AtomicU64; 3]; 2],
}

fn slots_offset(members: usize) -> usize {
    (size_of::<Bell>() + members * size_of::<Header>()).next_multiple_of(PAGE)
}

fn total_size(members: usize) -> usize {
    slots_offset(members) + members * 2 * SLOT
}

/// Memory for a channel of `members` ranks. It has no name in any file system, and is freed when
/// the last process lets go of it.
pub fn create_memory(members: usize) -> io::Result<OwnedFd> {
    if !(1..=MAX_MEMBERS).contains(&members) {
        return Err(io::Error::other(format!("a group has 1 to {MAX_MEMBERS} ranks on a node")));
    }
    sealed_memory(total_size(members))
}

/// The same for a slot of snapshots, which is empty until its writer gives it a size.
pub fn create_slot() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("reknit-snapshot", MemfdFlags::CLOEXEC)?)
}

pub(crate) fn sealed_memory(size: usize) -> io::Result<OwnedFd> {
    let fd = rustix::fs::memfd_create("reknit", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&fd, size as u64)?;
    rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

#[derive(Debug)]
pub(crate) struct Channel {
    map: MmapRaw,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    timeout: Duration,
    aborted: AtomicU64,
    departed: Box<[AtomicU64]>,
}

impl Channel {
    pub(crate) fn open(
        memory: impl AsFd,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> io::Result<Self> {
        let map = MmapRaw::map_raw(&memory.as_fd())?;
        if rank >= size || size > MAX_MEMBERS || map.len() != total_size(size) {
            return Err(io::Error::other(format!("this memory is not for rank {rank} of {size}")));
        }
        // Loader processes are forked from workers, and must not keep old epochs' memory alive.
        map.advise(memmap2::Advice::DontFork)?;
        Ok(Self {
            map,
            rank,
            size,
            timeout,
            aborted: AtomicU64::new(0),
            departed: (0..size).map(|_| AtomicU64::new(0)).collect(),
        })
    }

    /// The slot that this rank writes in the present round.
    pub(crate) fn outbox(&self) -> Span {
        self.slot(self.rank, 0)
    }

    /// What `rank` wrote in the round that has just ended.
    pub(crate) fn inbox(&self, rank: usize) -> Span {
        self.slot(rank, 1)
    }

    /// Every rank's `inbox`, from `offset` on.
    pub(crate) fn inboxes(&self, offset: usize) -> Row {
        let first = self.slot_of(0, 1) * SLOT;
        Row::new(self.slots().part(first + offset, usize::MAX), 2 * SLOT, self.size)
    }

    pub(crate) fn post_signature(&self, words: [u64; 3]) {
        let posted = &self.header(self.rank).signatures[(self.round() % 2) as usize];
        posted.iter().zip(words).for_each(|(posted, word)| posted.store(word, Relaxed));
    }

    /// The signature that `rank` posted in the round that has just ended.
    pub(crate) fn signature(&self, rank: usize) -> [u64; 3] {
        let posted = &self.header(rank).signatures[(self.round().wrapping_sub(1) % 2) as usize];
        posted.each_ref().map(|word| word.load(Relaxed))
    }

    fn bell(&self) -> &Bell {
        // SAFETY: the mapping starts on a page with a `Bell`, whose atomics allow any bits.
        unsafe { &*self.map.as_ptr().cast() }
    }

    fn header(&self, rank: usize) -> &Header {
        assert!(rank < self.size);
        // SAFETY: `size` headers follow the bell, aligned as it is, and their atomics allow any bits.
        unsafe { &*self.map.as_ptr().add(size_of::<Bell>()).cast::<Header>().add(rank) }
    }

    fn slot(&self, rank: usize, age: u64) -> Span {
        assert!(rank < self.size);
        self.slots().part(self.slot_of(rank, age) * SLOT, SLOT)
    }

    fn slots(&self) -> Span {
        let offset = slots_offset(self.size);
        // SAFETY: `open` checked the mapping's length, and the memory is sealed against shrinking.
        // Slots are used only within a collective, which borrows the channel.
        unsafe { Span::new(self.map.as_mut_ptr().add(offset), self.size * 2 * SLOT) }
    }
}

impl Barrier for Channel {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    #[inline(always)]
    fn get(&self, word: Word) -> u64 {
        match word {
            Word::Reached(rank) => self.header(rank).reached.load(SeqCst),
            Word::Rings => self.bell().rings.load(SeqCst).into(),
            Word::Sleepers => self.bell().sleepers.load(SeqCst).into(),
            Word::Aborted => self.aborted.load(SeqCst),
            Word::Departed(rank) => self.departed[rank].load(SeqCst),
        }
    }

    #[inline(always)]
    fn add(&self, word: Word, amount: i32) {
        match word {
            Word::Reached(rank) => self.header(rank).reached.fetch_add(amount as u64, SeqCst),
            Word::Rings => self.bell().rings.fetch_add(amount as u32, SeqCst).into(),
            Word::Sleepers => self.bell().sleepers.fetch_add(amount as u32, SeqCst).into(),
            Word::Aborted => self.aborted.fetch_add(amount as u64, SeqCst),
            Word::Departed(rank) => self.departed[rank].fetch_add(amount as u64, SeqCst),
        };
    }

    fn linger(&self, is_done: impl Fn() -> bool) -> bool {
        for _ in 0..LOOKS {
            std::hint::spin_loop();
            if is_done() {
                return true;
            }
        }
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            std::thread::yield_now();
            if is_done() {
                return true;
            }
        }
        false
    }

    fn sleep(&self, rings: u64, most: Duration) {
        let most = futex::Timespec::try_from(most).ok();
        // A wait that ends for any reason leads to another look.
        let _ = futex::wait(&self.bell().rings, futex::Flags::empty(), rings as u32, most.as_ref());
    }

    fn wake(&self) {
        // Waking fails only for an address that is not mapped.
        let _ = futex::wake(&self.bell().rings, futex::Flags::empty(), i32::MAX as u32);
    }
}
