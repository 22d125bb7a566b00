//! Slurm's configuration files.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::text::TextFile;
use rigboot_spool::Spool;
use rigboot_spool::batch_output::NODE_DIRECTORY;

use super::{FORWARDS_OUTPUT, SlurmNode};

/// Returns the settings that head and nodes must agree on. Their files differ otherwise, so Slurm's
/// check of the file's hash is turned off.
pub fn shared_settings(head_name: &str, head_address: Ipv4Addr) -> String {
    format!(
        "ClusterName=rigboot
SlurmctldHost={head_name}({head_address})
SlurmUser=slurm
DebugFlags=NO_CONF_HASH
MaxNodeCount=20000
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
MpiDefault=none
PrologFlags=Contain
PropagateResourceLimits=NONE
SlurmdTimeout=120
"
    )
}

pub(super) struct HeadSettings {
    /// The operator has chosen how much memory a job gets by default.
    pub has_own_default_memory: bool,
    /// This file tells `job_submit.lua` which batch jobs can have their output forwarded.
    forwarding_file: PathBuf,
}

impl HeadSettings {
    pub fn write(data: &DataDir, spool: &Spool, address: Ipv4Addr) -> Result<Self> {
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        // If the name did not resolve, slurmctld would stall for ten seconds whenever it calls an
        // srun.
        (host.as_str(), 0).to_socket_addrs().ok().with_context(|| {
            format!("this machine's name, {host}, does not resolve; add it to /etc/hosts")
        })?;
        let site_path = data.site_slurm_conf();
        let site = site_path.exists().then(|| TextFile::read(&site_path)).transpose()?;
        let site = site.map(|file| file.text).unwrap_or_default();
        let path = spool.slurm_settings();
        let forwarding_file = path.with_file_name("forward-output");
        let script = format!(
            "local NODE_DIRECTORY = [==[{NODE_DIRECTORY}]==]\nlocal FORWARDS_OUTPUT = '{FORWARDS_OUTPUT}'\n\
             local FORWARDING_FILE = [==[{}]==]\n{}",
            forwarding_file.display(),
            include_str!("job_submit.lua")
        );
        files::replace(path.with_file_name("job_submit.lua"), 0o644, script)?;
        // Without any `DefMemPerCPU`, a job would take all the memory of its node.
        let text = format!(
            "# `rigboot slurm` writes this as it starts. Put your own lines into config/slurm.conf.
{}AuthInfo=socket={}
StateSaveLocation={}
SlurmctldPidFile={}
ReturnToService=2
MailProg=/bin/true
DisableRootJobs=YES
JobSubmitPlugins=lua
DefMemPerCPU=128
MaxJobCount=200000
MinJobAge=60
SchedulerParameters=batch_sched_delay=0,sched_min_interval=50000
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
{site}
",
            shared_settings(host.split('.').next().unwrap_or_default(), address),
            spool.munge_socket().display(),
            data.slurm_state().display(),
            data.slurm_state().join("slurmctld.pid").display(),
        );
        files::replace(path, 0o644, text)?;
        let sets_memory = |line: &str| {
            line.split('#').next().unwrap_or_default().to_lowercase().contains("defmemper")
        };
        Ok(Self { has_own_default_memory: site.lines().any(sets_memory), forwarding_file })
    }

    pub fn set_forwarding(&self, nodes: &[SlurmNode]) -> Result<()> {
        let text = forwarding_lines(nodes);
        if std::fs::read_to_string(&self.forwarding_file).is_ok_and(|present| present == text) {
            return Ok(());
        }
        files::replace(&self.forwarding_file, 0o644, text)
    }
}

/// The default partition also gets a line with the name `*`.
fn forwarding_lines(nodes: &[SlurmNode]) -> String {
    let mut lines = BTreeSet::new();
    for SlurmNode { name, partition, forwards_output, .. } in nodes {
        if *forwards_output {
            lines.insert(format!("partition {}\n", partition.trim_end_matches('*')));
            lines.extend(partition.ends_with('*').then(|| "partition *\n".into()));
        } else {
            lines.insert(format!("without {name}\n"));
        }
    }
    lines.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_forwards_no_output_takes_that_from_no_other_node() {
        let nodes = [
            "new|idle|(null)|rigboot-1,forwards_output|2|3072|all*|none",
            "old|idle|(null)|rigboot-2|2|3072|all*|none",
            "old|idle|(null)|rigboot-2|2|3072|legacy|none",
        ]
        .map(|line| SlurmNode::parse(line).unwrap());
        assert_eq!(forwarding_lines(&nodes), "partition *\npartition all\nwithout old\n");
    }
}
