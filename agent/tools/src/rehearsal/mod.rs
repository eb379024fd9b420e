//! A rehearsal: a script's first steps without a fault, and then with a kill under each action that
//! its job could take. It finds what no check in a live job can, since all replicas err alike.

mod comparison;
mod trial;

use std::path::Path;

use reknit_protocol::Action;

pub use self::trial::Orders;
use self::trial::Trial;
use reknit_base::console::one_line;
use reknit_base::error::Error;
use reknit_events::TRY_A_REHEARSAL;

/// The steps that follow a second kill, and the fewest that lie before it.
const AFTER_A_KILL: u64 = 2;

/// Gives the exit code.
pub async fn rehearse(folder: &Path, steps: u64, show: &dyn Fn(&str)) -> Result<u8, Error> {
    let orders =
        |name: &str, kills, action| Orders { folder: folder.join(name), steps, kills, action };
    let (calm, (first, last)) = run_calmly(&orders("calm", Vec::new(), None)).await?;
    show(&format!("without a fault: steps {first} to {last} have run"));
    let cost = calm.forecast.as_ref().map_or("", |it| &it.message);
    show(&format!("  {}", one_line(cost.trim_end_matches(TRY_A_REHEARSAL).trim_end_matches("; "))));
    let actions = actions(&calm);
    if actions.is_empty() {
        show("there is no recovery to rehearse");
        return Ok(0);
    }

    let kill = first + (last - first).div_ceil(3);
    let (mut again, mut has_differed) = (None, false);
    for action in actions {
        // A later joiner lacks what the script has done meanwhile. A scale-in has no joiner.
        let is_scaled = action == Action::ScaleIn;
        let late = last.saturating_sub(AFTER_A_KILL);
        let (kills, title) = if is_scaled || late <= kill + AFTER_A_KILL {
            (vec![kill], format!("{action}, after a kill in step {kill}"))
        } else {
            (vec![kill, late], format!("{action}, after kills in steps {kill} and {late}"))
        };
        let hit = Trial::run(&orders(action.name(), kills, Some(action))).await?;
        if let Some(failure) = failure(&hit, action, last) {
            has_differed = true;
            show(&format!("{title}: {failure}{}", hit.last_lines));
            continue;
        }
        let judge = |again: &Trial| {
            comparison::beyond_rounding(
                (&calm.records, &again.records),
                &hit.records,
                kill,
                is_scaled,
            )
        };
        if again.is_none() && judge(&calm).is_some() {
            let (second, _) = run_calmly(&orders("again", Vec::new(), None)).await?;
            if let Some(difference) = comparison::exactly(&calm.records, &second.records) {
                show(&format!(
                    "without a fault, again: {}\n  so the script or its kernels are not \
                     deterministic, and only larger differences count",
                    one_line(&difference.to_string())
                ));
            }
            again = Some(second);
        }
        let verdict = match judge(again.as_ref().unwrap_or(&calm)) {
            Some(difference) => {
                has_differed = true;
                format!("DIFFERENT: {}", one_line(&difference.to_string()))
            }
            None if is_scaled => {
                "the same gradients, up to rounding; only a repair shows plain variables".into()
            }
            None if comparison::exactly(&calm.records, &hit.records).is_none() => {
                "the same, bit for bit".into()
            }
            None => "the same, up to rounding".into(),
        };
        show(&format!("{title}: {verdict}"));
    }
    show(&if has_differed {
        "a fault would change the result. Keep all that changes in training in the Job's dict, \
         plain values in a reknit.Values, and what differs by rank in per_rank. \
         Give every rank the same dataset, take data and random \
         numbers inside the shard that uses them, and clip gradients only after the last shard. \
         A variable that only feeds a log does no harm; derive it from step.index to have it pass."
            .into()
    } else {
        format!(
            "the result holds up to step {last}; for what the script begins later, raise --steps"
        )
    });
    Ok(has_differed.into())
}

/// With the first and the last step that it ran.
async fn run_calmly(orders: &Orders) -> Result<(Trial, (u64, u64)), Error> {
    let trial = Trial::run(orders).await?;
    let said = &trial.last_lines;
    match (trial.code, trial.steps()) {
        (Some(0), Some(steps)) if trial.action.is_none() => Ok((trial, steps)),
        (Some(0), None) => Err(Error::WrongCall(format!(
            "the script has committed no step of a reknit.Job, so there is nothing to compare{said}"
        ))),
        _ => Err(Error::WrongCall(format!(
            "the script fails without any kill; mend that first{said}"
        ))),
    }
}

/// A job that keeps checkpoints may be resumed from one, whatever its policy.
fn actions(calm: &Trial) -> Vec<Action> {
    let Some(forecast) = &calm.forecast else { return Vec::new() };
    let mut actions = match forecast.action {
        Action::Auto => vec![Action::ScaleIn, Action::Repair],
        action @ (Action::ScaleIn | Action::Repair) => vec![action],
        _ => Vec::new(),
    };
    let may_restart = forecast.saves || forecast.action == Action::Restart;
    actions.extend((may_restart && calm.is_recoverable).then_some(Action::Restart));
    actions
}

/// Why a trial cannot be compared.
fn failure(hit: &Trial, action: Action, last: u64) -> Option<String> {
    Some(match hit.steps() {
        _ if hit.code != Some(0) => "FAILED: the job has ended".into(),
        _ if hit.action != Some(action) => "FAILED: the job has not recovered that way".into(),
        Some((_, end)) if end != last => {
            format!("DIFFERENT: the loop has ended after step {end}, and not after step {last}")
        }
        _ => return None,
    })
}
