//! Runs a program to its end, and returns its standard output or an error that says why it failed.

use std::process::{Command, ExitStatus, Output};
use std::time::Duration;
use std::{fmt, io};

use crate::text::printable;

const TAIL_LINES: usize = 10;
const LINE_CHARS: usize = 300;

/// `Display` gives one bounded line for the operator, without the arguments, which may be secret.
/// `Debug` gives the whole command line and all of the output, for a failed test.
pub struct CommandError {
    pub program: String,
    command_line: String,
    pub cause: CommandFailure,
}

#[derive(Debug)]
pub enum CommandFailure {
    CannotRun(io::Error),
    TimedOut(Duration),
    Exited { status: ExitStatus, stdout: String, stderr: String },
}

impl CommandError {
    fn new(command: &Command, cause: CommandFailure) -> Self {
        Self {
            program: command.get_program().to_string_lossy().into_owned(),
            command_line: format!("{command:?}"),
            cause,
        }
    }

    /// Replaces the program's name in the message, where the operator knows it by another.
    pub fn named(self, program: impl Into<String>) -> Self {
        Self { program: program.into(), ..self }
    }

    /// The last lines of the standard error, or of the standard output if the program wrote no
    /// error. They are joined into one line that is safe to print.
    pub fn tail(&self) -> String {
        let CommandFailure::Exited { stdout, stderr, .. } = &self.cause else {
            return String::new();
        };
        let text = if stderr.trim().is_empty() { stdout } else { stderr };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let mut tail =
            Vec::from_iter(lines.rev().take(TAIL_LINES).map(|line| printable(line, LINE_CHARS)));
        tail.reverse();
        tail.join("; ")
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = &self.program;
        match &self.cause {
            CommandFailure::CannotRun(error) => write!(out, "cannot run {program}: {error}"),
            CommandFailure::TimedOut(limit) => write!(out, "{program} took over {limit:?}"),
            CommandFailure::Exited { status, .. } => match self.tail().as_str() {
                "" => write!(out, "{program} failed ({status})"),
                tail => write!(out, "{program} failed ({status}): {tail}"),
            },
        }
    }
}

impl fmt::Debug for CommandError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let command_line = &self.command_line;
        match &self.cause {
            CommandFailure::Exited { status, stdout, stderr } => {
                write!(out, "{command_line} failed ({status}):\n{stdout}{stderr}")
            }
            _ => write!(out, "{command_line}: {self}"),
        }
    }
}

impl std::error::Error for CommandError {}

/// The standard output of a command that must succeed, as text.
pub fn output_of(command: &mut Command) -> Result<String, CommandError> {
    bytes_of(command).map(|bytes| text_of(&bytes))
}

/// The standard output of a command that must succeed, byte for byte.
pub fn bytes_of(command: &mut Command) -> Result<Vec<u8>, CommandError> {
    let output = command.output();
    require_success(command, output)
}

/// Like [`output_of`], with `input` on the program's standard input. The program is killed if it
/// runs past `limit`, or if the future is dropped.
#[cfg(feature = "tokio")]
pub async fn output_of_async(
    command: &mut tokio::process::Command,
    input: &[u8],
    limit: Option<Duration>,
) -> Result<String, CommandError> {
    let output = run_async(command, input, limit).await?;
    require_success(command.as_std(), Ok(output)).map(|bytes| text_of(&bytes))
}

/// Like [`output_of_async`], for a program whose output counts whatever its exit status.
#[cfg(feature = "tokio")]
pub async fn run_async(
    command: &mut tokio::process::Command,
    input: &[u8],
    limit: Option<Duration>,
) -> Result<Output, CommandError> {
    use std::process::Stdio;

    use tokio::io::AsyncWriteExt;

    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let run = async {
        let mut child = command.spawn()?;
        let stdin = child.stdin.take();
        let write_input = async {
            if let Some(mut stdin) = stdin {
                // A program may end without reading its input. Its status says whether it failed.
                let _ = stdin.write_all(input).await;
            }
        };
        // Both go on at once, because a program with a full output pipe reads no more input.
        let ((), output) = tokio::join!(write_input, child.wait_with_output());
        output
    };
    let run = async { run.await.map_err(CommandFailure::CannotRun) };
    let output = match limit {
        Some(limit) => {
            tokio::time::timeout(limit, run).await.unwrap_or(Err(CommandFailure::TimedOut(limit)))
        }
        None => run.await,
    };
    output.map_err(|cause| CommandError::new(command.as_std(), cause))
}

fn require_success(command: &Command, output: io::Result<Output>) -> Result<Vec<u8>, CommandError> {
    let cause = match output {
        Ok(output) if output.status.success() => return Ok(output.stdout),
        Ok(Output { status, stdout, stderr }) => {
            CommandFailure::Exited { status, stdout: text_of(&stdout), stderr: text_of(&stderr) }
        }
        Err(error) => CommandFailure::CannotRun(error),
    };
    Err(CommandError::new(command, cause))
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    fn message(script: &str) -> String {
        output_of(&mut shell(script)).unwrap_err().to_string()
    }

    #[test]
    fn success_gives_the_standard_output_alone() {
        assert_eq!(output_of(&mut shell("echo out; echo warning >&2")).unwrap(), "out\n");
        assert_eq!(bytes_of(&mut shell(r"printf '\377'")).unwrap(), [0xff]);
    }

    #[test]
    fn a_failure_names_the_program_its_status_and_its_last_words() {
        assert_eq!(
            message(r"echo out; printf 'one\n\ntwo\033\n' >&2; exit 3"),
            r"sh failed (exit status: 3): one; two\u{1b}"
        );
        assert_eq!(message("echo out; exit 1"), "sh failed (exit status: 1): out");
        assert_eq!(message("exit 1"), "sh failed (exit status: 1)");
        assert!(
            message("seq 99 >&2; exit 1").ends_with("): 90; 91; 92; 93; 94; 95; 96; 97; 98; 99")
        );
    }

    #[test]
    fn a_missing_program_is_named() {
        let error = output_of(&mut Command::new("/absent/hook")).unwrap_err();
        assert!(error.to_string().starts_with("cannot run /absent/hook: No such file"));
    }

    #[cfg(feature = "tokio")]
    #[tokio::test]
    async fn input_larger_than_a_pipe_comes_back() {
        let input = "x".repeat(1_000_000);
        let output = output_of_async(&mut shell("cat").into(), input.as_bytes(), None).await;
        assert!(output.unwrap() == input);
    }

    #[cfg(feature = "tokio")]
    #[tokio::test]
    async fn a_program_that_hangs_is_given_up() {
        let limit = Some(Duration::from_millis(10));
        let error = output_of_async(&mut shell("exec sleep 600").into(), b"", limit).await;
        assert_eq!(error.unwrap_err().named("the hook").to_string(), "the hook took over 10ms");
    }
}
