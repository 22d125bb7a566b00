//! Brings a release to a group, wave by wave, for as long as the proofs allow.
//!
//! The group's pointer moves only at the end. Until then only the rollout's members are pinned to
//! the new release, so rolling back needs no more than their reboot.

mod health;
mod steps;
pub mod task;
mod waves;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rigboot_api::{
    EventKind, MemberStep, NewRollback, NewRollout, NodeState, Rollout, RolloutNode, RolloutState,
};
use rigboot_formats::{Mac, Name};

use crate::clock::Now;
use crate::model::event::NewEvent;
use crate::model::rollout::{RolloutMember, RolloutRecord};
use crate::state::event_log::EventLog;
use crate::state::live_config::LiveConfig;
use crate::state::releases::Releases;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;
use crate::store::{Store, rollouts};

/// Describing a rollout takes a read of all its members.
const ROLLOUTS_LISTED: usize = 5;

/// A rollout that has not ended.
struct ActiveRollout {
    number: u32,
    record: RolloutRecord,
    members: BTreeMap<Mac, RolloutMember>,
}

impl ActiveRollout {
    fn members_at(&self, step: MemberStep) -> Vec<(Mac, RolloutMember)> {
        let members = self.members.iter().filter(|(_, member)| member.step == step);
        members.map(|(mac, member)| (*mac, member.clone())).collect()
    }
}

pub struct Rollouts {
    config: Arc<LiveConfig>,
    store: Store,
    releases: Arc<Releases>,
    status: Arc<StatusCache>,
    events: Arc<EventLog>,
    /// Whoever changes a rollout, or a group's pointer, holds this lock.
    active: tokio::sync::Mutex<Option<ActiveRollout>>,
}

/// A node that is still in its first proof has no results to compare with yet.
fn can_take_part(node: &CachedNode) -> bool {
    node.online && matches!(node.state, NodeState::Up | NodeState::Degraded | NodeState::Failed)
}

fn require_none(active: Option<&ActiveRollout>) -> Result<()> {
    match active.map(|active| &active.record) {
        None => Ok(()),
        Some(RolloutRecord { state: RolloutState::Running, release, .. }) => {
            bail!("release {release} is being rolled out; wait, or run `rigboot release abort`")
        }
        Some(RolloutRecord { release, .. }) => {
            bail!("release {release} is being rolled back; see `rigboot release status`")
        }
    }
}

impl Rollouts {
    /// Resumes the rollout that was under way when the head stopped.
    pub async fn load(
        config: Arc<LiveConfig>,
        store: Store,
        releases: Arc<Releases>,
        status: Arc<StatusCache>,
        events: Arc<EventLog>,
    ) -> Result<Self> {
        let mut active = None;
        if let Some((number, record)) = store.run(rollouts::unfinished).await? {
            let members = store.run(move |database| rollouts::members(database, number)).await?;
            if record.state == RolloutState::Running {
                members.keys().for_each(|&mac| releases.pin(mac, record.release));
            }
            active = Some(ActiveRollout { number, record, members });
        }
        Ok(Self { config, store, releases, status, events, active: active.into() })
    }

    /// Fails if a rollout is under way. No rollout starts while the returned guard is held.
    pub async fn exclude(&self) -> Result<impl Send> {
        let active = self.active.lock().await;
        require_none(active.as_ref())?;
        Ok(active)
    }

    pub async fn start(&self, request: NewRollout, now: Now) -> Result<u32> {
        let NewRollout { release, group, options, .. } = request;
        options.check()?;
        self.config.require_group(&group)?;
        self.releases.require_whole(release).await?;
        let mut active = self.active.lock().await;
        require_none(active.as_ref())?;
        let catalog = self.releases.catalog();
        catalog.get(release)?;
        ensure!(
            catalog.current_for(&group).is_none_or(|(current, _)| current.number != release),
            "release {release} is promoted already, so there is nothing to go back to; run `rigboot release rollback` first"
        );
        let record = RolloutRecord {
            release,
            group: group.clone(),
            options,
            state: RolloutState::Running,
            cause: None,
            started_ms: now.unix_ms,
            ended_ms: None,
            by_operator: false,
        };
        self.status.refresh(now).await?;
        ensure!(
            self.nodes_to_update(&record).iter().any(|node| can_take_part(node)),
            "no node of group {group} is up on another release, so none can try this one; for next boots, run `rigboot release promote`"
        );
        let stored = record.clone();
        let number = self.store.run(move |database| rollouts::insert(database, &stored)).await?;
        self.log(
            &record,
            format!("release {release} is being rolled out to group {group}"),
            now.unix_ms,
        );
        *active = Some(ActiveRollout { number, record, members: BTreeMap::new() });
        Ok(number)
    }

