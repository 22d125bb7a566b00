//! Slurm's configuration files.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::text::TextFile;
use rigboot_spool::Spool;
use rigboot_spool::batch_output::NODE_DIRECTORY;
use rigboot_team::accounts::Account;

use super::fair_share::TOP_FACTOR;
use super::{FORWARDS_OUTPUT, KNOWS_USERS, SlurmNode};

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
    /// The operator has chosen how jobs are ordered.
    pub has_own_priorities: bool,
    /// The operator has chosen a job completion plugin, and Slurm takes only one.
    pub has_own_job_log: bool,
    /// This file tells the Lua scripts about the nodes and the listed users.
    facts_file: PathBuf,
}

/// Returns whether the operator's lines set a key that starts with one of these lower-case words.
fn sets(site: &str, keys: &[&str]) -> bool {
    let lines = site.lines().map(|line| line.split('#').next().unwrap_or_default().to_lowercase());
    let has_key = |word: &str| keys.iter().any(|key| word.starts_with(key));
    lines.into_iter().any(|line| line.split_whitespace().any(has_key))
}

pub(super) fn replace_if_changed(path: &Path, text: &str) -> Result<()> {
    if std::fs::read_to_string(path).is_ok_and(|present| present == text) {
        return Ok(());
    }
    files::replace(path, 0o644, text)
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
        let site = site_path.exists().then(|| TextFile::read_plain(&site_path)).transpose()?;
        let site = site.map(|file| file.text).unwrap_or_default();
        let path = spool.slurm_settings();
        let facts_file = path.with_file_name("slurm-facts");
        let has_own_priorities =
            sets(&site, &["prioritytype", "priorityweight", "prioritysitefactor"]);
        let has_own_job_log = sets(&site, &["jobcomptype"]);
        let constants = [
            ("NODE_DIRECTORY", NODE_DIRECTORY.into()),
            ("FORWARDS_OUTPUT", FORWARDS_OUTPUT.into()),
            ("KNOWS_USERS", KNOWS_USERS.into()),
            ("FACTS_FILE", facts_file.display().to_string()),
            ("FACTORS_FILE", spool.queue().factors().display().to_string()),
            ("ENDED_LOGS", spool.queue().ended_logs().display().to_string()),
        ];
        let constants = constants.map(|(name, text)| format!("local {name} = [==[{text}]==]\n"));
        let top_factor = if has_own_priorities { "nil".into() } else { TOP_FACTOR.to_string() };
        for (name, script) in [
            ("job_submit.lua", include_str!("job_submit.lua")),
            ("jobcomp.lua", include_str!("jobcomp.lua")),
        ] {
            let text = format!("{}local TOP_FACTOR = {top_factor}\n{script}", constants.concat());
            files::replace(path.with_file_name(name), 0o644, text)?;
        }
        let job_log = if has_own_job_log { "" } else { "JobCompType=jobcomp/lua\n" };
        // Without any `DefMemPerCPU`, a job would take all the memory of its node. By default,
        // Slurm would give new jobs a user's former groups for ten minutes.
        let text = format!(
            "# `rigboot slurm` writes this as it starts. Put your own lines into config/slurm.conf.
{}AuthInfo=socket={}
StateSaveLocation={}
SlurmctldPidFile={}
ReturnToService=2
MailProg=/bin/true
DisableRootJobs=YES
JobSubmitPlugins=lua
{job_log}DefMemPerCPU=128
MaxJobCount=200000
MinJobAge=60
GroupUpdateTime=10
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
        let has_own_default_memory = sets(&site, &["defmemper"]);
        Ok(Self { has_own_default_memory, has_own_priorities, has_own_job_log, facts_file })
    }

    pub fn put_facts(&self, nodes: &[SlurmNode], users: &[Account]) -> Result<()> {
        let users = users.iter().map(|user| format!("listed {} {}\n", user.uid, user.name));
        replace_if_changed(&self.facts_file, &(node_facts(nodes) + &String::from_iter(users)))
    }
}

/// Names the partitions with any node, with one that forwards output, and with one that knows the
/// users. The default partition is also named `*`.
fn node_facts(nodes: &[SlurmNode]) -> String {
    let mut lines = BTreeSet::new();
    for node in nodes {
        let features = [FORWARDS_OUTPUT, KNOWS_USERS].into_iter().filter(|own| node.has(own));
        for fact in features.chain(["partition"]) {
            lines.insert(format!("{fact} {}\n", node.partition.trim_end_matches('*')));
            lines.extend(node.partition.ends_with('*').then(|| format!("{fact} *\n")));
        }
        lines.extend((!node.has(FORWARDS_OUTPUT)).then(|| format!("without {}\n", node.name)));
    }
    lines.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_forwards_no_output_takes_that_from_no_other_node() {
        let nodes = [
            "new|10.0.0.1|idle|(null)|rigboot-1,forwards_output|2|3072|all*|none",
            "old|10.0.0.1|idle|(null)|rigboot-2|2|3072|all*|none",
            "old|10.0.0.1|idle|(null)|rigboot-2|2|3072|legacy|none",
        ]
        .map(|line| SlurmNode::parse(line).unwrap());
        assert_eq!(
            node_facts(&nodes).replace('\n', ","),
            "forwards_output *,forwards_output all,partition *,partition all,partition legacy,without old,"
        );
    }

    #[test]
    fn only_a_line_in_force_counts_as_the_operators_choice() {
        for (site, is_set) in [
            (" priorityTYPE = priority/basic\r\n", true),
            ("MinJobAge=9 PriorityType=priority/basic", true),
            ("# PriorityType=priority/basic\nPartitionName=a PriorityTier=2", false),
        ] {
            assert_eq!(sets(site, &["prioritytype"]), is_set, "{site}");
        }
    }
}
