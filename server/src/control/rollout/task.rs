//! The task that moves a rollout on. Each step is stored before its orders are sent, and an order
//! is repeated until it shows in the node's boot, so a restart of the head loses nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_api::{MemberStep, NodeState, ProofRequest, RolloutState};
use rigboot_formats::Mac;
use rigboot_formats::wire::Stage;

use super::health::HealthCheck;
use super::steps::{self, MemberAction, ReturningNode};
use super::waves::{self, Candidate};
use super::{ActiveRollout, Rollouts, can_take_part};
use crate::clock::{Now, count_from};
use crate::control::power::Power;
use crate::control::task::{Task, USUAL_PERIOD};
use crate::model::boot::{Boot, Shutdown};
use crate::model::rollout::{Baseline, RolloutMember, RolloutRecord};
use crate::model::start::HeadStart;
use crate::state::drains::{DrainCause, DrainRequest, Drains};
use crate::state::links::Links;
use crate::status::cached_node::CachedNode;
use crate::store::boots;

/// The cause of a rollback names at most this many nodes.
const FAILURES_NAMED: usize = 3;
const WAITS_FOR_JOBS: &str = "its Slurm jobs must end first";

pub struct RolloutTask {
    pub rollouts: Arc<Rollouts>,
    pub links: Arc<Links>,
    pub drains: Arc<Drains>,
    pub power: Arc<Power>,
    pub head_start: HeadStart,
}

impl Task for RolloutTask {
    const PURPOSE: &str = "go on with the rollout";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let mut slot = self.rollouts.active.lock().await;
        if let Some(active) = slot.as_mut() {
            match active.record.state {
                RolloutState::Running => self.roll_forward(active, now).await?,
                _ => self.roll_back(active, now).await?,
            }
        }
        slot.take_if(|active| active.record.ended_ms.is_some());
        Ok(USUAL_PERIOD)
    }
}

impl RolloutTask {
    async fn roll_forward(&self, active: &mut ActiveRollout, now: Now) -> Result<()> {
        for (mac, mut member) in active.members_at(MemberStep::Trying) {
            self.check_trying(mac, &mut member, &active.record, now).await?;
            self.rollouts.save_member(active, mac, member).await?;
        }
        self.find_late_failures(active, now).await?;

        let failed = active.members_at(MemberStep::Failed);
        if failed.len() > active.record.options.tolerate as usize
            || failed.iter().any(|(_, member)| member.canary)
        {
            let causes = failed.iter().take(FAILURES_NAMED).map(|(mac, member)| {
                let note = member.note.as_deref().unwrap_or_default();
                format!("{}: {note}", self.rollouts.config.name_of(*mac))
            });
            self.rollouts
                .begin_rollback(active, Vec::from_iter(causes).join("; "), now.unix_ms)
                .await
        } else if active.members_at(MemberStep::Trying).is_empty() {
            self.begin_wave_or_finish(active, now).await
        } else {
            Ok(())
        }
    }

    async fn check_trying(
        &self,
        mac: Mac,
        member: &mut RolloutMember,
        record: &RolloutRecord,
        now: Now,
    ) -> Result<()> {
        let RolloutRecord { release, ref options, .. } = *record;
        let connected = self.links.connected(mac);
        let mut boots =
            self.rollouts.store.run(move |database| boots::of_node(database, mac)).await?;
        let running = boots.iter().find(|boot| Some(boot.number) == connected);
        let needs_reboot =
            running.is_some_and(|boot| boot.release() != Some(release) && boot.shutdown.is_none());
        if needs_reboot && self.waits_for_jobs(mac, member, now) {
            member.note = Some(WAITS_FOR_JOBS.into());
            return Ok(());
        }

        boots.retain(|boot| boot.number > member.after_boot && boot.plan.is_some());
        boots.reverse();
        let online = connected.is_some() && connected == boots.last().map(|boot| boot.number);
        let problems = &self.links.problems(mac);
        let check =
            HealthCheck { release, baseline: &member.baseline, boots: &boots, online, problems };
        let health = check.judge(options, now.unix_ms);
        let overdue = steps::is_overdue(member, options, self.head_start, now.unix_ms);
        let action = steps::step_forward(member, health, needs_reboot, overdue, options);
        self.carry_out(action, mac, member, now).await;
        Ok(())
    }

    /// Some faults show only after a node has passed.
    async fn find_late_failures(&self, active: &mut ActiveRollout, now: Now) -> Result<()> {
        let looks_unhealthy = |node: Arc<CachedNode>| match node.state {
            _ if node.crash_looping => true,
            NodeState::Failed => node.online,
            NodeState::Offline => !self.head_start.nodes_are_reconnecting(now.unix_ms),
            _ => false,
        };
        for (mac, member) in active.members_at(MemberStep::Passed) {
            if !self.rollouts.status.get(mac).is_some_and(looks_unhealthy) {
                continue;
            }
            let (boot, online) = self.current_boot(mac).await?;
            let RolloutRecord { release, ref options, .. } = active.record;
            let check = HealthCheck {
                release,
                baseline: &member.baseline,
                boots: boot.as_slice(),
                online,
                problems: &[],
            };
            if let Some(why) = check.late_failure(options) {
                let note = Some(format!("after it had passed, {why}"));
                let member = RolloutMember { step: MemberStep::Failed, note, ..member };
                self.rollouts.save_member(active, mac, member).await?;
            }
        }
        Ok(())
    }

