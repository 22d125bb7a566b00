//! Keeps the roll of nodes that may take jobs, and takes in the referees' verdicts.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::text::printable;
use rigboot_formats::version::V1;
use rigboot_formats::wire::MAX_DETAIL_CHARS;
use rigboot_formats::{Mac, Name};
use rigboot_spool::cluster::{Member, PLUGIN, Roll};
use rigboot_spool::progress::Tally;

use super::munge::gives_the_plugin;
use super::{Conduct, State};
use crate::api::types::NodeState;
use crate::overview::Entry;
use crate::store::tallies;
use crate::throttle::Throttle;
use crate::{Head, unix_ms};

const TICK: Duration = Duration::from_secs(1);
/// So that no lease waits long behind a job of the database's.
const NODES_PER_READ: usize = 200;

/// What has been dealt with already.
#[derive(Default)]
struct Seen {
    jobs: HashMap<u32, (SystemTime, BTreeMap<Name, Tally>)>,
    entries: HashMap<Mac, Arc<Entry>>,
    munge_key: Vec<u8>,
    roll_ms: u64,
}

pub async fn keep_roll(head: Arc<Head>) {
    let (complaints, mut seen) = (Throttle::<1>::default(), Seen::default());
    loop {
        if let Err(error) = head.renew_roll(&mut seen).await {
            complaints.warn(format_args!("cannot keep the roll for jobs: {error:#}"));
        }
        tokio::time::sleep(TICK).await;
    }
}

impl Head {
    async fn renew_roll(self: &Arc<Self>, seen: &mut Seen) -> Result<()> {
        let catalog = self.releases.catalog();
        let mut plugins = catalog.releases.values().flat_map(|release| &release.contents.plugins);
        if seen.roll_ms == 0 && !plugins.any(|entry| entry.plugin.info.name.as_str() == PLUGIN) {
            return Ok(());
        }
        self.jobs.state().leaves.report = self.jobs.spool.slurm_report();
        let key = self.munge_key();
        if key != seen.munge_key {
            files::replace(&self.jobs.munge_key_path, 0o600, &key)?;
            seen.munge_key = key;
        }
        self.take_verdicts(seen).await?;
        self.refresh_overview().await?;
        let entries = self.overview.entries();
        let is_new = |entry: &&Arc<Entry>| {
            seen.entries.get(&entry.mac).is_none_or(|old| !Arc::ptr_eq(old, entry))
        };
        self.review_conduct(entries.iter().filter(is_new).map(|entry| entry.mac).collect()).await?;
        seen.entries = entries.iter().map(|entry| (entry.mac, entry.clone())).collect();

        let (written_ms, members) = {
            let (mut state, now_ms) = (self.jobs.state(), unix_ms());
            let newest_leave_ms = state.leaves.tidy(now_ms).unwrap_or(0);
            let members =
                Vec::from_iter(entries.iter().filter_map(|entry| self.member(entry, &state)));
            if members == state.members && newest_leave_ms < seen.roll_ms {
                return Ok(());
            }
            (now_ms, members)
        };
        let address =
            self.config().interfaces.first().context("there is no interface")?.address.addr();
        let roll = Roll { format: V1, written_ms, address, members };
        self.jobs.spool.put_roll(&roll)?;
        (self.jobs.state().members, seen.roll_ms) = (roll.members, written_ms);
        Ok(())
    }

