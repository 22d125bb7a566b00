//! Generates `docs/reference/configuration.md` from the types of `rigboot.toml`, and holds both the
//! page and the limits that it states to the code.

use std::fs;

use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::settings_file::SettingsFile;
use super::tests::parse;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/configuration.md");
const UPDATE_VARIABLE: &str = "RIGBOOT_UPDATE_REFERENCE";
const UPDATE_COMMAND: &str = "make test-crates TEST_ARGS=reference_page";
const INTRODUCTION: &str = include_str!("reference_introduction.md");
/// The page starts with the tables that every site needs. The others follow in name order.
const FIRST_TABLES: [&str; 8] = ["", "network", "group", "node", "user", "mount", "boot", "ports"];

/// One table of `rigboot.toml`, or the file's top level.
struct TableReference {
    /// This is the dotted name, which is empty for the top level.
    path: String,
    is_array: bool,
    description: String,
    keys: Vec<KeyReference>,
}

struct KeyReference {
    name: String,
    is_required: bool,
    schema: Value,
}

fn all_tables() -> Vec<TableReference> {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<SettingsFile>();
    let mut tables = Vec::new();
    collect_tables(String::new(), false, schema.as_value(), &mut tables);
    tables.sort_by_key(|table| {
        let place = FIRST_TABLES.iter().position(|first| *first == table.path);
        (place.unwrap_or(usize::MAX), table.path.clone())
    });
    tables
}

/// Adds the table that `schema` describes to `tables`, with all tables below it.
fn collect_tables(path: String, is_array: bool, schema: &Value, tables: &mut Vec<TableReference>) {
    let is_table = |schema: &Value| schema.get("properties").is_some();
    let mut keys = Vec::new();
    for (name, member) in schema["properties"].as_object().unwrap() {
        let inner_path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        if is_table(member) {
            collect_tables(inner_path, false, member, tables);
        } else if is_table(&member["items"]) {
            collect_tables(inner_path, true, &member["items"], tables);
        } else if is_table(&member["additionalProperties"]) {
            let inner_path = format!("{inner_path}.\"ID\"");
            collect_tables(inner_path, false, &member["additionalProperties"], tables);
        } else {
            let is_required = items(&schema["required"]).iter().any(|required| required == name);
            keys.push(KeyReference { name: name.clone(), is_required, schema: member.clone() });
        }
    }
    keys.sort_by_key(|key| (!key.is_required, key.name.clone()));
    tables.push(TableReference { path, is_array, description: description(schema), keys });
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().to_owned()
}

/// Returns the JSON type, without the `null` that stands beside it for an optional key.
fn json_type(schema: &Value) -> &str {
    items(&schema["type"]).first().unwrap_or(&schema["type"]).as_str().unwrap()
}

/// Writes a value as an operator would type it.
fn as_toml(value: &Value) -> String {
    value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string())
}

impl TableReference {
    /// Returns the line that starts the table in `rigboot.toml`.
    fn header(&self) -> String {
        match (self.path.as_str(), self.is_array) {
            ("", _) => String::new(),
            (path, true) => format!("[[{path}]]"),
            (path, false) => format!("[{path}]"),
        }
    }

    fn to_markdown(&self) -> String {
        let heading = if self.path.is_empty() { "Top level".into() } else { self.header() };
        let rows = String::from_iter(self.keys.iter().map(KeyReference::to_row));
        let titles = "| key | type | default | limits | meaning |\n|---|---|---|---|---|";
        format!("\n## {heading}\n\n{}\n\n{titles}\n{rows}", self.description)
    }

    /// Whether the head accepts a file in which this table gives `key` this value.
    fn accepts(&self, key: &KeyReference, value: &str) -> bool {
        let parent = if self.path.starts_with("group.") { "[[group]]\nname = 'lab'\n" } else { "" };
        let id = if self.path.contains("interfaces") { "eth1" } else { "10de:2684" };
        let header = format!("{parent}{}", self.header().replace("ID", id));
        let required_keys = match self.path.as_str() {
            "network" => "interface = 'lan0'",
            "group" => "name = 'lab'",
            "node" => "mac = '02:00:00:00:00:01'",
            "user" => "name = 'ml1'",
            "mount" => "share = 'filer:/data'\npath = '/data'",
            _ if key.name == "mode" => "bond = ['eth2']",
            _ if key.name == "on" => "vlan = 5",
            _ => "",
        };
        parse(&format!("{header}\n{required_keys}\n{} = {value}", key.name)).is_ok()
    }
}