    async fn begin_wave_or_finish(&self, active: &mut ActiveRollout, now: Now) -> Result<()> {
        self.rollouts.status.refresh(now).await?;
        let mut remaining = self.rollouts.nodes_to_update(&active.record);
        remaining.retain(|node| !active.members.contains_key(&node.mac));
        let ready = remaining.iter().filter(|node| can_take_part(node));
        let candidates = Vec::from_iter(ready.map(|node| candidate(node)));
        if !candidates.is_empty() {
            return self.begin_wave(active, candidates, now).await;
        }
        // After a restart of the head, the remaining nodes may not have reconnected yet.
        let waits_for_nodes = count_from(active.record.started_ms, now.unix_ms)
            <= self.head_start.at_ms()
            && self.head_start.nodes_are_reconnecting(now.unix_ms)
            && remaining.iter().any(|node| node.state == NodeState::Offline);
        if waits_for_nodes { Ok(()) } else { self.finish(active, now).await }
    }

    async fn begin_wave(
        &self,
        active: &mut ActiveRollout,
        mut candidates: Vec<Candidate>,
        now: Now,
    ) -> Result<()> {
        let is_first = active.members.is_empty();
        let number = active.members.values().map(|member| member.wave).max().unwrap_or(0) + 1;
        let passed = active.members.values().filter(|member| member.step == MemberStep::Passed);
        let covered = BTreeSet::from_iter(passed.flat_map(|member| member.models.clone()));
        let wave =
            waves::next(&candidates, (!is_first).then_some(&covered), &active.record.options);
        let none_is_healthy = is_first && !candidates.iter().any(|node| node.healthy);

        candidates.retain(|candidate| wave.nodes.contains(&candidate.mac));
        for Candidate { mac, models, .. } in candidates {
            let (Some(boot), true) = self.current_boot(mac).await? else { continue };
            let had_problems = !self.links.problems(mac).is_empty();
            let baseline = Baseline { had_problems, ..Baseline::of(&boot) };
            let member = RolloutMember {
                wave: number,
                canary: wave.of_canaries,
                step: MemberStep::Trying,
                note: None,
                since_ms: now.unix_ms,
                after_boot: boot.number,
                baseline: if none_is_healthy { baseline.demanding_a_pass() } else { baseline },
                models,
                helped: false,
            };
            self.rollouts.save_member(active, mac, member).await?;
            self.rollouts.releases.pin(mac, active.record.release);
        }
        let kind = if wave.of_canaries { "canaries" } else { "nodes" };
        let detail = format!("wave {number} reboots {} {kind}", wave.nodes.len());
        self.rollouts.log(&active.record, detail, now.unix_ms);
        Ok(())
    }

    async fn finish(&self, active: &mut ActiveRollout, now: Now) -> Result<()> {
        if active.members.is_empty() {
            let cause = "no node was left to try it".into();
            return self.rollouts.begin_rollback(active, cause, now.unix_ms).await;
        }
        let RolloutRecord { group, release, .. } = active.record.clone();
        let detail = format!("release {release} is rolled out to group {group}");
        self.rollouts.releases.promote(group, release).await?;
        self.rollouts.end(active, RolloutState::Done, detail, now.unix_ms).await
    }

    async fn roll_back(&self, active: &mut ActiveRollout, now: Now) -> Result<()> {
        for (mac, mut member) in active.members_at(MemberStep::Returning) {
            self.check_returning(mac, &mut member, &active.record, now).await?;
            self.rollouts.save_member(active, mac, member).await?;
        }
        let under_way = active.members_at(MemberStep::Returning).len();
        let mut remaining = [MemberStep::Failed, MemberStep::Trying, MemberStep::Passed]
            .map(|step| active.members_at(step))
            .concat();
        if active.record.by_operator {
            remaining.sort_by_key(|(_, member)| member.wave);
            // These nodes work, and the earlier release may no longer boot on them.
            let is_doubtful = !remaining.is_empty()
                && active.members_at(MemberStep::Returned).is_empty()
                && !active.members_at(MemberStep::Lost).is_empty();
            if is_doubtful && under_way == 0 {
                let why = "no node of the first wave returned";
                return self.rollouts.stop_rollback(active, why, now.unix_ms).await;
            } else if is_doubtful {
                return Ok(());
            }
        }
        if under_way == 0 && remaining.is_empty() {
            let mut detail = format!("release {} is rolled back", active.record.release);
            if let lost @ 1.. = active.members_at(MemberStep::Lost).len() {
                detail += &format!(", but {lost} of its nodes did not return");
            }
            return self.rollouts.end(active, RolloutState::RolledBack, detail, now.unix_ms).await;
        }
        let room = (active.record.options.wave as usize).saturating_sub(under_way);
        for (mac, member) in remaining.into_iter().take(room) {
            let member = RolloutMember {
                note: member.note.clone().filter(|_| member.step == MemberStep::Failed),
                step: MemberStep::Returning,
                since_ms: now.unix_ms,
                helped: false,
                ..member
            };
            self.rollouts.save_member(active, mac, member).await?;
        }
        Ok(())
    }

