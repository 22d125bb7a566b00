//! Moves Slurm's logs of ended jobs into the database, and counts each job once.

use std::io::{Read, Seek, SeekFrom};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rigboot_formats::text::printable;
use rigboot_spool::Spool;
use rigboot_spool::cluster::owners::RunFinder;
use rigboot_spool::cluster::queue::gpus_in;
use rusqlite::Connection;

use crate::store::Store;
use crate::store::job_history::{self, EndedJob, Use};

/// Reading in small pieces keeps a lease from waiting long behind one job of the database's.
const BYTES_PER_READ: u64 = 32 << 10;
/// slurmctld may still be writing to the log of the minute before.
const MINUTES_OPEN: u64 = 2;
/// Slurm's value for a number that is not set.
const NO_VALUE: u32 = u32::MAX - 1;

/// Afterwards the database has every job that had ended before the call.
pub async fn collect(store: &Store, spool: &Spool, now_ms: u64) -> Result<()> {
    for minute in spool.queue().logged_minutes() {
        loop {
            let spool = spool.clone();
            if !store.run(move |database| read_on(database, &spool, minute)).await? {
                break;
            }
        }
        if minute.saturating_add(MINUTES_OPEN) <= now_ms / 60_000 {
            spool.queue().remove_log(minute);
            store.run(move |database| job_history::forget_log(database, minute)).await?;
        }
    }
    Ok(())
}

/// Stores the next whole lines of a log, and returns whether there may be more.
fn read_on(database: &Connection, spool: &Spool, minute: u64) -> Result<bool> {
    let mut log = match spool.queue().open_log(minute) {
        // Another caller has finished it meanwhile.
        Err(_) if !spool.queue().logged_minutes().contains(&minute) => return Ok(false),
        log => log?,
    };
    let start = job_history::bytes_read(database, minute)?;
    log.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    let is_full = log.take(BYTES_PER_READ).read_to_end(&mut bytes)? as u64 == BYTES_PER_READ;
    let length = match bytes.iter().rposition(|&byte| byte == b'\n') {
        Some(last) => last + 1,
        // No record is that long, but a power cut may leave a run of zeros.
        None if is_full => bytes.len(),
        None => return Ok(false),
    };
    let mut finder = RunFinder::new(spool);
    for line in String::from_utf8_lossy(&bytes[..length]).lines().filter(|line| !line.is_empty()) {
        match parse(line, &mut finder) {
            Some(job) => record(database, &job)?,
            None => tracing::warn!("a record of an ended job is damaged: {}", printable(line, 200)),
        }
    }
    job_history::set_bytes_read(database, minute, start + length as u64)?;
    Ok(is_full)
}

/// Reads a line that `jobcomp.lua` has written.
fn parse(line: &str, finder: &mut RunFinder<'_>) -> Option<EndedJob> {
    let fields = Vec::from_iter(line.split('\t'));
    let (&[id, array, task, uid, user, state, status], rest) = fields.split_first_chunk()?;
    let &[submitted, started, ended, cpus, gres, nodes, comment, name] = rest else { return None };
    let number = |text: &str| text.parse::<u32>().ok();
    let (id, uid, ended_s) = (number(id)?, number(uid)?, u64::from(number(ended)?));
    let own = finder.job_behind(name, comment, uid);
    let plain_owner = || if user.is_empty() { uid.to_string() } else { printable(user, 100) };
    Some(EndedJob {
        id,
        submitted_as: Some(number(array)?).filter(|array| *array != 0).unwrap_or(id),
        task: Some(number(task)?).filter(|task| *task < NO_VALUE),
        is_run: own.is_some(),
        owner: own.map_or_else(plain_owner, |(_, owner)| owner),
        name: printable(name, 100),
        state: if state == "resizing" { None } else { Some(state.parse().ok()?) },
        status: number(status)?,
        submitted_s: number(submitted)?.into(),
        // A job that never started may have no start, or the one that Slurm had planned.
        started_s: Some(u64::from(number(started)?))
            .filter(|start| (1..ended_s).contains(start) && !nodes.is_empty())
            .unwrap_or(ended_s),
        ended_s,
        nodes: printable(nodes, 1000),
        gpus: gpus_in(gres),
        cpus: number(cpus)?.into(),
    })
}