impl KeyReference {
    fn to_row(&self) -> String {
        let cells = [
            format!("`{}`", self.name),
            self.type_in_words(),
            self.default_in_words(),
            self.limits_in_words(),
            description(&self.schema).replace('\n', " "),
        ];
        format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
    }

    fn type_in_words(&self) -> String {
        match json_type(&self.schema) {
            "array" => format!("list of {}s", json_type(&self.schema["items"])),
            other => other.into(),
        }
    }

    fn default_in_words(&self) -> String {
        match (self.schema["x-default"].as_str(), &self.schema["default"]) {
            _ if self.is_required => "required".into(),
            (Some(words), _) => words.into(),
            (None, Value::Null) if json_type(&self.schema) == "array" => "`[]`".into(),
            (None, Value::Null) => "none".into(),
            (None, value) => format!("`{}`", as_toml(value)),
        }
    }

    /// Returns the lowest and the highest number that the key takes.
    fn range(&self) -> Option<(f64, f64)> {
        // The schema of a `u32` leaves its highest value out.
        let of_type = (self.schema["format"] == "uint32").then_some(u32::MAX.into());
        let range =
            self.schema["minimum"].as_f64().zip(self.schema["maximum"].as_f64().or(of_type));
        range.filter(|_| self.choices().is_empty())
    }

    fn choices(&self) -> Vec<String> {
        items(&self.schema["enum"]).iter().map(as_toml).collect()
    }

    fn limits_in_words(&self) -> String {
        let choices = self.choices();
        let limits = [
            self.range().map(|(lowest, highest)| format!("{lowest} to {highest}")),
            (!choices.is_empty()).then(|| format!("`{}`", choices.join("`, `"))),
            self.schema.get("maxLength").map(|most| format!("up to {most} bytes")),
            self.schema.get("maxItems").map(|most| format!("up to {most} items")),
            self.schema["x-limits"].as_str().map(String::from),
        ];
        Vec::from_iter(limits.into_iter().flatten()).join("; ")
    }
}

#[test]
fn the_reference_page_is_up_to_date() {
    let command = format!("{UPDATE_VARIABLE}=1 {UPDATE_COMMAND}");
    let notice = format!("<!-- Generated from server/src/config. To update it: {command} -->");
    let tables = String::from_iter(all_tables().iter().map(TableReference::to_markdown));
    let generated = format!("# Configuration reference\n\n{notice}\n\n{INTRODUCTION}{tables}");
    if std::env::var_os(UPDATE_VARIABLE).is_some() {
        fs::write(PAGE, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == generated,
        "docs/reference/configuration.md differs from the code; to update it, run: {command}"
    );
}

#[test]
fn every_table_and_key_is_described_in_its_own_doc_comment() {
    // A key without a doc comment would otherwise pass with the doc comment of its type.
    let of_figure = description(schemars::schema_for!(super::rates::Figure).as_value());
    let is_described = |text: &str| text.ends_with('.') && text != of_figure;
    for table in all_tables() {
        let header = table.header();
        assert!(is_described(&table.description), "describe {header} in its type's doc comment");
        for KeyReference { name, schema, .. } in &table.keys {
            assert!(
                is_described(&description(schema)),
                "describe `{name}` of {header} in whole sentences, in its field's doc comment"
            );
        }
    }
}

#[test]
fn the_stated_defaults_and_choices_are_accepted() {
    for table in all_tables() {
        for key in &table.keys {
            let default = Some(&key.schema["default"]).filter(|value| !value.is_null());
            for value in key.choices().into_iter().chain(default.map(as_toml)) {
                assert!(table.accepts(key, &value), "{} {} = {value}", table.header(), key.name);
            }
        }
    }
}

#[test]
fn every_number_has_a_stated_range_which_is_the_one_that_the_parser_enforces() {
    for table in all_tables() {
        // Limits that are no single range are put into words, and have tests of their own.
        let is_in_words = |key: &KeyReference| {
            key.schema["x-limits"].is_string() && key.schema["maximum"].is_null()
        };
        for key in table.keys.iter().filter(|key| key.choices().is_empty() && !is_in_words(key)) {
            let step = match json_type(&key.schema) {
                "integer" => 1.0,
                "number" => 0.0001,
                _ => continue,
            };
            let place = format!("{} {}", table.header(), key.name);
            let (lowest, highest) = key.range().unwrap_or_else(|| panic!("{place} has no range"));
            let accepted = [lowest - step, lowest, highest, highest + step]
                .map(|number| table.accepts(key, &number.to_string()));
            assert_eq!(accepted, [false, true, true, false], "{place}");
        }
    }
}
