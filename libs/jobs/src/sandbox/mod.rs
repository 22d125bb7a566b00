//! The one way to run a user's command: on a node, on the head and with `--local`.
//!
//! bubblewrap gives the command its own mounts and process IDs. The command never runs as root, has
//! a private directory, `/tmp` and `/dev/shm`, and ends when the process that started it does.

mod container;
mod directory;
mod launch;
mod limits;
mod outputs;
mod process;
mod squashfuse;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
pub use directory::WorkDirectory;
pub use process::{OnOutput, Termination};
use rigboot_containers::cdi::Gpus;
use rigboot_containers::cuda;
use rigboot_formats::DataDir;
use rigboot_spool::JobDirectory;
use rigboot_spool::reserve::NoRoom;
use rigboot_spool::runs::{Assignment, ResultHeader, RunExit, TaskSpec};
use rigboot_volumes::store::VolumeStore;

use self::container::Contained;
use self::limits::{Limits, Machine};
use self::volumes::{Mounts, StoredVolumes};
use crate::rendezvous::Place;

pub const KEY_VARIABLE: &str = "RIGBOOT_JOB_KEY";
/// A command's `PATH`, unless the node's environment sets another.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// This line of a script gives a runner its node's environment.
pub const LOAD_ENVIRONMENT: &str =
    "[ ! -r /etc/profile.d/rigboot.sh ] || . /etc/profile.d/rigboot.sh";
/// The user and the group that take root's place.
pub const NOBODY: u32 = 65534;
/// Python would otherwise hold back what it prints into a pipe, and a running job would show no log.
const UNBUFFERED: &str = "PYTHONUNBUFFERED";

/// The user as whom root runs a command.
#[derive(Clone, Copy)]
pub struct RunAs {
    pub uid: u32,
    pub gid: u32,
}

impl Default for RunAs {
    fn default() -> Self {
        Self { uid: NOBODY, gid: NOBODY }
    }
}

/// What a command is run for. That decides what it sees, and how much it may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// A run on a node. It sees the node's files and network, and Slurm enforces its limits.
    NodeRun,
    /// A run with `--local`. It sees the system's programs and the network.
    LocalRun,
    /// A run on the head, against which a node's result is compared.
    Recomputation,
    /// A verifier or a comparison.
    Check,
    Merge,
}

/// What a machine's commands see, beyond what their purpose gives them.
#[derive(Clone, Default)]
pub struct Sandbox {
    /// These folders are writable, at their own paths.
    pub shared: Vec<PathBuf>,
    /// These folders look empty, even if they lie among the system's programs.
    pub hidden: Vec<PathBuf>,
    /// Without these, volumes come from a node's daemon.
    pub volumes: Option<Arc<StoredVolumes>>,
    pub user: RunAs,
}

/// Returns the GPUs for the task's image. Fails if the task would fall back to the CPU here.
pub(crate) fn gpus_for(task: &TaskSpec) -> Result<Gpus> {
    let mut gpus = Gpus::default();
    if task.gpus > 0 && task.image.is_some() {
        gpus = Gpus::given()?;
        gpus.require(task.gpus, task.cuda)?;
    } else if let Some(needed) = task.cuda.filter(|_| task.gpus > 0) {
        cuda::require(needed, cuda::loaded_driver())?;
    }
    Ok(gpus)
}

impl Sandbox {
    /// Hides the head's data, and takes volumes from it.
    pub fn on_head(data: &DataDir) -> Self {
        let volumes = Some(Arc::new(StoredVolumes::new(VolumeStore::in_data_dir(data))));
        Self { hidden: vec![data.root().into()], volumes, ..Self::default() }
    }

    /// Returns the UID that the commands have.
    pub(crate) fn uid(&self) -> u32 {
        match nix::unistd::geteuid() {
            own if own.is_root() => self.user.uid,
            own => own.as_raw(),
        }
    }

    pub(crate) fn store(&self) -> Option<&VolumeStore> {
        self.volumes.as_ref().map(|volumes| &volumes.store)
    }

