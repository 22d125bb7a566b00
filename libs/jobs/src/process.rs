//! Runs a user's command in a directory of its own.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use backon::{ConstantBuilder, Retryable};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rigboot_spool::JobDirectory;
use rigboot_spool::runs::{Assignment, FileName, InputFile, MAX_LOG_BYTES, ResultHeader, RunExit};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

pub const KEY_VARIABLE: &str = "RIGBOOT_JOB_KEY";
/// These variables must not leak in from the environment of the process that started us.
const OWN_VARIABLES: [&str; 5] =
    [KEY_VARIABLE, "RIGBOOT_PART", "RIGBOOT_PARTS", "RIGBOOT_STEP", "RIGBOOT_OVERLAP"];
/// How long to read on after the command ends. A process that left its group may hold the pipe
/// open.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// A child that is forked while a script is being written keeps that script busy until its own
/// exec.
const WHILE_BUSY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(50);

/// A temporary directory for one command. Dropping this value removes the directory.
pub struct WorkDirectory(TempDir);

#[derive(PartialEq)]
pub enum Termination {
    Exited,
    /// A signal ended the command, or it ran out of time.
    Killed,
    NeverStarted,
}

/// Dropping this value kills the command and every process in its group.
struct ProcessGroup(Child);

impl ProcessGroup {
    fn leader(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Returns the CPU time of the command and of the children that it waited for. The command must
    /// have ended, and must not have been reaped.
    fn cpu_seconds(&self) -> f64 {
        let status =
            fs::read_to_string(format!("/proc/{}/stat", self.leader())).unwrap_or_default();
        let fields = status.rsplit(')').next().unwrap_or_default().split_whitespace();
        fields.skip(11).take(4).flat_map(str::parse::<f64>).sum::<f64>() / 100.0
    }

    fn kill(&self) {
        let _ = killpg(self.leader(), Signal::SIGKILL);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
        let _ = self.0.wait();
    }
}

impl WorkDirectory {
    pub fn new_in(parent: &Path) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("rigboot-job-").tempdir_in(parent);
        Ok(Self(directory.with_context(|| format!("cannot write to {}", parent.display()))?))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn create(&self, name: &str, executable: bool) -> Result<File> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(self.0.path()))?;
        let mode = if executable { 0o755 } else { 0o644 };
        Ok(OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path)?)
    }

    /// Copies files from the spool. With links, a command could change what the spool holds.
    pub fn fill<'a>(
        &self,
        job: &JobDirectory,
        folder: &str,
        files: impl IntoIterator<Item = (&'a FileName, InputFile)>,
    ) -> Result<()> {
        for (name, InputFile { blob, executable }) in files {
            let mut copy = self.create(&format!("{folder}/{name}"), executable)?;
            io::copy(&mut job.open_file(blob.hash)?, &mut copy)?;
        }
        Ok(())
    }

    pub async fn run(
        &self,
        words: &[String],
        environment: &BTreeMap<String, String>,
        seconds: u64,
    ) -> Result<(RunExit, Termination)> {
        let (program, arguments) = words.split_first().context("there is no command")?;
        let (reader, writer) = io::pipe()?;
        // `./work` means the input of that name.
        let path = if program.contains('/') { self.path(program) } else { program.into() };
        let mut command = Command::new(path);
        command.args(arguments).current_dir(self.0.path()).process_group(0).stdin(Stdio::null());
        for name in OWN_VARIABLES {
            command.env_remove(name);
        }
        command.envs(environment).stdout(writer.try_clone()?).stderr(writer);
        let mut group = match spawn(command).await {
            Ok(child) => ProcessGroup(child),
            Err(error) => {
                let failure = Some(format!("cannot run {program}: {error}"));
                return Ok((RunExit { failure, ..RunExit::default() }, Termination::NeverStarted));
            }
        };
        let mut pipe = pipe::Receiver::from_owned_fd(reader.into())?;
        let mut tail = VecDeque::new();
        let mut listen = Box::pin(futures_util::future::maybe_done(async {
            let mut chunk = vec![0; MAX_LOG_BYTES];
            while let Ok(count @ 1..) = pipe.read(&mut chunk).await {
                tail.extend(&chunk[..count]);
                tail.drain(..tail.len().saturating_sub(MAX_LOG_BYTES));
            }
        }));
        let leader = group.leader();
        let end = move || waitid(Id::Pid(leader), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        let end =
            tokio::time::timeout(Duration::from_secs(seconds), tokio::task::spawn_blocking(end));
        let is_late = tokio::select! {
            end = end => end.is_err(),
            never = async { listen.as_mut().await; std::future::pending().await } => never,
        };
        let cpu_seconds = group.cpu_seconds();
        group.kill();
        let _ = tokio::time::timeout(DRAIN_TIME, listen).await;
        let status = group.0.wait()?;
        let failure = match is_late {
            true => Some(format!("it took over {} min; see resources.minutes", seconds / 60)),
            false => (!status.success()).then(|| format!("{program} failed ({status})")),
        };
        let log = String::from_utf8_lossy(tail.make_contiguous()).into_owned();
        Ok((
            RunExit { failure, log, cpu_seconds },
            status.code().map_or(Termination::Killed, |_| Termination::Exited),
        ))
    }

    /// Runs an assignment whose inputs are in place. It is the controller that notices a missing
    /// output.
    pub async fn execute(&self, assignment: &Assignment) -> Result<ResultHeader> {
        let Assignment { task, order: request, node } = assignment;
        let mut environment = task.environment.clone();
        environment.extend(request.environment.clone());
        environment.insert("RIGBOOT_NODE".into(), node.to_string());
        let (mut exit, _) = self.run(&task.command, &environment, task.seconds).await?;
        let mut sizes = BTreeMap::new();
        for (name, &most) in
            task.outputs.iter().filter(|(name, _)| !request.given.contains_key(name))
        {
            match fs::metadata(self.path(name.as_str())).ok().filter(fs::Metadata::is_file) {
                Some(file) if file.len() > most => {
                    exit.failure.get_or_insert(format!("{name} is over its max_bytes of {most}"));
                }
                file => sizes.extend(file.map(|file| (name.clone(), file.len()))),
            }
        }
        sizes.retain(|_, _| exit.failure.is_none());
        Ok(ResultHeader { exit, sizes })
    }
}

