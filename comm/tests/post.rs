//! Sends and receives between posts that stand for ranks.

#![allow(unsafe_code)]

use std::os::unix::net::UnixStream;
use std::time::Duration;

use reknit_comm::{DType, Error, Message, Post, Span};

const LONG: Duration = Duration::from_secs(60);

fn message(values: &mut [i32], peer: Option<usize>, tag: i64) -> Message {
    // SAFETY: each test keeps its vectors until their messages are done.
    let data = unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(values)) };
    Message { data, dtype: DType::I32, tag, peer }
}

fn pair(timeout: Duration) -> [Post; 2] {
    let posts = [0, 1].map(|rank| Post::open(rank, timeout).unwrap());
    let (a, b) = UnixStream::pair().unwrap();
    posts[0].connect(1, a.into());
    posts[1].connect(0, b.into());
    posts
}

#[test]
fn messages_are_taken_by_tag_and_in_order_within_one() {
    let [a, b] = pair(LONG);
    let mut sent = [vec![1; 1_000_000], vec![], vec![3; 5], vec![4; 5]];
    let tags = [7, 8, -9, -9];
    let sends: Vec<_> =
        sent.iter_mut().zip(tags).map(|(data, tag)| a.send(message(data, Some(1), tag))).collect();
    for at in [2, 1, 3, 0] {
        let mut got = vec![0; sent[at].len()];
        assert_eq!(b.receive(message(&mut got, None, tags[at])).unwrap().source(), Ok(0));
        assert!(got == sent[at]);
    }
    sends.into_iter().for_each(|send| send.unwrap().wait().unwrap());
}

#[test]
fn large_messages_cross_and_a_rank_can_send_to_itself() {
    let posts = pair(LONG);
    let routes = [(0, 1), (1, 0), (1, 1)];
    let mut sent = [1, 2, 3].map(|value| vec![value; 2_000_000]);
    let mut got = sent.clone().map(|data| vec![0; data.len()]);
    let mut all = Vec::new();
    for (at, (from, to)) in routes.into_iter().enumerate() {
        all.push(posts[from].send(message(&mut sent[at], Some(to), 0)));
        all.push(posts[to].receive(message(&mut got[at], Some(from), 0)));
    }
    all.into_iter().for_each(|pending| pending.unwrap().wait().unwrap());
    assert!(got == sent);
}

#[test]
fn both_sides_of_a_misfit_see_both_sizes_and_can_go_on() {
    let [a, b] = pair(LONG);
    let (mut three, mut two) = ([5; 3], [0; 2]);
    let both = [a.send(message(&mut three, Some(1), 4)), b.receive(message(&mut two, Some(0), 4))];
    for pending in both {
        assert_eq!(
            pending.unwrap().wait().unwrap_err().to_string(),
            "ranks disagree: rank 0 sends 3 x int32 with tag 4, but rank 1 receives 2 x int32"
        );
    }
    a.send(message(&mut three[..2], Some(1), 4)).unwrap();
    b.receive(message(&mut two, Some(0), 4)).unwrap().wait().unwrap();
    assert_eq!(two, [5; 2]);
}

#[test]
fn every_wait_ends() {
    let mut data = [0];
    let [a, _b] = pair(LONG);
    let pending = a.send(message(&mut data, Some(1), 0)).unwrap();
    a.abort();
    assert_eq!(pending.wait(), Err(Error::Aborted));
    assert_eq!(a.receive(message(&mut data, None, 0)).unwrap_err(), Error::Aborted);

    let [a, _b] = pair(LONG);
    let pending = a.receive(message(&mut data, Some(1), 0)).unwrap();
    a.depart(1);
    assert_eq!(pending.wait(), Err(Error::Departed { rank: 1 }));

    let waited = Duration::from_millis(20);
    let [a, _b] = pair(waited);
    let pending = a.receive(message(&mut data, Some(1), 0)).unwrap();
    assert_eq!(pending.wait(), Err(Error::Timeout { missing: vec![1], waited }));
}