/// Returns from when a job's time is not counted yet, given the stored record of the same start.
pub(super) fn uncounted_from(started_s: u64, stored: Option<&EndedJob>) -> Option<u64> {
    match stored {
        None => Some(started_s),
        Some(resized) if resized.state.is_none() => Some(resized.ended_s),
        Some(_) => None,
    }
}

/// Returns the month of a time as `YYYY-MM`, and when the next month begins.
fn month_of(time_s: u64) -> Option<(String, u64)> {
    let time = UNIX_EPOCH + Duration::from_secs(u32::try_from(time_s).ok()?.into());
    let text = humantime::format_rfc3339_seconds(time).to_string();
    let (year, month): (u32, u32) = (text.get(..4)?.parse().ok()?, text.get(5..7)?.parse().ok()?);
    let next = format!("{}-{:02}-01T00:00:00Z", year + month / 12, month % 12 + 1);
    let next = humantime::parse_rfc3339(&next).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some((format!("{year}-{month:02}"), next.as_secs()))
}

/// Divides a job's time from `from_s` to its end among the months. With `is_new`, the job itself
/// counts in the first of them.
pub(super) fn by_month(job: &EndedJob, mut from_s: u64, is_new: bool) -> Vec<Use> {
    let mut months = Vec::new();
    while let Some((month, next_s)) = month_of(from_s) {
        let seconds = job.ended_s.min(next_s).saturating_sub(from_s);
        months.push(Use {
            month,
            owner: job.owner.clone(),
            jobs: (is_new && months.is_empty()).into(),
            gpu_seconds: job.gpus.saturating_mul(seconds),
            cpu_seconds: job.cpus.saturating_mul(seconds),
        });
        if job.ended_s <= next_s {
            break;
        }
        from_s = next_s;
    }
    months
}

/// Slurm logs a job again if it is requeued after its end, and after slurmctld has crashed.
fn record(database: &Connection, job: &EndedJob) -> Result<()> {
    let earlier = job_history::find(database, job.id, job.started_s)?;
    let Some(from_s) = uncounted_from(job.started_s, earlier.as_ref()) else {
        return Ok(());
    };
    if from_s > job.ended_s {
        return Ok(());
    }
    if !job.nodes.is_empty() {
        for used in by_month(job, from_s, earlier.is_none()) {
            job_history::add_use(database, &used)?;
        }
    }
    job_history::save(database, job)
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// 2027-02-01 begins at this time.
    pub const FEBRUARY: u64 = 1_801_440_000;

    /// The job has four CPUs. Its start and end are given in hours after [`FEBRUARY`].
    pub fn line(id: u32, state: &str, hours: [i64; 2], gpus: u32) -> String {
        let [start, end] = hours.map(|hours| FEBRUARY.saturating_add_signed(hours * 3600));
        format!(
            "\n{id}\t0\t{NO_VALUE}\t70001\tml1\t{state}\t0\t1\t{start}\t{end}\t4\tgpu:{gpus}\trig1\t\ttrain\n"
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_parses_is_counted_for_its_whole_time(place in 0..15_usize, text in "[0-9]{0,11}|[gpu:é,-]{0,9}") {
            let line = line(7, "3", [-3, 1], 2);
            let mut fields = Vec::from_iter(line.trim().split('\t'));
            fields[place] = &text;
            let spool = Spool::at("/nonexistent".into());
            if let Some(job) = parse(&fields.join("\t"), &mut RunFinder::new(&spool)) {
                let months = by_month(&job, job.started_s, true);
                let counted: u64 = months.iter().map(|used| used.cpu_seconds).sum();
                prop_assert_eq!(counted, job.cpus * (job.ended_s - job.started_s));
            }
        }
    }
}
