//! Finds each joiner a donor in its position: one on its node, and else the least burdened.

use std::collections::BTreeMap;

use reknit_protocol::{Holder, Plan, Seat};

use crate::layout::Layout;

pub(crate) struct Donors<'a> {
    layout: Layout,
    /// In seat order, so that those of one node lie together.
    holders: Vec<&'a Holder>,
    burdens: BTreeMap<Seat, u32>,
    /// For each position, where the search for the next donor on another node begins.
    turns: BTreeMap<u32, usize>,
}

impl<'a> Donors<'a> {
    pub(crate) fn new(parent: &'a Plan) -> Self {
        let (layout, holders) = (Layout::of(parent.start), parent.holders().collect());
        Self { layout, holders, burdens: BTreeMap::new(), turns: BTreeMap::new() }
    }

    pub(crate) fn take(&mut self, joiner: &Holder) -> Option<Seat> {
        let position = self.layout.position(joiner.seat);
        let is_alike = |holder: &Holder| self.layout.position(holder.seat) == position;
        let (below, above) =
            self.holders.split_at(self.holders.partition_point(|h| h.seat < joiner.seat));
        let is_near = |holder: &&&Holder| holder.node == joiner.node;
        let near = below.iter().rev().take_while(is_near).chain(above.iter().take_while(is_near));
        let near = near.filter(|holder| is_alike(holder)).map(|holder| holder.seat);
        let donor = near.min_by_key(|seat| (self.burdens.get(seat), *seat)).or_else(|| {
            let (turn, count) = (self.turns.entry(position).or_default(), self.holders.len());
            let at = (*turn..*turn + count).find(|at| is_alike(self.holders[at % count]))? % count;
            *turn = at + 1;
            Some(self.holders[at].seat)
        })?;
        *self.burdens.entry(donor).or_default() += 1;
        Some(donor)
    }
}
