//! Which seat holds the copy of another's snapshots.

use crate::{Block, Seat};

/// The nodes form a ring, and each keeps the copies of the one before it. Blocks never change while
/// the workers run, so neither does this, whichever node has a block.
#[derive(Clone, Copy, Debug)]
pub struct Placement<'a>(&'a [Block]);

impl<'a> Placement<'a> {
    /// For a job whose state lies in its first `parts` seats.
    pub fn new(blocks: &'a [Block], parts: u32) -> Self {
        Self(&blocks[..blocks.partition_point(|block| block.first.0 < parts)])
    }

    pub fn blocks(self) -> &'a [Block] {
        self.0
    }

    /// None in a job of one node.
    pub fn holder_of(self, seat: Seat) -> Option<Seat> {
        let at = Block::find(self.0, seat);
        let (own, next) = (self.0.get(at)?, &self.0[(at + 1) % self.0.len()]);
        let place = seat.0.checked_sub(own.first.0)?.checked_rem(next.size)?;
        (self.0.len() > 1).then_some(Seat(next.first.0 + place))
    }

    /// The seats whose copies `holder` keeps: one, where all nodes are of one size.
    pub fn guests_of(self, holder: Seat) -> Vec<Seat> {
        let before = self.0.iter().cycle().nth(Block::find(self.0, holder) + self.0.len() - 1);
        let seats = before.into_iter().flat_map(Block::seats);
        seats.filter(|&seat| self.holder_of(seat) == Some(holder)).collect()
    }
}