    pub(crate) fn directory_with_inputs(
        &self,
        job: &JobDirectory,
        task: &TaskSpec,
    ) -> Result<WorkDirectory> {
        let directory = WorkDirectory::for_user(&std::env::temp_dir(), self.user)?;
        directory.fill(job, ".", task.inputs.iter().map(|(name, input)| (name, *input)))?;
        for &pack in &task.packs {
            directory.unpack(pack, job.open_file(pack.blob.hash)?)?;
        }
        Ok(directory)
    }

    /// Runs a command in `directory`, within the task's limits.
    pub async fn run(
        &self,
        purpose: Purpose,
        directory: &WorkDirectory,
        words: &[String],
        environment: &BTreeMap<String, String>,
        task: &TaskSpec,
    ) -> Result<(RunExit, Termination)> {
        self.run_watched(purpose, directory, words, environment, task, &|_| {}).await
    }

    async fn run_watched(
        &self,
        purpose: Purpose,
        directory: &WorkDirectory,
        words: &[String],
        environment: &BTreeMap<String, String>,
        task: &TaskSpec,
        on_output: OnOutput<'_>,
    ) -> Result<(RunExit, Termination)> {
        let limits = Limits::of(purpose, task, Machine::this()?);
        let cores = limits.map(|limits| limits::Cores::reserve(limits.cores)).transpose()?;
        let gpus = match purpose {
            Purpose::Check | Purpose::Merge => Gpus::default(),
            _ => gpus_for(task)?,
        };
        let mut mounts = Mounts::of(task, self.volumes.as_deref()).await?;
        let launch = launch::Launch {
            sandbox: self,
            purpose,
            directory,
            cores: cores.as_ref(),
            has_gpus: task.gpus > 0,
            volumes: &task.volumes,
            mounts: &mounts,
            user: task.user.as_deref(),
        };
        let contain = |id| Contained::prepare(&launch, id, gpus, words, environment);
        let contained = task.image.as_ref().map(contain).transpose()?;
        let command = launch.command(words, environment, contained.as_ref())?;
        let program = words.first().map_or("", String::as_str);
        let bytes = limits.map(|limits| limits.bytes);
        let (mut exit, mut termination) = tokio::select! {
            end = process::supervise(command, program, task.seconds, bytes, on_output) => end?,
            cause = mounts.lost() => bail!(cause),
            () = directory.cuts_into_reserve(), if task.user.is_some() && purpose != Purpose::NodeRun => {
                (RunExit { failure: Some(NoRoom::CAUSE.into()), ..RunExit::default() }, Termination::Killed)
            }
        };
        mounts.require_to_have_lasted()?;
        if termination == Termination::Exited
            && contained.is_some_and(|contained| contained.bundle.process().is_none())
        {
            exit.failure = Some(process::why_not_started(program, &exit.log));
            termination = Termination::NeverStarted;
        }
        Ok((exit, termination))
    }

    /// Runs an assignment whose inputs are in place. It is the controller that notices a missing
    /// output.
    pub async fn execute(
        &self,
        purpose: Purpose,
        directory: &WorkDirectory,
        assignment: &Assignment,
        place: Option<&Place>,
        on_output: OnOutput<'_>,
    ) -> Result<ResultHeader> {
        let Assignment { task, order: request, node } = assignment;
        let mut environment = task.environment.clone();
        environment.extend(request.environment.clone());
        environment.insert("RIGBOOT_NODE".into(), node.to_string());
        environment.insert(UNBUFFERED.into(), "1".into());
        environment.extend(place.into_iter().flat_map(|place| place.variables(task.gpus)));
        let run =
            self.run_watched(purpose, directory, &task.command, &environment, task, on_output);
        let (mut exit, _) = run.await?;
        let mut sizes = BTreeMap::new();
        if exit.failure.is_none() {
            match outputs::sizes_in(directory, assignment) {
                Ok(found) => sizes = found,
                Err(error) => exit.failure = Some(format!("{error:#}")),
            }
        }
        Ok(ResultHeader { exit, sizes, rank: place.map_or(0, |place| place.rank) })
    }
}
