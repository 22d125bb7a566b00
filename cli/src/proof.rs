//! The `rigboot node` commands about proofs, and how their results are shown.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Subcommand;
use rigboot_delivery::client::Refused;
use rigboot_formats::wire::Stage;
use rigboot_formats::{Name, megabytes};
use rigboot_server::api::types::{
    Gpu, NodeDetail, NodeId, NodeSummary, ProofAttempt, ProofRequest, RoundResult, operations,
};
use rigboot_server::config::proof::{Figure, MeasuredRates, Model, RATES_FILE, Rates};

use crate::context::Context;
use crate::node::{NODES, detail, node_name};
use crate::output::{ago, columns};
use crate::selection::{self, Selection};

const ATTEMPTS_SHOWN: usize = 40;

#[derive(Subcommand)]
pub enum Command {
    /// Prove nodes now, and wait for the verdicts; exit 1 unless all pass
    Prove(Selection),
    /// Measure a node that you trust, and expect its rates of every card of the same model
    Calibrate {
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        /// Expect them only in its group, as where cards of several speeds share one PCI ID
        #[arg(long)]
        group: bool,
        /// Also expect the size and speed of its cards' memory, so that this round can fail a node
        #[arg(long)]
        memory: bool,
    },
    /// Take a GPU out of a node's proofs, or put it back
    #[command(subcommand)]
    Gpu(GpuCommand),
    /// Expect of nodes just the GPUs that they have now
    AcceptHardware(Selection),
}

#[derive(Subcommand)]
pub enum GpuCommand {
    /// Let the node pass without it; the node's programs can still use it
    Disable(Card),
    /// Prove it again
    Enable(Card),
}

#[derive(clap::Args)]
pub struct Card {
    /// Its node's name or MAC
    #[arg(value_parser = node_name)]
    node: Name,
    /// Its PCI address, as `node show` prints it
    #[arg(value_parser = pci_address)]
    address: String,
}

fn pci_address(text: &str) -> Result<String> {
    ensure!(
        text.contains(':')
            && text.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte)),
        "write it as 0000:01:00.0"
    );
    Ok(text.into())
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let (names, action) = match command {
        Command::Prove(nodes) => {
            let names = nodes.names(&context.head().await?).await?;
            let proved = prove(context, &names, ProofRequest::default()).await?;
            context.report(&proved, |all| {
                Vec::from_iter(all.iter().map(describe_verdict)).join("\n\n")
            })?;
            return proved.iter().try_for_each(require_pass);
        }
        Command::Calibrate { node, group, memory } => {
            return calibrate(context, node, group, memory).await;
        }
        Command::AcceptHardware(nodes) => {
            (nodes.names(&context.head().await?).await?, "accept-hardware".into())
        }
        Command::Gpu(GpuCommand::Disable(Card { node, address })) => {
            (vec![node], format!("gpus/{address}/disable"))
        }
        Command::Gpu(GpuCommand::Enable(Card { node, address })) => {
            (vec![node], format!("gpus/{address}/enable"))
        }
    };
    context.head().await?;
    let done = "this holds from the next proof on, which starts now if connected";
    selection::order(context, names, (&action, &()), done).await
}

async fn prove(
    context: &Context,
    nodes: &[Name],
    request: ProofRequest,
) -> Result<Vec<NodeDetail>> {
    let (head, mut proved) = (context.head().await?, Vec::new());
    for node in nodes {
        // One that is not connected shows below, and must not keep the others from their proofs.
        let asked: Result<NodeId> = head.post(&format!("{NODES}/{node}/prove"), &request).await;
        if let Err(error) = asked
            && error.downcast_ref().is_none_or(|refused: &Refused| refused.status != 409)
        {
            return Err(error);
        }
    }
    for node in nodes {
        eprintln!("waiting for {node}");
        let waits = |node: &NodeSummary| {
            node.online
                && node.proof_requested
                && node.proof_put_off.is_none()
                && node.stage >= Some(Stage::Ready)
        };
        while waits(&head.get::<NodeDetail>(&format!("{NODES}/{node}")).await?.summary) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        proved.push(detail(context, node).await?);
    }
    Ok(proved)
}

fn require_pass(NodeDetail { summary: node, .. }: &NodeDetail) -> Result<()> {
    match (&node.proof_put_off, &node.problem) {
        _ if !node.online => bail!("{} is not connected", node.name),
        (Some(why), _) => bail!("{} has no verdict, and will be tried again: {why}", node.name),
        (None, Some(problem)) => bail!("{} failed: {problem}", node.name),
        _ if node.proof_requested => bail!("{} has no verdict: it is not ready", node.name),
        _ => Ok(()),
    }
}

