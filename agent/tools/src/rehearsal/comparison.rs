//! Finds the first difference between two trials, and tells a real one from rounding.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use super::trial::{Entry, Kind, Record, Records};

/// The least relative difference that counts in the step of the fault, where sums of single
/// precision have only changed their order.
const AT_THE_FAULT: f64 = 1e-4;
/// The same for later steps, since training amplifies a rounding error.
const LATER: f64 = 0.05;
/// A real difference is this many times the rounding error, and that between two calm trials.
const MARGIN: f64 = 10.0;

#[derive(Debug, PartialEq)]
pub(super) struct Difference {
    pub(super) step: u64,
    seat: u32,
    name: String,
    how: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, seat, name, how } = self;
        write!(f, "in step {step}, {name} of seat {seat} {how}")
    }
}

/// Each entry of `calm` with its counterpart, if there is one.
fn pairs<'a>(calm: &'a Record, other: &'a Record) -> Vec<(&'a Entry, Option<&'a Entry>)> {
    let others: HashMap<_, _> = other.entries.iter().map(|it| (&it.name, it)).collect();
    calm.entries.iter().map(|entry| (entry, others.get(&entry.name).copied())).collect()
}

fn differs((calm, other): &(&Entry, Option<&Entry>)) -> bool {
    other.is_none_or(|other| other.exact != calm.exact)
}

/// The squares of the distance between the two, and of the calm one's length.
fn squares((calm, other): &(&Entry, Option<&Entry>)) -> (f64, f64) {
    let theirs = other.iter().flat_map(|other| &other.sums).chain(std::iter::repeat(&0.0));
    let each = calm.sums.iter().zip(theirs).map(|(a, b)| ((a - b).powi(2), a.powi(2)));
    each.fold((0.0, 0.0), |all, one| (all.0 + one.0, all.1 + one.1))
}

/// Over all tensors of a kind together, since one whose true gradient is zero is all rounding.
fn distance(pairs: &[(&Entry, Option<&Entry>)]) -> f64 {
    let (apart, whole) = pairs.iter().map(squares).fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
    (apart / whole.max(f64::MIN_POSITIVE)).sqrt()
}

fn difference(record: &Record, pair: &(&Entry, Option<&Entry>)) -> Difference {
    let how = match *pair {
        (_, None) => "is missing".into(),
        (calm, Some(other)) if calm.sums.is_empty() => {
            format!("is {} and not {}", other.exact, calm.exact)
        }
        _ => format!("differs by {:.1e} of its size", distance(&[*pair])),
    };
    Difference { step: record.step, seat: record.seat, name: pair.0.name.clone(), how }
}

fn in_both<'a>(
    calm: &'a Records,
    other: &'a Records,
) -> impl Iterator<Item = (&'a Record, &'a Record)> {
    calm.iter().filter_map(|(place, record)| Some((record, other.get(place)?)))
}

/// The names of all that differs anywhere.
fn unrepeatable<'a>(calm: &'a Records, again: &'a Records) -> BTreeSet<&'a str> {
    let pairs = in_both(calm, again).flat_map(|(calm, again)| pairs(calm, again));
    pairs.filter(differs).map(|(entry, _)| entry.name.as_str()).collect()
}

/// The first difference in any bit.
pub(super) fn exactly(calm: &Records, other: &Records) -> Option<Difference> {
    in_both(calm, other).find_map(|(calm, other)| {
        pairs(calm, other).into_iter().find(differs).map(|pair| difference(calm, &pair))
    })
}

/// The first difference that neither a change of the order of summation explains, if `is_scaled`,
/// nor what a second calm trial shows. The fault was in step `kill`.
pub(super) fn beyond_rounding(
    (calm, again): (&Records, &Records),
    hit: &Records,
    kill: u64,
    is_scaled: bool,
) -> Option<Difference> {
    let unrepeatable = unrepeatable(calm, again);
    in_both(calm, hit).find_map(|(record, hit)| {
        let is_exact = |entry: &Entry| {
            !unrepeatable.contains(entry.name.as_str())
                && (!is_scaled || entry.kind == Kind::Setting)
        };
        // A setting may follow a loss, and so be rounded too.
        let is_near = |(calm, other): &(&Entry, Option<&Entry>)| {
            let numbers = other.and_then(|it| calm.exact.parse().ok().zip(it.exact.parse().ok()));
            is_scaled
                && numbers.is_some_and(|(a, b): (f64, f64)| (a - b).abs() <= a.abs() * AT_THE_FAULT)
        };
        let all = pairs(record, hit);
        if let Some(pair) = all.iter().find(|it| is_exact(it.0) && differs(it) && !is_near(it)) {
            return Some(difference(record, pair));
        }
        let again = again.get(&(record.step, record.seat)).map(|again| pairs(record, again));
        [Kind::Gradient, Kind::Follower].into_iter().find_map(|kind| {
            let is_of_kind = |pair: &&(&Entry, _)| pair.0.kind == kind;
            let mine: Vec<_> = all.iter().filter(is_of_kind).copied().collect();
            let usual: Vec<_> = again.iter().flatten().filter(is_of_kind).copied().collect();
            let least = if record.step <= kill { AT_THE_FAULT } else { LATER };
            let limit = least.max(MARGIN * record.epsilon.max(distance(&usual)));
            let worst = mine.iter().max_by(|a, b| squares(a).0.total_cmp(&squares(b).0))?;
            (distance(&mine) > limit).then(|| difference(record, worst))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A gradient for each step, and a learning rate.
    fn trial(gradients: [f64; 3], rate: &str) -> Records {
        let record = |(step, sum): (u64, f64)| {
            let entry =
                |name: &str, kind, exact, sums| Entry { name: name.into(), kind, exact, sums };
            let entries = vec![
                entry("lr", Kind::Setting, rate.into(), Vec::new()),
                entry("w", Kind::Gradient, format!("#{sum}"), vec![sum]),
            ];
            ((step, 0), Record { step, seat: 0, epsilon: 1e-7, entries })
        };
        (0..).zip(gradients).map(record).collect()
    }

    #[test]
    fn rounding_is_told_from_a_real_difference() {
        let calm = trial([1.0, 1.0, 1.0], "0.1");
        let step = |again: &Records, hit, is_scaled| {
            beyond_rounding((&calm, again), &trial(hit, "0.1"), 1, is_scaled).map(|it| it.step)
        };
        assert_eq!(step(&calm, [1.0, 1.00001, 1.01], true), None);
        assert_eq!(step(&calm, [1.0, 1.00001, 1.01], false), Some(1));
        assert_eq!(step(&calm, [1.0, 1.001, 1.0], true), Some(1));
        assert_eq!(step(&calm, [1.0, 1.0, 1.1], true), Some(2));
        let noisy = trial([1.001, 1.001, 1.001], "0.1");
        assert_eq!(step(&noisy, [1.002, 1.002, 1.002], false), None);
        assert_eq!(step(&noisy, [1.002, 1.02, 1.002], false), Some(1));
        let slower = beyond_rounding((&calm, &noisy), &trial([1.0; 3], "0.05"), 1, true);
        assert_eq!(slower.unwrap().to_string(), "in step 0, lr of seat 0 is 0.05 and not 0.1");
    }
}
