//! Assertions, and checks that share one slow set-up but fail separately.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "expected {wanted:?} in:\n{text}");
}

/// Runs named checks one after another, so that a failed check does not hide the later ones.
/// Dropping it fails the test if any check has failed.
#[derive(Default)]
pub struct Checks {
    failed: Vec<String>,
}

impl Checks {
    #[expect(clippy::explicit_write, reason = "a passing test's `eprintln!` is hidden")]
    pub fn run<T>(&mut self, name: &str, check: impl FnOnce() -> T) {
        let verdict = if self.passes(name, check) { "ok" } else { "FAILED" };
        let thread = std::thread::current();
        let module = thread.name().unwrap_or_default().split("::").next().unwrap_or_default();
        writeln!(std::io::stderr(), "  check {module}: {name} ... {verdict}").unwrap();
    }

    fn passes<T>(&mut self, name: &str, check: impl FnOnce() -> T) -> bool {
        let passed = catch_unwind(AssertUnwindSafe(check)).is_ok();
        if !passed {
            self.failed.push(name.into());
        }
        passed
    }
}

impl Drop for Checks {
    fn drop(&mut self) {
        if !self.failed.is_empty() && !std::thread::panicking() {
            panic!("these checks failed:\n  {}", self.failed.join("\n  "));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_check_lets_the_next_one_run_and_then_fails_the_test() {
        let mut next_ran = false;
        let panic = catch_unwind(AssertUnwindSafe(|| {
            let mut checks = Checks::default();
            checks.passes("one that is meant to fail", || assert_contains("a", "b"));
            checks.passes("the next", || next_ran = true);
        }));
        let message = panic.unwrap_err().downcast::<String>().unwrap();
        assert_eq!(*message, "these checks failed:\n  one that is meant to fail");
        assert!(next_ran);
    }
}
