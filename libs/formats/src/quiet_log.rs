//! Logging for loops that try again, and would otherwise repeat one error for ever.

use anyhow::Result;

/// Prints a message only if it differs from the one before.
#[derive(Default)]
pub struct QuietLog(String);

impl QuietLog {
    pub fn say(&mut self, message: String) {
        if message != self.0 && !message.is_empty() {
            eprintln!("{message}");
        }
        self.0 = message;
    }

    /// After a success, the same error is printed again.
    pub fn report<T>(&mut self, outcome: Result<T>) -> Option<T> {
        self.say(outcome.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default());
        outcome.ok()
    }
}
