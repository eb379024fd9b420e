//! Hands the same shared memory to every member of a group, or a socket's ends to two workers, and
//! then lets go of it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use reknit_protocol::Epoch;

/// The most groups that may wait for their last member at one time.
const MAX_WAITING: usize = 512;

#[derive(Default)]
pub struct Memories(HashMap<(Epoch, String), Waiting>);

struct Waiting {
    memory: OwnedFd,
    members_left: u32,
}

impl Memories {
    pub fn give(&mut self, epoch: Epoch, name: String, members: u32) -> Result<OwnedFd, String> {
        let key = (epoch, name);
        let mut waiting = match self.0.remove(&key) {
            Some(waiting) => waiting,
            None => {
                self.check_room()?;
                let memory =
                    reknit_comm::create_memory(members as usize).map_err(|e| e.to_string())?;
                Waiting { memory, members_left: members }
            }
        };
        waiting.members_left -= 1;
        if waiting.members_left == 0 {
            return Ok(waiting.memory);
        }
        let copy = waiting.memory.try_clone().map_err(|error| error.to_string());
        self.0.insert(key, waiting);
        copy
    }

    pub fn give_pipe(&mut self, epoch: Epoch, name: String) -> Result<OwnedFd, String> {
        let key = (epoch, name);
        if let Some(other_end) = self.0.remove(&key) {
            return Ok(other_end.memory);
        }
        self.check_room()?;
        let (mine, theirs) = UnixStream::pair().map_err(|error| error.to_string())?;
        self.0.insert(key, Waiting { memory: theirs.into(), members_left: 1 });
        Ok(mine.into())
    }

    fn check_room(&self) -> Result<(), String> {
        if self.0.len() >= MAX_WAITING {
            return Err(format!("more than {MAX_WAITING} groups wait for a member"));
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