async fn calibrate(
    context: &Context,
    node: Name,
    for_group: bool,
    with_memory: bool,
) -> Result<()> {
    let trusted = prove(context, &[node], ProofRequest { calibrate: true }).await?.remove(0);
    require_pass(&trusted)?;
    let mut by_model: BTreeMap<String, Vec<&Gpu>> = BTreeMap::new();
    for gpu in trusted.summary.gpus.iter().filter(|gpu| !gpu.disabled && gpu.product.is_some()) {
        let group = if for_group { format!("@{}", trusted.summary.group) } else { String::new() };
        by_model.entry(format!("{}{group}", gpu.id)).or_default().push(gpu);
    }
    ensure!(
        !by_model.is_empty(),
        "{} has no GPU to measure; for CPUs, set proof.cpu_gops",
        trusted.summary.name
    );
    let (config, mut lines) = (context.data.join("config"), Vec::new());
    let mut measured = MeasuredRates::load(&config)?;
    for (model, cards) in by_model {
        // Every card of a trusted node must pass, so the slowest sets the bar.
        let least = |what: &str, figure: fn(&Gpu) -> Option<f64>, unit: f64| -> Result<Figure> {
            let all = cards
                .iter()
                .map(|gpu| figure(gpu))
                .collect::<Option<Vec<f64>>>()
                .with_context(|| format!("the {what} of {model} was not proved"))?;
            let least = all.into_iter().fold(f64::MAX, f64::min);
            Figure::try_from((least / unit * 1e3).floor() / 1e3).map_err(anyhow::Error::msg)
        };
        let rates = Rates {
            tops: Some(least("rate", |gpu| gpu.product.as_ref()?.operations_per_second, 1e12)?),
            memory_mb: with_memory
                .then(|| least("memory", |gpu| Some(gpu.memory_bytes? as f64), 1e6))
                .transpose()?,
            giga_reads: with_memory
                .then(|| least("memory", |gpu| gpu.memory.as_ref()?.operations_per_second, 1e9))
                .transpose()?,
        };
        measured.gpu.insert(Model::try_from(model.clone())?, rates);
        lines.push(model);
    }
    measured.save(&config)?;
    context.report(&measured, |_| {
        format!(
            "{}\n\nconfig/{RATES_FILE} now has the rates of {}",
            describe_verdict(&trusted),
            lines.join(", ")
        )
    })
}

fn because(cause: Option<&String>) -> String {
    cause.map(|cause| format!(": {cause}")).unwrap_or_default()
}

/// The verdict, the work, and how it went.
fn describe_round(round: &RoundResult) -> [String; 3] {
    let plots = round.plots.zip(round.k).map(|(plots, k)| format!("{plots} × K = {k}"));
    let sizes =
        [round.size.map(|size| format!("N = {size}")), round.memory_bytes.map(megabytes), plots];
    let work = Vec::from_iter(sizes.into_iter().flatten()).join(" in ");
    let allowed = round
        .deadline_seconds
        .map_or("no expectation set".into(), |limit| format!("{limit:.1} s allowed"));
    let rate = match (round.operations_per_second, round.size, round.plots) {
        (None, ..) => "answered".into(),
        (Some(rate), Some(_), _) => operations(rate),
        (Some(rate), _, Some(_)) => format!("{rate:.2} plots/s"),
        (Some(rate), ..) => format!("{:.3} G reads/s", rate / 1e9),
    };
    let speed = round.seconds.map(|took| format!("{rate} in {took:.2} s, {allowed}"));
    [round.verdict.to_string(), work, round.cause.clone().or(speed).unwrap_or_default()]
}

pub fn describe_gpus(node: &NodeSummary) -> String {
    let lines = |gpu: &Gpu| {
        let driver = match &gpu.driver {
            Some(driver) => format!("driver {driver}"),
            None if gpu.without_driver => {
                format!("NO DRIVER took it{}", because(gpu.cause.as_ref()))
            }
            None => "no driver yet".into(),
        };
        let name = gpu
            .name
            .as_ref()
            .zip(gpu.backend.as_ref())
            .map(|(name, backend)| format!(", \"{name}\" by {backend}"));
        let round = |kind: &str, round: &Option<RoundResult>| {
            Some(format!("{kind}: {}", describe_round(round.as_ref()?).join(", ")))
        };
        let remarks = [
            gpu.disabled.then(|| "DISABLED".into()),
            round("product", &gpu.product).or(Some("not proved".into())),
            round("memory", &gpu.memory),
            gpu.reported.as_ref().map(ToString::to_string),
            gpu.warning.as_ref().map(|warning| format!("WARNING: {warning}")),
        ];
        let title = [
            gpu.address.clone(),
            format!("{} {}{}; {driver}", gpu.vendor, gpu.id, name.unwrap_or_default()),
        ];
        std::iter::once(title)
            .chain(remarks.into_iter().flatten().map(|remark| [String::new(), remark]))
    };
    columns("  ", node.gpus.iter().flat_map(lines))
}

/// `--json` has them all.
pub fn describe_attempts(attempts: &[ProofAttempt]) -> String {
    let row = |ProofAttempt { at_ms, device, result }: &ProofAttempt| {
        let [verdict, work, outcome] = describe_round(result);
        [
            ago(*at_ms),
            format!("{device}{}", if device == "cpu" { " (no GPU credit)" } else { "" }),
            verdict,
            work,
            outcome,
        ]
    };
    columns("  ", attempts[attempts.len().saturating_sub(ATTEMPTS_SHOWN)..].iter().map(row))
}

fn describe_verdict(node: &NodeDetail) -> String {
    let title = require_pass(node)
        .map_or_else(|error| error.to_string(), |()| format!("{} passed", node.summary.name));
    let last = |(device, of_memory)| {
        node.proofs.iter().rfind(|attempt| {
            attempt.device == device && attempt.result.memory_bytes.is_some() == of_memory
        })
    };
    let others = [("space", false), ("space", true), ("cpu", false)].into_iter().filter_map(last);
    let parts =
        [title, describe_gpus(&node.summary), describe_attempts(&Vec::from_iter(others.cloned()))];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n")
}
