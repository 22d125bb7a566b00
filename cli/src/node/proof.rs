//! The `rigboot node` commands about proofs.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_api::{NodeDetail, NodeId, NodeSummary, ProofRequest, paths};
use rigboot_delivery::client::Refused;
use rigboot_formats::Name;
use rigboot_formats::wire::Stage;
use rigboot_server::config::{Calibration, RATES_FILE};

use super::proof_text::{describe_verdict, require_pass};
use super::selection::Selection;
use super::{batch, detail, node_name};
use crate::context::Context;

/// The commands that change what a node's proofs cover print this.
const TAKES_EFFECT: &str = "this holds from the next proof on, which starts now if connected";

#[derive(Subcommand)]
pub enum ProofCommand {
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
    /// Accept the GPUs that nodes have now as their full set
    AcceptHardware(Selection),
}

#[derive(Subcommand)]
pub enum GpuCommand {
    /// Let the node pass without it; the node's programs can still use it
    Disable(GpuOptions),
    /// Put the GPU back into the node's proofs
    Enable(GpuOptions),
}

#[derive(clap::Args)]
pub struct GpuOptions {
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

pub async fn run(context: &Context, command: ProofCommand) -> Result<()> {
    match command {
        ProofCommand::Prove(nodes) => {
            let names = nodes.names(&context.head().await?).await?;
            let proved = prove(context, &names, ProofRequest::default()).await?;
            context.report(&proved, |all| {
                Vec::from_iter(all.iter().map(describe_verdict)).join("\n\n")
            })?;
            proved.iter().try_for_each(require_pass)
        }
        ProofCommand::Calibrate { node, group, memory } => {
            calibrate(context, node, group, memory).await
        }
        ProofCommand::AcceptHardware(nodes) => {
            let names = nodes.names(&context.head().await?).await?;
            batch::post(context, names, paths::NODE_ACCEPT_HARDWARE, TAKES_EFFECT).await
        }
        ProofCommand::Gpu(GpuCommand::Disable(gpu)) => {
            post_for_gpu(context, gpu, paths::GPU_DISABLE).await
        }
        ProofCommand::Gpu(GpuCommand::Enable(gpu)) => {
            post_for_gpu(context, gpu, paths::GPU_ENABLE).await
        }
    }
}

async fn post_for_gpu(context: &Context, gpu: GpuOptions, path: &str) -> Result<()> {
    context.head().await?;
    let path = paths::fill(path, &[&gpu.node, &gpu.address]);
    batch::post(context, vec![gpu.node], &path, TAKES_EFFECT).await
}

async fn prove(
    context: &Context,
    nodes: &[Name],
    request: ProofRequest,
) -> Result<Vec<NodeDetail>> {
    let head = context.head().await?;
    for node in nodes {
        // The head answers 409 for a node that is not connected. That node is reported with the
        // verdicts, and must not keep the other nodes from their proofs.
        let asked: Result<NodeId> =
            head.post(&paths::fill(paths::NODE_PROVE, &[node]), &request).await;
        if let Err(error) = asked
            && error.downcast_ref().is_none_or(|refused: &Refused| refused.status != 409)
        {
            return Err(error);
        }
    }
    let mut proved = Vec::new();
    for node in nodes {
        eprintln!("waiting for {node}");
        let is_pending = |node: &NodeSummary| {
            node.online
                && node.proof_requested
                && node.proof_put_off.is_none()
                && node.stage >= Some(Stage::Ready)
        };
        while is_pending(&head.get::<NodeDetail>(&paths::fill(paths::NODE, &[node])).await?.summary)
        {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        proved.push(detail(context, node).await?);
    }
    Ok(proved)
}

async fn calibrate(
    context: &Context,
    node: Name,
    for_group: bool,
    with_memory: bool,
) -> Result<()> {
    let trusted = prove(context, &[node], ProofRequest { calibrate: true }).await?.remove(0);
    require_pass(&trusted)?;
    let calibration = Calibration {
        node: &trusted.summary.name,
        gpus: &trusted.summary.gpus,
        group: for_group.then_some(&trusted.summary.group),
        with_memory,
    };
    let saved = calibration.save(&context.data.config())?;
    context.report(&saved.rates, |_| {
        format!(
            "{}\n\nconfig/{RATES_FILE} now has the rates of {}",
            describe_verdict(&trusted),
            saved.models.join(", ")
        )
    })
}