    /// Undoes the group's last promotion, and takes the nodes that run the undone release back.
    pub async fn start_rollback(&self, request: NewRollback, now: Now) -> Result<u32> {
        let options = request.options();
        options.check()?;
        let group = request.group;
        let mut active = self.active.lock().await;
        require_none(active.as_ref())?;
        self.status.refresh(now).await?;
        let release = self.releases.roll_back(group.clone()).await?;
        let record = RolloutRecord {
            release,
            group,
            options,
            state: RolloutState::RollingBack,
            cause: Some("the operator undid its promotion".into()),
            started_ms: now.unix_ms,
            ended_ms: None,
            by_operator: true,
        };
        // A group that follows `default` again may find the same release there.
        let next = self.releases.catalog().current_for(&record.group);
        let is_unchanged = next.is_some_and(|(next, _)| next.number == release);
        let mut nodes = self.followers(&record.group);
        nodes.retain(|node| node.release == Some(release) && node.online && !is_unchanged);
        let waves = (1..).zip(nodes.chunks(options.wave as usize));
        let members = BTreeMap::from_iter(waves.flat_map(|(wave, nodes)| {
            nodes.iter().map(move |node| (node.mac, RolloutMember::to_take_back(wave, now.unix_ms)))
        }));
        let stored = (record.clone(), members.clone());
        let insert = self.store.run(move |database| {
            let number = rollouts::insert(database, &stored.0)?;
            for (mac, member) in &stored.1 {
                rollouts::save_member(database, number, *mac, member)?;
            }
            Ok(number)
        });
        let number = insert.await.context("the promotion is undone, but no node reboots")?;
        let detail = format!("release {release} is being rolled back on {} nodes", members.len());
        self.log(&record, detail, now.unix_ms);
        *active = Some(ActiveRollout { number, record, members });
        Ok(number)
    }

    /// Turns a rollout back. A rollback that the operator began just reboots no more nodes.
    pub async fn abort(&self, number: u32, now_ms: u64) -> Result<()> {
        let mut active = self.active.lock().await;
        if let Some(own) = active.as_mut().filter(|own| own.number == number)
            && own.record.by_operator
        {
            self.stop_rollback(own, "the operator stopped it", now_ms).await?;
            *active = None;
            return Ok(());
        }
        let running = active.as_mut().filter(|active| {
            active.number == number && active.record.state == RolloutState::Running
        });
        let running = running.context("that rollout is not running")?;
        self.begin_rollback(running, "the operator aborted it".into(), now_ms).await
    }

    /// Describes the last rollouts, newest first, or `only` the one with that number.
    pub async fn list(self: &Arc<Self>, only: Option<u32>) -> Result<Vec<Rollout>> {
        let this = self.clone();
        let read = self.store.run(move |database| {
            let all = rollouts::all(database)?.into_iter();
            let wanted = all.filter(|(number, _)| only.is_none_or(|only| only == *number));
            let describe = |(number, record)| {
                Ok(this.describe(number, record, &rollouts::members(database, number)?))
            };
            wanted.take(ROLLOUTS_LISTED).map(describe).collect()
        });
        read.await
    }