    async fn check_returning(
        &self,
        mac: Mac,
        member: &mut RolloutMember,
        record: &RolloutRecord,
        now: Now,
    ) -> Result<()> {
        let (Some(boot), online) = self.current_boot(mac).await? else {
            member.step = MemberStep::Lost;
            return Ok(());
        };
        let on_bad_release = boot.release() == Some(record.release);
        let needs_reboot = online && on_bad_release && boot.shutdown.is_none();
        member.note.take_if(|note| note == WAITS_FOR_JOBS);
        if needs_reboot && self.waits_for_jobs(mac, member, now) {
            member.note.get_or_insert(WAITS_FOR_JOBS.into());
            return Ok(());
        }
        let silent_node = self.rollouts.status.get(mac).filter(|node| {
            matches!(node.state, NodeState::Stalled | NodeState::Offline)
                && !self.head_start.nodes_are_reconnecting(now.unix_ms)
        });
        let mut silent = silent_node.is_some();
        if let Some(node) = silent_node.filter(|_| !online && !member.helped)
            && self.power.has_outlet(mac)
        {
            match self.may_cycle(&node, &boot, member, now).await? {
                None => return Ok(()),
                // The wait for its self-test does not count towards the node's timeout.
                Some(true) => member.since_ms = now.unix_ms,
                Some(false) => silent = false,
            }
        }
        let node = ReturningNode {
            boot: &boot,
            on_bad_release,
            online,
            silent,
            overdue: steps::is_overdue(member, &record.options, self.head_start, now.unix_ms),
        };
        let action = steps::step_back(member, &node);
        self.carry_out(action, mac, member, now).await;
        Ok(())
    }

    /// Says whether the outlet of a silent member may be cycled. Returns `None` while the node may
    /// still be in its firmware's self-test, or Slurm still has jobs on it.
    async fn may_cycle(
        &self,
        node: &CachedNode,
        boot: &Boot,
        member: &RolloutMember,
        now: Now,
    ) -> Result<Option<bool>> {
        let status = &self.rollouts.status;
        let started_ms = count_from(steps::last_start_ms(member, boot), now.unix_ms)
            .max(count_from(self.power.last_started_ms(node.mac), now.unix_ms));
        if now.unix_ms < started_ms + self.power.post_wait_ms(node, status, now.unix_ms).await? {
            return Ok(None);
        }
        let may_be_at_work = boot.stage >= Some(Stage::Ready) && boot.shutdown.is_none();
        if !may_be_at_work {
            return Ok(Some(true));
        }
        let is_free = self.drain(node.mac, now.current_ms());
        Ok(is_free.then(|| self.power.segment_is_heard(node.mac, status)))
    }

    async fn carry_out(
        &self,
        action: Option<MemberAction>,
        mac: Mac,
        member: &mut RolloutMember,
        now: Now,
    ) {
        match action {
            Some(MemberAction::Reboot) => {
                // A node that is in mid-boot or has just gone takes no order. A later tick retries.
                let _ = self.power.shut_down(mac, Shutdown::Reboot, now.unix_ms).await;
            }
            Some(MemberAction::ProveAgain) => {
                member.helped =
                    self.links.request_proof(mac, ProofRequest::default()).await.is_some();
            }
            Some(MemberAction::Rescue { on_bad_release }) => self.power.rescue(mac, on_bad_release),
            None => {}
        }
    }

    /// Drains the node in Slurm. The time that its jobs take does not count towards its timeout.
    fn waits_for_jobs(&self, mac: Mac, member: &mut RolloutMember, now: Now) -> bool {
        // A large wave makes a long tick, and a drain expires unless it is requested again in time.
        let now_ms = now.current_ms();
        let waits = !self.drain(mac, now_ms);
        if waits {
            member.since_ms = now_ms;
        }
        waits
    }

    /// Returns whether the node is free of Slurm's jobs.
    fn drain(&self, mac: Mac, now_ms: u64) -> bool {
        let request = DrainRequest { mac, cause: DrainCause::Rollout, even_if_busy: true };
        self.drains.request(request, &self.rollouts.config.name_of(mac), now_ms)
    }

    /// Also returns whether the boot's agent is connected.
    async fn current_boot(&self, mac: Mac) -> Result<(Option<Boot>, bool)> {
        let connected = self.links.connected(mac);
        let boot =
            self.rollouts.store.run(move |database| boots::current(database, mac, connected));
        Ok((boot.await?, connected.is_some()))
    }
}

fn candidate(node: &CachedNode) -> Candidate {
    let passing = node.gpus.iter().filter(|gpu| gpu.passed == Some(true));
    Candidate {
        mac: node.mac,
        healthy: node.state == NodeState::Up,
        models: passing.map(|gpu| gpu.model.clone()).collect(),
    }
}
