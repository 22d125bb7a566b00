//! `rigboot node`.

mod batch;
mod burn_in;
mod exec;
mod gpu;
mod power;
mod proof;
mod proof_text;
mod selection;
pub mod spreadsheet;
mod ssh;
pub mod text;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use rigboot_api::{
    APPLYING, Application, LogPage, NodeDetail, NodeId, NodeSummary, Succession, paths,
};
use rigboot_formats::{Mac, Name, host_list};
use rigboot_server::config::{ConfigSource, NodeList, Overrides, Renaming};

use self::selection::Selection;
use crate::context::Context;
use crate::output;

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show how far each node has come
    List {
        #[command(flatten)]
        nodes: Selection,
        /// With each node's hardware, for a spreadsheet
        #[arg(long)]
        csv: bool,
    },
    /// Show a node's boot, its proofs, and what it would boot next
    Show {
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
    },
    /// Show what a node's loader, kernel and journal said
    Logs {
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        /// Keep printing new lines, also across reboots
        #[arg(short, long)]
        follow: bool,
        /// Go back this many boots
        #[arg(long, default_value_t = 0, value_name = "N", conflicts_with = "follow")]
        previous: usize,
    },
    /// Bring changed environment, files, keys and secrets to running nodes
    Apply {
        #[command(flatten)]
        nodes: Selection,
        /// A unit to restart afterwards, if it runs or has failed
        #[arg(long, value_name = "UNIT", value_delimiter = ',')]
        restart: Vec<String>,
    },
    #[command(flatten)]
    Power(power::PowerCommand),
    /// Let machines have secrets and boot where only known ones may, and bind each to its hardware anew
    Approve {
        #[command(flatten)]
        nodes: Selection,
        /// Give secrets also to machines with no TPM and no serial numbers, which a neighbour can forge
        #[arg(long)]
        by_mac: bool,
    },
    /// Let nodes that returned a wrong result take jobs again
    Pardon(Selection),
    /// Drop all that the head knows of machines: approval, identity, secrets, boots and logs
    Forget(Selection),
    /// Rename a listed node, with its environment and files
    Rename {
        /// Its present name, or its MAC
        #[arg(value_parser = node_name)]
        node: Name,
        /// Its new name
        new: Name,
    },
    /// Give a node's name, address, identity and secrets to a new mainboard
    Replace {
        /// The name in its [[node]] entry
        node: Name,
        /// The MAC of the new mainboard
        mac: Mac,
    },
    #[command(flatten)]
    Proof(proof::ProofCommand),
    /// Log in as root through the head, which vouches for the host key
    Ssh {
        /// The private key to use [default: as ssh chooses]
        #[arg(short, long, value_name = "FILE")]
        identity: Option<PathBuf>,
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        /// The command to run on the node [default: a login shell]
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run a command on many nodes over SSH, and fold equal output together
    Exec(exec::ExecOptions),
    /// What `node ssh` has ssh run to reach the node
    #[command(hide = true)]
    Tunnel { node: Name },
}

/// Reads an argument that is the name or the MAC of a node.
pub fn node_name(text: &str) -> Result<Name> {
    text.parse().or_else(|error| text.parse::<Mac>().map(Name::for_unnamed_node).map_err(|_| error))
}