    fn member(&self, entry: &Entry, state: &State) -> Option<Member> {
        let (mac, config, catalog) = (entry.mac, self.config(), self.releases.catalog());
        let running = entry.release.and_then(|number| catalog.releases.get(&number).cloned());
        let release = running.or_else(|| self.release_for(mac).ok())?;
        (entry.state != NodeState::Unseen && gives_the_plugin(&release.contents, &entry.group))
            .then_some(())?;
        let group = config.nodes.group_of(mac, &self.roster.traits(mac));
        let conduct = state.conduct.get(&mac).cloned().unwrap_or_default();
        let may_return = entry.state == NodeState::Offline && unix_ms() < self.reconnected_ms();
        let fault = match (&conduct.charge, &entry.problem) {
            (Some(charge), _) => Some(format!("it returned a wrong result: {charge}")),
            _ if !self.is_owed_munge_key(mac, &release.contents, &group) => Some(
                "it gets no munge key; list or approve it, then run `rigboot node apply`".into(),
            ),
            (_, Some(problem)) => Some(format!("it has failed: {problem}")),
            _ if entry.proved
                && (may_return || matches!(entry.state, NodeState::Up | NodeState::Degraded)) =>
            {
                None
            }
            _ => Some(format!("it is {}", entry.state.name())),
        };
        let by_group = group
            .entry
            .filter(|_| !group.by_own_word && self.is_known(mac))
            .and_then(|own| own.trusted);
        Some(Member {
            name: entry.name.clone(),
            sound: fault.is_none(),
            expected: may_return
                || matches!(
                    entry.state,
                    NodeState::Booting | NodeState::Proving | NodeState::Rebooting
                ),
            hold: fault.or(state.leaves.reason(mac).map(String::from)),
            caught: conduct.charge.is_some(),
            trusted: config
                .nodes
                .get(mac)
                .and_then(|node| node.trusted)
                .or(by_group)
                .unwrap_or(false),
            reputation: conduct.reputation(),
            checks_passed: conduct.checks_passed,
            gpus: entry.gpus.len(),
        })
    }

    /// Tallies are totals, so to take one twice does no harm.
    async fn take_verdicts(&self, seen: &mut Seen) -> Result<()> {
        let (jobs, config) = (self.jobs.spool.jobs(), self.config());
        seen.jobs.retain(|number, _| jobs.iter().any(|job| job.number == *number));
        for job in jobs {
            let earlier = seen.jobs.get(&job.number);
            let Some(time) =
                job.progress_time().filter(|time| earlier.is_none_or(|(then, _)| then != time))
            else {
                continue;
            };
            let Ok((ticket, status)) = job.ticket().and_then(|ticket| Ok((ticket, job.status()?)))
            else {
                continue;
            };
            let news = status.progress.nodes.iter().filter(|(name, tally)| {
                earlier.is_none_or(|(_, before)| before.get(name) != Some(tally))
            });
            let news = Vec::from_iter(news.filter_map(|(name, tally)| {
                let say =
                    |cause| printable(&format!("job {}, {cause}", job.number), MAX_DETAIL_CHARS);
                Some((
                    config.nodes.find(name.as_str())?,
                    tally.checked,
                    tally.caught.as_ref().map(say),
                ))
            }));
            let macs = news.iter().map(|(mac, ..)| *mac).collect();
            let save = move |database: &_| {
                news.into_iter().try_for_each(|(mac, checked, caught)| {
                    tallies::save(database, (ticket.id, ticket.submitted_ms), mac, checked, caught)
                })
            };
            self.store.run(save).await?;
            self.review_conduct(macs).await?;
            seen.jobs.insert(job.number, (time, status.progress.nodes));
        }
        Ok(())
    }

    async fn review_conduct(&self, macs: Vec<Mac>) -> Result<()> {
        for some in macs.chunks(NODES_PER_READ).map(<[Mac]>::to_vec) {
            let read = move |database: &_| {
                some.into_iter()
                    .map(|mac| Ok((mac, tallies::conduct(database, mac)?)))
                    .collect::<Result<_>>()
            };
            let all: Vec<(Mac, Conduct)> = self.store.run(read).await?;
            for (mac, conduct) in all {
                let charge = conduct.charge.clone();
                let earlier = self.jobs.state().conduct.insert(mac, conduct).unwrap_or_default();
                if earlier.charge != charge {
                    self.overview.touch(mac);
                }
            }
        }
        Ok(())
    }

    pub async fn pardon(&self, mac: Mac) -> Result<()> {
        let pardoned = self.store.run(move |database| tallies::pardon(database, mac)).await?;
        ensure!(pardoned, "no job has caught it");
        self.review_conduct(vec![mac]).await
    }
}
