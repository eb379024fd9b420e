//! What a fault will cost, in one line: the cost, the reason, and what would improve it.

use reknit_protocol::snapshots::Level;
use reknit_protocol::{Action, Forecast, Obstacle};

pub const TRY_A_REHEARSAL: &str = "`reknit rehearse` tests the result of the first steps";

pub fn line(forecast: &Forecast) -> String {
    let Forecast { decision, not_elastic, cannot_join, has_job, saves, .. } = forecast;
    let needs_every_rank = not_elastic.is_some();
    let can_resume = !decision.obstacles.iter().any(|it| matches!(it, Obstacle::Unrecoverable(_)));
    let cost = match decision.action {
        Action::Stop => "end the job",
        Action::Restart if *saves => "cost a restart from a checkpoint",
        Action::Restart => "cost a restart from the script's first line",
        Action::Repair if decision.goes_back => {
            "cost a repair from a snapshot in memory, which the other ranks wait for"
        }
        Action::Repair => "cost a repair, which the other ranks wait for",
        Action::ScaleIn => "cost a scale-in, and its seat will stay empty",
        _ => "cost a scale-in, until its seat is repaired",
    };
    let mut parts = vec![format!("a lost rank will {cost} ({})", decision.reason())];
    match (decision.action, cannot_join, not_elastic) {
        (Action::Auto | Action::Repair, Some(reason), _) => {
            let then =
                if needs_every_rank || decision.goes_back { "ends" } else { "scales in for good" };
            parts.push(format!("but the job {then} if joiners are refused, since {reason}"));
        }
        (Action::ScaleIn, _, Some(reason)) => {
            parts.push(format!("warning: that may change the result, since {reason}"));
        }
        _ => {}
    }
    let advice = decision.obstacles.iter().filter_map(|obstacle| advice(obstacle, forecast));
    parts.extend(advice.map(String::from));
    match decision.action {
        Action::Restart | Action::Stop if *has_job && !saves && can_resume => {
            parts.push("a checkpoint_dir would keep the committed steps".into());
        }
        Action::Auto | Action::Repair | Action::ScaleIn
            if parts.len() == 1 && !forecast.is_a_frameworks =>
        {
            parts.push(TRY_A_REHEARSAL.into());
        }
        _ => {}
    }
    parts.join("; ")
}

fn advice(obstacle: &Obstacle, forecast: &Forecast) -> Option<&'static str> {
    Some(match obstacle {
        Obstacle::NoJob => "with a reknit.Job, the other ranks would keep training",
        Obstacle::StateLost(_) if forecast.snapshots == Some(Level::Off) => {
            "snapshots in memory would keep the job training (see --snapshot-memory)"
        }
        Obstacle::StateLost(_) => "a second replica would keep the job training",
        Obstacle::RestartsSpent(_) if forecast.saves || !forecast.has_job => {
            "raise --max-restarts to start again"
        }
        Obstacle::NotElastic(_) if forecast.is_a_frameworks => return None,
        Obstacle::NotElastic(_) => "if it does not, Job(elastic=True) allows a scale-in",
        Obstacle::Unrecoverable(_) => "without that, the other ranks would keep training",
        _ => return None,
    })
}
