//! The policy: the `rules` of a file, and the settings that hold for all of them.

use reknit_policies::{Pattern, Rule, Rulebook, Tag};
use reknit_protocol::Action;

use crate::layers::Layers;
use crate::records::{Field, Form, Record, Spot, records};
use crate::tree::Tree;
use crate::{Error, values};

pub(crate) const MAX_RULES: usize = 256;

pub(crate) const FIELDS: &[Field] = &[
    Field::one("name", Form::Text, "What events call the rule"),
    Field::list("cause", Form::Choice(causes), "The fault has one of these causes"),
    Field::list("exit_code", Form::Number, "The worker has exited with one of these codes"),
    Field::list(
        "signal",
        Form::Remediation,
        "One of these signals has ended it, by name or number",
    ),
    Field::list("xid", Form::Number, "A GPU has reported one of these Xid codes"),
    Field::one(
        "log",
        Form::Text,
        "This regular expression is in the worker's last output, or in the fault's message",
    ),
    Field::one(
        "repeats",
        Form::Number,
        "There have been this many such faults on the node, with this one [default: 1]",
    ),
    Field::one(
        "within",
        Form::Remediation,
        "The time in which repeats and the budget are counted [default: 1h]",
    ),
    Field::one("min_spares", Form::Number, "The job has at least this many spares"),
    Field::one("max_spares", Form::Number, "The job has at most this many spares"),
    Field::one(
        "min_remaining",
        Form::Remediation,
        "At least this many ranks could go on, or this part of all, as in 75%",
    ),
    Field::one(
        "max_remaining",
        Form::Remediation,
        "At most this many ranks could go on, or this part of all",
    ),
    Field::list(
        "action",
        Form::Choice(actions),
        "What is done. Of a list, each further repeat takes the next",
    ),
    Field::one(
        "budget",
        Form::Number,
        "How often the rule may act in the whole job, within its time",
    ),
    Field::one(
        "backoff",
        Form::Remediation,
        "How long new workers wait to start. It doubles with each further repeat",
    ),
    Field::one("max_backoff", Form::Remediation, "The longest that they wait [default: 5m]"),
];

fn causes() -> Vec<(&'static str, &'static str)> {
    Tag::ALL.iter().map(|tag| (tag.name(), tag.help())).collect()
}

fn actions() -> Vec<(&'static str, &'static str)> {
    let help = |action| match action {
        Action::Auto => "Scale in or wait, whichever loses less work, and repair",
        Action::ScaleIn => "Go on without the worker's replica",
        Action::Repair => "Wait while a joiner takes the seat",
        Action::Reboot => "Reboot the worker's node",
        Action::Restart => "Start all workers again",
        Action::Stop => "Save what can be saved, and end the job",
        Action::Quarantine => "Do without the node until it has cooled down and passed its check",
        Action::GiveUp => "Do without the node for the rest of the job",
        Action::Report => "Only tell of a straggler or of a health issue",
        Action::Redo => "Run the step again with the same workers",
    };
    Action::OF_RULES.map(|action| (action.name(), help(action))).into()
}

pub(crate) fn cause(text: &str) -> Result<Tag, String> {
    values::choice("cause", text, Tag::ALL, Tag::name)
}

pub(crate) fn read(list: &Tree, spot: &Spot<'_>) -> Result<Vec<Rule>, Error> {
    let (mut rules, built_in) = (Vec::<Rule>::new(), Rule::built_in());
    for record in records(list, spot, ("rule", MAX_RULES), FIELDS)? {
        let rule = rule(&record, rules.len() + 1)?;
        // Its budget is kept under its name.
        if let Some(twin) = rules.iter().chain(&built_in).find(|other| other.name == rule.name) {
            let kind = if twin.is_built_in { "built-in rule" } else { "rule" };
            return Err(record.refuse(
                "name",
                format!("there is a {kind} {:?} already; give another name", rule.name),
            ));
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn rule(record: &Record<'_>, number: usize) -> Result<Rule, Error> {
    let name = record.get("name", values::name)?.unwrap_or_else(|| format!("rule {number}"));
    let actions = record
        .list("action", |text| values::choice("action", text, &Action::OF_RULES, Action::name))?;
    if actions.is_empty() {
        return Err(record
            .refuse("action", "this rule has no `action`; give one, such as `action: repair`"));
    }
    let pattern = |text: &str| {
        Pattern::new(text).map_err(|problem| format!("this is no regular expression: {problem}; put \\ before a sign that stands for itself"))
    };
    let usual = Rule::new(&name, actions);
    let rule = Rule {
        causes: record.list("cause", cause)?,
        exit_codes: record.list("exit_code", values::exit_code)?,
        signals: record.list("signal", values::signal)?,
        xids: record.list("xid", values::number)?,
        log: record.get("log", pattern)?,
        repeats: record.get("repeats", values::count)?.unwrap_or(usual.repeats),
        within: record.get("within", values::interval)?.unwrap_or(usual.within),
        min_spares: record.get("min_spares", values::number)?,
        max_spares: record.get("max_spares", values::number)?,
        min_remaining: record.get("min_remaining", values::amount)?,
        max_remaining: record.get("max_remaining", values::amount)?,
        budget: record.get("budget", values::number)?,
        backoff: record.get("backoff", values::duration)?.unwrap_or(usual.backoff),
        max_backoff: record.get("max_backoff", values::duration)?.unwrap_or(usual.max_backoff),
        ..usual
    };
    let given = [
        ("exit_code", rule.exit_codes.len()),
        ("signal", rule.signals.len()),
        ("xid", rule.xids.len()),
    ];
    if let [(first, _), (second, _), ..] =
        given.into_iter().filter(|&(_, count)| count > 0).collect::<Vec<_>>()[..]
    {
        return Err(record.refuse(
            second,
            format!("no fault has both `{first}` and `{second}`; write two rules"),
        ));
    }
    if rule.min_spares > rule.max_spares.or(rule.min_spares) {
        return Err(
            record.refuse("max_spares", "it is below `min_spares`, so the rule would never match")
        );
    }
    Ok(rule)
}

pub(crate) fn rulebook(layers: &Layers<'_>) -> Result<Rulebook, Error> {
    let usual = Rulebook::with(layers.file.rules.clone());
    let ratio = |text: &str| {
        let ratio = text
            .trim_end_matches(['x', 'X'])
            .parse()
            .ok()
            .filter(|ratio| (1.01..=1000.0).contains(ratio));
        ratio.ok_or_else(|| format!("`{text}` is not a number from 1.01 to 1000"))
    };
    Ok(Rulebook {
        min_ranks: layers.get("min-ranks", values::amount)?.unwrap_or(usual.min_ranks),
        max_reboots_at_once: layers
            .get("max-reboots-at-once", values::amount)?
            .unwrap_or(usual.max_reboots_at_once),
        may_scale_in: !layers.switch("no-scale-in")?,
        may_reboot: !layers.switch("no-reboot")?,
        straggler_ratio: layers.get("straggler-ratio", ratio)?.unwrap_or(usual.straggler_ratio),
        straggler_window: layers
            .get("straggler-window", values::interval)?
            .unwrap_or(usual.straggler_window),
        ..usual
    })
}