async fn spawn(mut command: Command) -> io::Result<Child> {
    (|| std::future::ready(command.spawn()))
        .retry(WHILE_BUSY)
        .when(|error| error.kind() == io::ErrorKind::ExecutableFileBusy)
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(script: &str, seconds: u64) -> RunExit {
        let directory = WorkDirectory::new_in(&std::env::temp_dir()).unwrap();
        let words = ["sh", "-c", script].map(String::from);
        directory
            .run(&words, &[("A".into(), "$(echo x); y".into())].into(), seconds)
            .await
            .unwrap()
            .0
    }

    #[tokio::test]
    async fn the_logs_end_is_kept_and_nothing_outlives_its_command() {
        let exit = run(r#"seq 100000; echo "$A" >&2; sleep 600 & echo $!; exit 3"#, 600).await;
        let [_, parameter, sleeper] = *exit.log.lines().collect::<Vec<_>>().last_chunk().unwrap();
        assert_eq!((parameter, exit.log.len()), ("$(echo x); y", MAX_LOG_BYTES));
        assert_eq!(exit.failure.as_deref(), Some("sh failed (exit status: 3)"));
        assert_eq!(fs::read(format!("/proc/{sleeper}/cmdline")).unwrap_or_default(), b"");
    }

    #[tokio::test]
    async fn a_command_that_runs_out_of_time_is_killed() {
        assert!(run("sleep 600", 1).await.failure.unwrap().starts_with("it took over"));
    }
}
