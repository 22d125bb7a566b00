//! How a rank finds its job: from what it is told, and otherwise from torchrun's or Slurm's variables.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::host_list;
use rigboot_formats::text::TextFile;

use crate::control::noise::JobKey;
use crate::fabric::Provider;
use crate::rank::{MAX_RANKS, Rank, Side};

pub const KEY_VARIABLE: &str = "RIGBOOT_WEIGHTS_KEY";
const DEFAULT_PORT: u16 = 8476;
/// These ports lie below those that the kernel hands out, and below torchrun's usual one.
const SLURM_PORTS: std::ops::Range<u32> = 20_000..29_000;

/// This function is called now and then during a wait. An error from it ends the wait.
pub type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;

#[derive(Clone, Default, clap::Args)]
pub struct Launch {
    /// Where sender 0 listens [default: from torchrun or Slurm; the port alone defaults to 8476]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub at: Option<String>,
    /// This process's number, from 0 [default: from torchrun or Slurm, or 0]
    #[arg(long, value_name = "I")]
    pub rank: Option<u32>,
    /// The number of processes on this side [default: from torchrun or Slurm, or 1]
    #[arg(long, value_name = "N")]
    pub ranks: Option<u32>,
    /// Ranks count through both sides: the first N send, and the rest receive
    #[arg(long, value_name = "N")]
    pub senders: Option<u32>,
    /// A file that holds the job's key [default: the key is in $RIGBOOT_WEIGHTS_KEY]
    #[arg(long, value_name = "FILE")]
    pub key_file: Option<PathBuf>,
    /// The libfabric provider [default: the first of efa, verbs and tcp that all ranks have]
    #[arg(long)]
    pub provider: Option<Provider>,
    /// The NIC, as `fi_info` names its domain [default: an RDMA card by local rank, or else the
    /// NIC that leads to sender 0]
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// How long another rank may be silent or late
    #[arg(long, value_name = "SECONDS", default_value_t = 60.0)]
    pub timeout: f64,
}

#[derive(Clone)]
pub struct RankOptions {
    /// The coordinator's address, with its port.
    pub at: String,
    pub rank: Rank,
    /// The number of ranks on this rank's side.
    pub ranks: u32,
    /// A number that counts up among the ranks of one machine.
    pub local_rank: u32,
    pub key: JobKey,
    pub provider: Option<Provider>,
    pub device: Option<String>,
    pub timeout: Duration,
    pub interrupt: Option<Interrupt>,
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Launch {
    pub fn resolve(&self, side: Side) -> Result<RankOptions> {
        self.resolve_with(side, &|name| std::env::var(name).ok())
    }

    pub fn resolve_with(&self, side: Side, variables: Variables) -> Result<RankOptions> {
        let variables = &|name: &str| variables(name).filter(|text| !text.trim().is_empty());
        ensure!(
            (1.0..=1e6).contains(&self.timeout),
            "the timeout must be from 1 to 1000000 seconds"
        );
        let (rank, ranks, local_rank) = self.place(side, variables)?;
        let at = match &self.at {
            Some(at) => with_port(at.trim())?,
            None => launcher_address(variables)?,
        };
        let key = match &self.key_file {
            Some(path) => {
                JobKey::new(&TextFile::read(path)?.text).context(path.display().to_string())?
            }
            None => {
                let missing =
                    || format!("the job needs a key; set {KEY_VARIABLE}, or name a key file");
                JobKey::new(&variables(KEY_VARIABLE).with_context(missing)?)
                    .context(KEY_VARIABLE)?
            }
        };
        let provider = self.provider;
        let device = self.device.clone();
        let timeout = Duration::from_secs_f64(self.timeout);
        Ok(RankOptions {
            at,
            rank,
            ranks,
            local_rank,
            key,
            provider,
            device,
            timeout,
            interrupt: None,
        })
    }

    /// Returns the rank, the number of ranks on its side, and its local rank.
    fn place(&self, side: Side, variables: Variables) -> Result<(Rank, u32, u32)> {
        // torchrun may itself run under Slurm. A batch script's own shell is in no step.
        let names = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")];
        let names = names.into_iter().find(|(a, b)| variables(a).and(variables(b)).is_some());
        let choose = |given: Option<u32>, name: Option<&str>, default| match (given, name) {
            (None, Some(name)) => number(variables, name),
            _ => Ok(given.unwrap_or(default)),
        };
        let mut rank = choose(self.rank, names.map(|names| names.0), 0)?;
        let mut ranks = choose(self.ranks, names.map(|names| names.1), 1)?;
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}; they count from 0");
        // Processes that one Slurm task starts all inherit its local ID, which then tells nothing.
        let is_task = self.rank.is_none() && names.is_some_and(|names| names.0 == "SLURM_PROCID");
        let mut local_names = ["LOCAL_RANK"].into_iter().chain(is_task.then_some("SLURM_LOCALID"));
        // Some programs set LOCAL_RANK to -1 to say that they have none.
        let local_rank = local_names.find_map(|name| number(variables, name).ok()).unwrap_or(rank);
        if let Some(senders) = self.senders {
            ensure!(
                (1..ranks).contains(&senders),
                "{senders} of {ranks} ranks cannot be the senders"
            );
            ensure!(
                (rank < senders) == (side == Side::Sender),
                "rank {rank} cannot be a {side}, since the first {senders} send"
            );
            match side {
                Side::Sender => ranks = senders,
                Side::Receiver => {
                    rank -= senders;
                    ranks -= senders;
                }
            }
        }
        ensure!(ranks <= MAX_RANKS, "a side can have at most {MAX_RANKS} ranks");
        Ok((side.rank(rank), ranks, local_rank))
    }
}

fn number(variables: Variables, name: &str) -> Result<u32> {
    let text = variables(name).with_context(|| format!("{name} is not set"))?;
    text.trim().parse().ok().with_context(|| format!("{name} is {text:?}, and should be a number"))
}

fn joined(host: &str, port: u16) -> String {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => SocketAddr::new(address, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}

fn with_port(at: &str) -> Result<String> {
    let is_bare_address = at.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let (host, port) = match at.rsplit_once(':').filter(|_| !is_bare_address) {
        Some((host, port)) => (host, port.parse().unwrap_or(0)),
        None => (at, DEFAULT_PORT),
    };
    ensure!(!host.is_empty() && port != 0, "{at:?} is no address; write HOST or HOST:PORT");
    Ok(joined(host, port))
}

fn launcher_address(variables: Variables) -> Result<String> {
    if let Some(host) = variables("MASTER_ADDR") {
        // PyTorch's own store listens on MASTER_PORT itself, so we take the next port.
        let port = u16::try_from(number(variables, "MASTER_PORT")?.saturating_add(1));
        return Ok(joined(host.trim(), port.context("MASTER_PORT is too high")?));
    }
    let nodes = variables("SLURM_STEP_NODELIST")
        .context("neither torchrun nor srun started this; give the address of sender 0")?;
    let nodes = host_list::expand(&nodes).context("SLURM_STEP_NODELIST")?;
    let port = SLURM_PORTS.start + number(variables, "SLURM_JOB_ID")? % SLURM_PORTS.len() as u32;
    Ok(joined(nodes.first().context("SLURM_STEP_NODELIST names no node")?, port as u16))
}
