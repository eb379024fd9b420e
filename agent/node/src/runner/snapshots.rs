//! Keeps the memory of the workers' snapshots, so that it outlives them. It has no name in any file
//! system, and is freed with the runner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;

use reknit_protocol::Seat;
use reknit_protocol::snapshots::MAX_SLOTS;

#[derive(Default)]
pub struct Snapshots(HashMap<(Seat, u32), OwnedFd>);

impl Snapshots {
    /// It is empty at first. The worker gives it its size.
    pub fn give(&mut self, seat: Seat, slot: u32) -> Result<OwnedFd, String> {
        if slot as usize >= MAX_SLOTS {
            return Err(format!("a seat has {MAX_SLOTS} slots for snapshots at most"));
        }
        let memory = match self.0.entry((seat, slot)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(reknit_comm::create_slot().map_err(|it| it.to_string())?)
            }
        };
        memory.try_clone().map_err(|error| error.to_string())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
