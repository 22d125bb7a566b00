//! Limits what an agent's messages may cost the head. Past a limit, the link is closed.

use anyhow::{Context, Result, ensure};
use rigboot_formats::gpu_monitor;
use rigboot_formats::wire::FromAgent;

/// These are several times what the log and the proof of a node with many GPUs need.
const MAX_MESSAGES: usize = 2000;
const MAX_BYTES: usize = 256 << 20;
/// Each change has the whole inventory stored anew, however short its message is.
const MAX_HARDWARE_CHANGES: usize = 50;
/// A value of two bytes can take a hundred times as much memory once it is parsed.
const MAX_VALUES: usize = 65_536;

/// What an agent has sent since the last heartbeat.
#[derive(Default)]
pub struct Allowance {
    messages: usize,
    bytes: usize,
    hardware_changes: usize,
}

impl Allowance {
    pub fn spend_message(&mut self) -> Result<()> {
        self.messages += 1;
        ensure!(self.messages <= MAX_MESSAGES, "it sends too much");
        Ok(())
    }

    pub fn spend_hardware_change(&mut self) -> Result<()> {
        self.hardware_changes += 1;
        ensure!(self.hardware_changes <= MAX_HARDWARE_CHANGES, "its hardware changes too often");
        Ok(())
    }
}

/// Counts the items of all arrays and objects without parsing them. An empty one counts as one item.
fn count_values(json: &str) -> usize {
    let (mut count, mut in_string, mut is_escaped) = (0, false, false);
    for byte in json.bytes() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' | b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

fn require_few_values(json: &str) -> Result<()> {
    ensure!(count_values(json) <= MAX_VALUES, "it sent more than {MAX_VALUES} values at once");
    Ok(())
}

pub fn parse(text: &str, allowance: &mut Allowance) -> Result<FromAgent> {
    allowance.bytes += text.len();
    ensure!(allowance.bytes <= MAX_BYTES, "it sends too much");
    require_few_values(text)?;
    // The parser's error would quote the message.
    let message = serde_json::from_str(text).ok().context("it sent nonsense")?;
    if let FromAgent::Worker { worker, line } = &message
        && worker.as_str() == gpu_monitor::WORKER
    {
        require_few_values(line)?;
    }
    Ok(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_message_with_too_many_values_or_levels_is_refused_also_inside_a_monitors_line() {
        let refusal =
            |text: String| parse(&text, &mut Allowance::default()).unwrap_err().to_string();
        let many = json!({"type": "problems", "problems": vec![""; MAX_VALUES]});
        let line = json!({"cards": vec![json!({}); MAX_VALUES]}).to_string();
        let inside = json!({"type": "worker", "worker": gpu_monitor::WORKER, "line": line});
        for message in [many, inside] {
            assert_eq!(refusal(message.to_string()), "it sent more than 65536 values at once");
        }
        let deep = format!(r#"{{"type": "new", "a": {}{}}}"#, "[".repeat(9999), "]".repeat(9999));
        assert_eq!(refusal(deep), "it sent nonsense");
    }

    #[test]
    fn an_allowance_runs_out() {
        let mut allowance = Allowance { bytes: MAX_BYTES - 20, ..Allowance::default() };
        let parsed = [(); 2].map(|()| parse(r#"{"type": "new"}"#, &mut allowance).is_ok());
        assert_eq!(parsed, [true, false]);
        let changes = (0..999).take_while(|_| allowance.spend_hardware_change().is_ok()).count();
        assert_eq!(changes, MAX_HARDWARE_CHANGES);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_inside_a_string_counts(texts in prop::collection::vec(r#"[\\",\[{a]*"#, 1..9)) {
            prop_assert_eq!(count_values(&json!({"all": texts}).to_string()), 1 + texts.len());
        }
    }
}
