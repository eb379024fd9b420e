//! Meshes as people write them, and the groups that they come to.

use reknit_policies::GroupPlan;
use reknit_protocol::{Mesh, Seat};

fn plan(mesh: &str, lost: &[u32]) -> GroupPlan {
    GroupPlan::new(mesh.parse().unwrap(), &lost.iter().copied().map(Seat).collect::<Vec<_>>())
}

/// Each group's name and ranks, as in "tp01".
fn groups(mesh: &str, lost: &[u32]) -> String {
    let groups = plan(mesh, lost).groups.into_iter().map(|group| {
        let ranks: String = group.ranks.iter().map(ToString::to_string).collect();
        format!("{}{ranks}", group.dimension.name())
    });
    groups.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_last_dimension_is_the_fastest() {
    assert_eq!(groups("dp=3,tp=2", &[]), "dp024 dp135 tp01 tp23 tp45");
    assert_eq!(groups("tp=2,dp=3", &[]), "tp03 tp14 tp25 dp012 dp345");
}

#[test]
fn a_sequence_group_splits_both_ways_round() {
    assert_eq!(
        groups("ring=3,ulysses=2", &[]),
        "sp012345 ulysses01 ulysses23 ulysses45 ring024 ring135"
    );
    assert_eq!(
        groups("sp=6,ulysses=2,ring=3", &[]),
        "sp012345 ring012 ring345 ulysses03 ulysses14 ulysses25"
    );
}

#[test]
fn strided_sequence_groups_are_split_one_after_the_other() {
    assert_eq!(
        groups("sp=4,tp=2,ring=2,ulysses=2", &[]),
        "sp0246 ulysses02 ulysses46 ring04 ring26 sp1357 ulysses13 ulysses57 ring15 ring37 \
         tp01 tp23 tp45 tp67"
    );
}

#[test]
fn a_lost_seat_takes_its_replica_along_wherever_dp_stands() {
    assert_eq!(groups("dp=3,tp=2", &[2]), groups("dp=2,tp=2", &[]));
    assert_eq!(groups("pp=2,dp=2,tp=2", &[5]), groups("pp=2,dp=1,tp=2", &[]));
    let after = plan("pp=2,dp=2,tp=2", &[5]);
    assert_eq!(after.members, [2, 3, 6, 7].map(Seat));
    assert_eq!(after.waiting, [0, 1, 4].map(Seat));
    assert_eq!(after.without_a_copy, []);
    assert_eq!(plan("dp=2,tp=2", &[0, 1, 3]).without_a_copy, [1, 3].map(Seat));
}

#[test]
fn a_mesh_reads_as_people_type_it() {
    let mesh = " DP-Replicate = Auto , dp_shard=4,".parse::<Mesh>().unwrap();
    assert_eq!(mesh.fit(12).unwrap().to_string(), "dp_replicate=3,dp_shard=4");
    assert_eq!(Mesh::default().fit(5).unwrap().to_string(), "dp=5");
}

#[test]
fn what_cannot_be_a_mesh_is_refused_with_the_reason() {
    for (mesh, reason) in [
        ("dp=2,tp=3", "has 2 x 3 = 6 seats, but the job has 8"),
        ("dp=-1,pp=3,tp=2", "needs a multiple of 3 x 2 = 6 seats, but the job has 8"),
        ("sp=8,ulysses=2,ring=3", "ulysses x ring is 2 x 3 = 6, but sp is 8"),
        ("ring=2,tp=2,ulysses=2", "write them together"),
        ("dp=2,dp_replicate=4", "keep one"),
        ("tp=2,tp=4", "tp is given twice"),
        ("db=8", "`db=8` names no dimension; there are dp, "),
        ("dp=0", "from 1 to 1048576"),
        ("tp=auto", "give tp a size"),
        ("dp 8", "is not NAME=SIZE"),
        (",", "needs a dimension"),
        ("dp=4294967295,tp=4294967295,pp=9", "a job has 1048576 at most"),
        ("dp=8,dp_shard=1,tp=1,pp=1,cp=1,sp=1,ep=1,cfg=1,ring=1", "8 dimensions at most"),
    ] {
        let error = mesh.parse::<Mesh>().and_then(|mesh| mesh.fit(8)).unwrap_err().to_string();
        assert!(error.contains(reason), "{mesh}: {error}");
    }
}
