//! Slurm's queue, as `squeue` prints it.

use std::path::Path;

use anyhow::Result;
use rigboot_formats::Hex;
use rigboot_spool::cluster::queue::gpus_in;

use super::{run_client, tool};

/// No user can put a `|` into these.
const FIELDS: [&str; 20] = [
    "JobID",
    "ArrayJobID",
    "ArrayTaskID",
    "UserID",
    "UserName",
    "State",
    "PriorityLong",
    "Nice",
    "SubmitTime",
    "StartTime",
    "Partition",
    "NodeList",
    "OverSubscribe",
    "NumTasks",
    "Sockets",
    "tres-alloc",
    "tres-per-job",
    "tres-per-node",
    "tres-per-socket",
    "tres-per-task",
];

/// A job, a task of a job array that has started, or all the tasks of an array that have not.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct SlurmJob<'a> {
    pub id: u32,
    /// The number that `sbatch` printed.
    pub submitted_as: u32,
    pub tasks: u64,
    pub uid: u32,
    pub user: &'a str,
    pub is_waiting: bool,
    pub priority: i64,
    pub nice: i64,
    pub submitted_s: u64,
    pub started_s: u64,
    pub partition: &'a str,
    pub nodes: &'a str,
    /// The job gets all that its nodes have.
    pub is_exclusive: bool,
    pub cpus: u64,
    pub memory_mb: f64,
    /// Slurm reports the GPUs that a job holds only with its database, so this is the request.
    pub gpus: u64,
    pub reason: &'a str,
    pub comment: &'a str,
    pub name: &'a str,
}

/// Names and comments may hold any character, so a random word that no user knows ends them.
pub(super) struct Listing {
    text: String,
    separator: String,
}

impl Listing {
    /// Leaves out the jobs that have ended and are only being cleaned up.
    pub async fn fetch(settings: &Path) -> Result<Self> {
        let separator = format!("|{}", Hex::<6>::random()?);
        let plain = FIELDS.map(|field| format!("{field}:|")).join(",");
        let mut squeue = tool("squeue", settings);
        squeue.env("SLURM_TIME_FORMAT", "%s").env("SLURM_BITSTR_LEN", "0");
        squeue.args(["--all", "--noheader", "--noconvert", "--states=PENDING,RUNNING,SUSPENDED"]);
        squeue.arg(format!(
            "--Format={plain},Reason:{separator},Comment:{separator},Name:{separator}"
        ));
        Ok(Self { text: run_client(&mut squeue, "").await?, separator })
    }

    pub fn jobs(&self) -> Vec<SlurmJob<'_>> {
        let parts = Vec::from_iter(self.text.split(&self.separator));
        let (records, _) = parts.as_chunks();
        records.iter().filter_map(|&[fields, comment, name]| parse(fields, comment, name)).collect()
    }
}

/// Counts the tasks of a list such as `1-9:2,20%4`. A job that is no array has one.
fn task_count(list: &str) -> u64 {
    let count = |item: &str| {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-')?;
        let [first, last, step] = [first, last, step].map(|number| number.parse::<u32>().ok());
        Some(u64::from(last?.checked_sub(first?)?.checked_div(step?)?) + 1)
    };
    let list = list.split('%').next().unwrap_or_default();
    list.split(',').map(|item| count(item).unwrap_or(1)).sum()
}

fn megabytes(amount: &str) -> Option<f64> {
    let unit = "MGTP".chars().position(|unit| amount.ends_with(unit)).unwrap_or(0);
    let number: f64 = amount.trim_end_matches(char::is_alphabetic).parse().ok()?;
    Some(number * 1024_f64.powi(unit as i32))
}

fn parse<'a>(fields: &'a str, comment: &'a str, name: &'a str) -> Option<SlurmJob<'a>> {
    let fields = Vec::from_iter(fields.trim_start().splitn(FIELDS.len() + 1, '|'));
    let (&[id, array, tasks, uid, user, state, priority, nice], rest) =
        fields.split_first_chunk()?;
    let (&[submitted, started, partition, nodes, sharing], rest) = rest.split_first_chunk()?;
    let &[processes, sockets, amounts, per_job, per_node, per_socket, per_task, reason] = rest
    else {
        return None;
    };
    let amount = |name: &str| amounts.split(',').find_map(|item| item.strip_prefix(name));
    let count = |text: Option<&str>| text.and_then(|text| text.parse::<u64>().ok()).unwrap_or(1);
    let node_count = count(amount("node="));
    let gpus = [
        gpus_in(per_job),
        gpus_in(per_node).saturating_mul(node_count),
        gpus_in(per_socket).saturating_mul(count(Some(sockets))).saturating_mul(node_count),
        gpus_in(per_task).saturating_mul(count(Some(processes))),
    ];
    Some(SlurmJob {
        id: id.parse().ok()?,
        submitted_as: array.parse().ok()?,
        tasks: task_count(tasks),
        uid: uid.parse().ok()?,
        user,
        // Slurm lists a requeued job as completing until its nodes are clean.
        is_waiting: !["RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"]
            .contains(&state),
        priority: priority.parse::<u32>().ok()?.into(),
        nice: nice.parse::<i32>().ok()?.into(),
        submitted_s: submitted.parse().ok()?,
        started_s: started.parse().unwrap_or(0),
        partition,
        nodes,
        is_exclusive: sharing == "NO",
        cpus: count(amount("cpu=")),
        memory_mb: amount("mem=").and_then(megabytes).unwrap_or(0.0),
        gpus: gpus.into_iter().max().unwrap_or(0),
        reason,
        comment,
        name,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const RUNNING: &str = "12|10|2|70001|ml1|RUNNING|1|0|100|160|all|rig[1-2]|OK|4|*|\
        cpu=8,mem=1.50G,node=2,billing=8|N/A|gres/gpu:rtx_4090:3|N/A|cpu=2|None";

    fn listing(text: String) -> Listing {
        Listing { text, separator: "|§".into() }
    }

    #[test]
    fn a_job_holds_what_it_asked_for_on_each_node_or_for_each_task() {
        let per_task = RUNNING.replace("cpu=2", "cpu=2,gres/gpu=2");
        let listing = listing(format!("{RUNNING}|§|§a|§\n{per_task}|§|§b|§\n"));
        let jobs = listing.jobs();
        let SlurmJob { id, submitted_as, cpus, memory_mb, started_s, nodes, .. } = jobs[0];
        assert_eq!(
            (id, submitted_as, cpus, memory_mb, started_s, nodes),
            (12, 10, 8, 1536.0, 160, "rig[1-2]")
        );
        assert_eq!([jobs[0].gpus, jobs[1].gpus], [6, 8]);
    }

    #[test]
    fn the_waiting_tasks_of_an_array_are_counted() {
        let lists = ["N/A", "7", "0-999", "1-9:2,20%4", "9-1", "1-5:0"];
        assert_eq!(lists.map(task_count), [1, 1, 1000, 6, 1, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_name_or_comment_changes_a_job_or_adds_one(text in "[a1|\n ]{0,30}") {
            let text = format!("{text}\n{RUNNING}");
            let listing = listing(format!("{RUNNING}|§{text}|§{text}|§\n").repeat(2));
            let wanted = parse(RUNNING, &text, &text).unwrap();
            prop_assert_eq!(listing.jobs(), [wanted.clone(), wanted]);
        }

        #[test]
        fn no_field_causes_a_panic(place in 0..21_usize, text in "[0-9:%,=Gé-]{0,24}") {
            let mut fields = Vec::from_iter(RUNNING.split('|'));
            fields[place] = &text;
            parse(&fields.join("|"), "", "");
        }
    }
}
