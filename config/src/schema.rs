//! The JSON Schema of a config file, for editors. It comes from the tables that the reader uses.

use reknit_protocol::Action;
use serde_json::{Map, Value, json};

use crate::records::{Field, Form};
use crate::settings::{SETTINGS, Setting};
use crate::{probes, rules};

pub fn schema() -> Value {
    let mut keys: Map<String, Value> = SETTINGS.iter().map(|s| (s.key(), setting(s))).collect();
    let help = "The first rule that matches a fault says what is done";
    keys.insert(
        "rules".into(),
        list(help, rules::FIELDS, rules::MAX_RULES, ("required", json!(["action"]))),
    );
    let (help, word) =
        ("The script's arguments", json!({ "type": ["string", "number", "boolean"] }));
    keys.insert(
        "args".into(),
        json!({ "description": help, "type": ["array", "null"], "items": word }),
    );
    let either = json!([{ "required": ["command"] }, { "required": ["url"] }]);
    let help = "The operator's own checks of a node";
    keys.insert("probes".into(), list(help, probes::FIELDS, probes::MAX_PROBES, ("oneOf", either)));
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "reknit's config file",
        "type": ["object", "null"],
        "additionalProperties": false,
        "properties": keys,
    })
}

fn setting(setting: &Setting) -> Value {
    let (key, allowed) = match setting.name {
        "on-failure" => ("enum", json!(Action::ALL.map(Action::name))),
        "during-reboot" => ("enum", json!(["auto", "repair"])),
        _ if setting.is_switch() => ("type", json!("boolean")),
        _ if setting.takes_keys() => ("type", json!(["string", "object"])),
        _ if setting.value == "LIST" => ("type", json!(["string", "number", "array"])),
        // To some readers of YAML, `off` is false.
        _ if setting.value.ends_with("|off") => ("type", json!(["string", "number", "boolean"])),
        _ => ("type", json!(["string", "number"])),
    };
    json!({ "description": setting.help, key: allowed })
}

fn list(help: &str, fields: &[Field], most: usize, (key, needed): (&str, Value)) -> Value {
    let keys: Map<String, Value> = fields.iter().map(|f| (f.key.to_owned(), field(f))).collect();
    let item =
        json!({ "type": "object", "additionalProperties": false, key: needed, "properties": keys });
    json!({ "description": help, "type": ["array", "null"], "maxItems": most, "items": item })
}

fn field(field: &Field) -> Value {
    let mut one = match field.form {
        Form::Text => json!({ "type": "string" }),
        Form::Number => json!({ "type": "integer", "minimum": 0 }),
        Form::Remediation => json!({ "type": ["string", "number"] }),
        Form::Choice(choices) => {
            let choices = choices()
                .into_iter()
                .map(|(name, help)| json!({ "const": name, "description": help }));
            json!({ "oneOf": choices.collect::<Value>() })
        }
    };
    if field.takes_a_list {
        one = json!({ "anyOf": [one, { "type": "array", "minItems": 1, "items": one }] });
    }
    one["description"] = field.help.into();
    one
}