    fn describe(
        &self,
        number: u32,
        record: RolloutRecord,
        members: &BTreeMap<Mac, RolloutMember>,
    ) -> Rollout {
        let config = self.config.get();
        let is_running = record.state == RolloutState::Running;
        let to_update = if is_running { self.nodes_to_update(&record) } else { Vec::new() };
        let waiting =
            to_update.iter().filter(|node| can_take_part(node) && !members.contains_key(&node.mac));
        let count = |step| members.values().filter(|member| member.step == step).count();
        let notable = members.iter().filter(|(_, member)| {
            member.note.is_some()
                || !matches!(member.step, MemberStep::Passed | MemberStep::Returned)
        });
        let mut nodes = Vec::from_iter(notable.map(|(mac, member)| RolloutNode {
            name: config.nodes.name_of(*mac),
            wave: member.wave,
            canary: member.canary,
            step: member.step,
            note: member.note.clone(),
        }));
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let RolloutRecord {
            release,
            group,
            options,
            state,
            cause,
            started_ms,
            ended_ms,
            by_operator,
        } = record;
        Rollout {
            wave: members.values().map(|member| member.wave).max().unwrap_or(0),
            reached: members.len(),
            passed: count(MemberStep::Passed),
            returned: count(MemberStep::Returned),
            by_operator,
            waiting: waiting.count(),
            number,
            release,
            group,
            options,
            state,
            cause,
            started_ms,
            ended_ms,
            nodes,
        }
    }

    /// Returns the nodes whose release would change with the group's pointer, sorted by name.
    fn nodes_to_update(&self, record: &RolloutRecord) -> Vec<Arc<CachedNode>> {
        let mut nodes = self.followers(&record.group);
        nodes.retain(|node| node.release != Some(record.release));
        nodes
    }

    /// Returns the nodes that boot what this group's pointer says, sorted by name.
    fn followers(&self, group: &Name) -> Vec<Arc<CachedNode>> {
        let catalog = self.releases.catalog();
        let mut nodes = self.status.all();
        nodes.retain(|node| catalog.follows(&node.group, group));
        nodes
    }

    async fn save_member(
        &self,
        active: &mut ActiveRollout,
        mac: Mac,
        member: RolloutMember,
    ) -> Result<()> {
        if active.members.get(&mac) != Some(&member) {
            let number = active.number;
            let stored = member.clone();
            let save = move |database: &_| rollouts::save_member(database, number, mac, &stored);
            self.store.run(save).await?;
            active.members.insert(mac, member);
        }
        Ok(())
    }

    async fn begin_rollback(
        &self,
        active: &mut ActiveRollout,
        cause: String,
        now_ms: u64,
    ) -> Result<()> {
        let detail = format!("release {} is being rolled back: {cause}", active.record.release);
        let state = RolloutState::RollingBack;
        let record = RolloutRecord { state, cause: Some(cause), ..active.record.clone() };
        self.change_state(active, record, detail, now_ms).await
    }

    /// Ends the operator's rollback early. The nodes that it has not rebooted stay as they are.
    async fn stop_rollback(
        &self,
        active: &mut ActiveRollout,
        why: &str,
        now_ms: u64,
    ) -> Result<()> {
        let record = RolloutRecord {
            state: RolloutState::RolledBack,
            cause: Some(why.into()),
            ended_ms: Some(now_ms),
            ..active.record.clone()
        };
        let detail = format!("the rollback of release {} has ended early: {why}", record.release);
        self.change_state(active, record, detail, now_ms).await
    }

    async fn end(
        &self,
        active: &mut ActiveRollout,
        state: RolloutState,
        detail: String,
        now_ms: u64,
    ) -> Result<()> {
        let record = RolloutRecord { state, ended_ms: Some(now_ms), ..active.record.clone() };
        self.change_state(active, record, detail, now_ms).await
    }

    /// Only a running rollout pins its members, so every change of state lifts the pins.
    async fn change_state(
        &self,
        active: &mut ActiveRollout,
        record: RolloutRecord,
        detail: String,
        now_ms: u64,
    ) -> Result<()> {
        let number = active.number;
        let stored = record.clone();
        self.store.run(move |database| rollouts::update(database, number, &stored)).await?;
        active.record = record;
        self.releases.unpin_all();
        self.log(&active.record, detail, now_ms);
        Ok(())
    }

    fn log(&self, record: &RolloutRecord, detail: String, now_ms: u64) {
        tracing::info!("{detail}");
        let event = NewEvent {
            kind: EventKind::Rollout,
            mac: None,
            what: record.state.name().into(),
            detail,
            failure: record.state == RolloutState::RollingBack && !record.by_operator,
        };
        self.events.add(event, now_ms);
    }
}
