//! `rigboot node`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Subcommand;
use rigboot_formats::{Mac, Name, host_list};
use rigboot_server::api::types::{
    APPLYING, Application, LogPage, NodeDetail, NodeId, NodeSummary, Succession,
};
use rigboot_server::config::{NodeList, Overrides, Source};

use crate::context::Context;
use crate::selection::{self, Selection};
use crate::{exec, node_text, output, proof, ssh};

pub const NODES: &str = "/api/v1/nodes";

#[derive(Subcommand)]
pub enum Command {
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
    /// Reboot nodes, also those that are stuck in their boot or held for looping
    Reboot(Selection),
    /// Power nodes off, and have the head leave them off
    Poweroff(Selection),
    /// Switch nodes on by Wake-on-LAN, one after another
    Wake(Selection),
    /// Have the PDU hook switch nodes' outlets off and on, one after another
    Cycle(Selection),
    /// Let machines have secrets, and boot on a network that takes known ones only
    Approve(Selection),
    /// Let nodes that returned a wrong result take jobs again
    Pardon(Selection),
    /// Drop all that the head knows of machines: approval, identity, secrets, boots and logs
    Forget(Selection),
    /// Give a node's name, address, identity and secrets to a new mainboard
    Replace {
        /// The name in its [[node]] entry
        node: Name,
        /// The new mainboard's
        mac: Mac,
    },
    #[command(flatten)]
    Proof(proof::Command),
    /// Log in as root through the head, which vouches for the host key
    Ssh {
        /// The private key to use [default: as ssh chooses]
        #[arg(short, long, value_name = "FILE")]
        identity: Option<PathBuf>,
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run a command on many nodes over SSH, and fold equal output together
    Exec(exec::Options),
    /// What `node ssh` has ssh run to reach the node
    #[command(hide = true)]
    Tunnel { node: Name },
}

pub fn node_name(text: &str) -> Result<Name> {
    text.parse().or_else(|error| text.parse::<Mac>().map(Name::for_unnamed_node).map_err(|_| error))
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let (nodes, action, done) = match command {
        Command::List { nodes, csv } => {
            let nodes: Vec<NodeSummary> = nodes.fetch(&context.head().await?, "nodes").await?;
            return match csv {
                true => output::print(node_text::as_csv(&nodes)?.trim_end()),
                false => context.report(&nodes, |nodes| node_text::describe_all(nodes)),
            };
        }
        Command::Show { node } => {
            return context.report(&detail(context, &node).await?, node_text::describe);
        }
        Command::Ssh { identity, node, command } => {
            return ssh::log_in(
                context,
                &detail(context, &node).await?,
                identity.as_deref(),
                &command,
            );
        }
        Command::Exec(options) => return exec::run(context, options).await,
        Command::Proof(command) => return proof::run(context, command).await,
        Command::Tunnel { node } => return ssh::tunnel(context, &node).await,
        Command::Logs { node, follow, previous } => {
            return logs(context, &node, follow, previous).await;
        }
        Command::Apply { nodes, restart } => {
            return apply(context, &nodes, Application { restart }).await;
        }
        Command::Replace { node, mac } => return replace(context, &node, mac).await,
        Command::Approve(nodes) => (nodes, "approve", "approved"),
        Command::Pardon(nodes) => (nodes, "pardon", "pardoned"),
        Command::Forget(nodes) => (nodes, "forget", "forgotten"),
        Command::Reboot(nodes) => (nodes, "reboot", "told to reboot"),
        Command::Poweroff(nodes) => (nodes, "poweroff", "told to power off"),
        Command::Wake(nodes) => (nodes, "wake", "queued for waking"),
        Command::Cycle(nodes) => {
            (nodes, "cycle", "queued for cycling; `rigboot events` tells how it goes")
        }
    };
    let head = context.head().await?;
    // A machine can be approved before the head has ever seen it.
    let unseen = (action == "approve" && nodes.is_by_name_alone())
        .then(|| host_list::expand(&nodes.lists.join(",")));
    let names = match unseen {
        Some(names) => names?.iter().map(|name| node_name(name)).collect::<Result<_>>()?,
        None => nodes.names(&head).await?,
    };
    selection::order(context, names, (action, &()), done).await
}

async fn apply(context: &Context, nodes: &Selection, request: Application) -> Result<()> {
    let head = context.head().await?;
    let apply = async |node: &Name| {
        let _: NodeId = head.post(&format!("{NODES}/{node}/apply"), &request).await?;
        loop {
            let node: NodeDetail = head.get(&format!("{NODES}/{node}")).await?;
            match node.unapplied {
                None => return Ok(()),
                Some(why) if why != APPLYING || !node.summary.online => bail!(why),
                Some(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    };
    selection::for_each(context, nodes.names(&head).await?, "applied", apply).await
}

async fn replace(context: &Context, node: &Name, successor: Mac) -> Result<()> {
    let (head, source) = (context.head().await?, Source::new(&context.data, Overrides::default()));
    let mut list = NodeList::open(&source)?;
    let old = list.hand_over(node, successor)?;
    // Should the file not be saved, this can be run again.
    let _: NodeId = head
        .post(&format!("{NODES}/{}/hand-over", old.dashed()), &Succession { successor })
        .await?;
    list.save()?;
    context.report(&NodeId { name: node.clone(), mac: successor }, |_| {
        format!("{successor} is {node} from its next boot on, and {old} is forgotten")
    })
}

async fn logs(context: &Context, node: &Name, follow: bool, previous: usize) -> Result<()> {
    let (head, mut cursor) = (context.head().await?, String::new());
    loop {
        let page: LogPage =
            head.get(&format!("{NODES}/{node}/logs?previous={previous}&after={cursor}")).await?;
        if !page.lines.is_empty() || (context.json && !follow) {
            context.report(&page, |page| page.lines.join("\n"))?;
        }
        if !follow {
            return Ok(());
        }
        cursor = page.cursor;
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}

pub async fn detail(context: &Context, node: &Name) -> Result<NodeDetail> {
    context.head().await?.get(&format!("{NODES}/{node}")).await
}
