//! A benchmark's figures, each with its target if it has one.

use rigboot_tests::target_path;
use serde_json::{Value, json};

#[derive(Default)]
pub struct Table(Vec<Value>);

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Table {
    pub fn add(&mut self, what: impl AsRef<str>, measured: f64) {
        self.push(what.as_ref(), measured, None);
    }

    pub fn at_most(&mut self, what: impl AsRef<str>, measured: f64, target: f64) {
        self.push(what.as_ref(), measured, Some((target, measured <= target)));
    }

    pub fn at_least(&mut self, what: impl AsRef<str>, measured: f64, target: f64) {
        self.push(what.as_ref(), measured, Some((target, measured >= target)));
    }

    fn push(&mut self, what: &str, measured: f64, goal: Option<(f64, bool)>) {
        let (target, met) = goal.unzip();
        self.0.push(json!({"what": what, "measured": (measured * 1000.0).round() / 1000.0, "target": target, "met": met}));
    }

    /// Prints the rows, and writes them to `target/bench/NAME.json`.
    pub fn publish(&self, name: &str) {
        println!("{:<84} {:>10} {:>8}", "", "measured", "target");
        for row in &self.0 {
            let goal = row["met"].as_bool().map(|met| {
                format!(" {:>8}  {}", row["target"].to_string(), if met { "met" } else { "MISSED" })
            });
            println!(
                "{:<84} {:>10.2}{}",
                row["what"].as_str().unwrap(),
                row["measured"].as_f64().unwrap(),
                goal.unwrap_or_default()
            );
        }
        let path = target_path("bench").join(format!("{name}.json"));
        rigboot_delivery::files::replace(path, 0o644, format!("{:#}\n", json!({"rows": self.0})))
            .unwrap();
    }
}