pub async fn run(context: &Context, command: NodeCommand) -> Result<()> {
    let post = async |nodes: Selection, path: &str, done: &str| {
        batch::post(context, nodes.names(&context.head().await?).await?, path, done).await
    };
    match command {
        NodeCommand::List { nodes, csv } => list(context, &nodes, csv).await,
        NodeCommand::Show { node } => {
            let node = detail(context, &node).await?;
            context.report(&node, text::describe)?;
            power::mention_waiting(context, [&node.summary.name]).await
        }
        NodeCommand::Ssh { identity, node, command } => {
            ssh::log_in(context, &detail(context, &node).await?, identity.as_deref(), &command)
        }
        NodeCommand::Exec(options) => exec::run(context, options).await,
        NodeCommand::Proof(command) => proof::run(context, command).await,
        NodeCommand::Tunnel { node } => ssh::tunnel(context, &node).await,
        NodeCommand::Logs { node, follow, previous } => {
            logs(context, &node, follow, previous).await
        }
        NodeCommand::Apply { nodes, restart } => {
            apply(context, &nodes, Application { restart }).await
        }
        NodeCommand::Rename { node, new } => crate::rename::node(context, &node, &new).await,
        NodeCommand::Replace { node, mac } => replace(context, &node, mac).await,
        NodeCommand::Approve { nodes, by_mac } => approve(context, &nodes, by_mac).await,
        NodeCommand::Pardon(nodes) => post(nodes, paths::NODE_PARDON, "pardoned").await,
        NodeCommand::Forget(nodes) => post(nodes, paths::NODE_FORGET, "forgotten").await,
        NodeCommand::Power(command) => power::run(context, command).await,
    }
}

async fn list(context: &Context, nodes: &Selection, as_csv: bool) -> Result<()> {
    let nodes: Vec<NodeSummary> = nodes.fetch(&context.head().await?, paths::NODES).await?;
    if as_csv {
        output::print(spreadsheet::as_csv(&nodes)?.trim_end())
    } else {
        context.report(&nodes, |nodes| text::describe_all(nodes))?;
        power::mention_waiting(context, nodes.iter().map(|node| &node.name)).await
    }
}

async fn approve(context: &Context, nodes: &Selection, by_mac: bool) -> Result<()> {
    let head = context.head().await?;
    // A machine can be approved before the head has ever seen it, so its name is not looked up.
    let names = if nodes.is_by_name_alone() {
        let names = host_list::expand(&nodes.lists.join(","))?;
        names.iter().map(|name| node_name(name)).collect::<Result<_>>()?
    } else {
        nodes.names(&head).await?
    };
    let path = format!("{}{}", paths::NODE_APPROVE, if by_mac { "?by_mac=true" } else { "" });
    batch::post(context, names, &path, "approved").await
}

async fn apply(context: &Context, nodes: &Selection, request: Application) -> Result<()> {
    let head = context.head().await?;
    let apply = async |node: &Name| {
        let _: NodeId = head.post(&paths::fill(paths::NODE_APPLY, &[node]), &request).await?;
        loop {
            let node: NodeDetail = head.get(&paths::fill(paths::NODE, &[node])).await?;
            match node.unapplied {
                None => return Ok(()),
                Some(why) if why != APPLYING || !node.summary.online => bail!(why),
                Some(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    };
    batch::for_each(context, nodes.names(&head).await?, "applied", apply).await
}

async fn replace(context: &Context, node: &Name, successor: Mac) -> Result<()> {
    let head = context.head().await?;
    let source = ConfigSource::new(&context.data, Overrides::default());
    let lock = source.lock()?;
    let mut list = NodeList::open(&source)?;
    let old = list.hand_over(node, successor)?;
    Renaming::of_files(&source, node)?.save(&lock)?;
    // The head is told before the file is saved, so that the command can be repeated if saving fails.
    let _: NodeId = head
        .post(&paths::fill(paths::NODE_HAND_OVER, &[&old.dashed()]), &Succession { successor })
        .await?;
    list.save(&lock)?;
    context.report(&NodeId { name: node.clone(), mac: successor }, |_| {
        format!("{successor} is {node} from its next boot on, and {old} is forgotten")
    })
}

async fn logs(context: &Context, node: &Name, follow: bool, previous: usize) -> Result<()> {
    let head = context.head().await?;
    let path = paths::fill(paths::NODE_LOGS, &[node]);
    let mut cursor = String::new();
    loop {
        let page: LogPage = head.get(&format!("{path}?previous={previous}&after={cursor}")).await?;
        if !page.lines.is_empty() || (context.json && !follow) {
            context.report(&page, |page| page.lines.join("\n"))?;
        }
        if !follow {
            return Ok(());
        }
        cursor = page.cursor;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

async fn detail(context: &Context, node: &Name) -> Result<NodeDetail> {
    context.head().await?.get(&paths::fill(paths::NODE, &[node])).await
}
