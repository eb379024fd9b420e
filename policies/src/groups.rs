//! Every group of a mesh, in the one order in which they are built.

use reknit_protocol::{Axis, Dimension, Mesh, Rank, Seat, Start};

use crate::layout::Layout;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub dimension: Dimension,
    pub seats: Vec<Seat>,
    pub ranks: Vec<Rank>,
}

/// What a mesh comes to when some seats are lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupPlan {
    /// The seats that train, in rank order.
    pub members: Vec<Seat>,
    /// Healthy seats of replicas that are not whole.
    pub waiting: Vec<Seat>,
    /// Seats whose state has no copy left.
    pub without_a_copy: Vec<Seat>,
    pub groups: Vec<Group>,
}

impl GroupPlan {
    /// `mesh` has all of its sizes, and `lost` is in order.
    pub fn new(mesh: Mesh, lost: &[Seat]) -> Self {
        let seats = mesh.seats().unwrap_or_default();
        let is_lost = |seat: &Seat| lost.binary_search(seat).is_ok();
        let alive = || (0..seats).map(Seat).filter(|seat| !is_lost(seat));
        let is_whole =
            Layout::of(Start { seats, mesh, ..Start::default() }).is_whole_among(alive());
        let (members, waiting): (Vec<_>, Vec<_>) = alive().partition(|&seat| is_whole(seat));
        let copies = mesh.replica_axis();
        let is_last = |seat: &&Seat| copies.group_of(**seat).all(|copy| is_lost(&copy));

        let rank = |seat: &Seat| members.binary_search(seat).ok().map(|rank| Rank(rank as u32));
        let groups = at_full_size(mesh, seats).into_iter().filter_map(|(dimension, mut seats)| {
            seats.retain(|seat| rank(seat).is_some());
            let ranks = seats.iter().filter_map(rank).collect();
            (!seats.is_empty()).then_some(Group { dimension, seats, ranks })
        });
        let (groups, without_a_copy) =
            (groups.collect(), lost.iter().filter(is_last).copied().collect());
        Self { members, waiting, without_a_copy, groups }
    }
}

/// Dimension by dimension, but both parts of one sequence group are built before the next.
fn at_full_size(mesh: Mesh, seats: u32) -> Vec<(Dimension, Vec<Seat>)> {
    fn among(seats: &[Seat], (name, axis): (Dimension, Axis)) -> Vec<(Dimension, Vec<Seat>)> {
        let firsts = seats.iter().filter(|&&seat| axis.coordinate(seat) == 0);
        firsts.map(|&first| (name, axis.group_of(first).collect())).collect()
    }
    let all: Vec<Seat> = (0..seats).map(Seat).collect();
    let (axes, mut groups) = (mesh.axes(), Vec::new());
    let is_part_of = |whole: &(Dimension, Axis), next: &(Dimension, Axis)| {
        next.0.splits_a_sequence() && (whole.0 == Dimension::Sp || whole.0.splits_a_sequence())
    };
    for kinds in axes.chunk_by(is_part_of) {
        for group in among(&all, kinds[0]) {
            let parts: Vec<_> = kinds[1..].iter().flat_map(|&part| among(&group.1, part)).collect();
            groups.extend([group].into_iter().chain(parts));
        }
    }
    groups
}
