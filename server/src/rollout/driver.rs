//! Moves the rollout on. Each step is stored before its orders leave, and orders are given until
//! they show in the node's boot, so a restart of the head loses nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_formats::Mac;
use rigboot_formats::wire::Stage;

use super::gate::{Attempt, Baseline, Finding};
use super::waves::{self, Candidate};
use super::{Active, Course, Member};
use crate::api::types::{MemberStep, NodeState, ProofRequest, RolloutState};
use crate::jobs::Purpose;
use crate::overview::Entry;
use crate::power::Shutdown;
use crate::store::boots::{self, Boot};
use crate::store::rollouts;
use crate::throttle::Throttle;
use crate::{Head, unix_ms};

const TICK: Duration = Duration::from_secs(1);

/// A node in its first proof has nothing to be compared with yet.
pub fn can_take_part(entry: &Entry) -> bool {
    entry.online && matches!(entry.state, NodeState::Up | NodeState::Degraded | NodeState::Failed)
}

pub async fn drive(head: Arc<Head>) {
    let complaints = Throttle::<1>::default();
    loop {
        tokio::time::sleep(TICK).await;
        let mut slot = head.rollouts.active.lock().await;
        let Some(active) = slot.as_mut() else { continue };
        let outcome = match active.course.state {
            RolloutState::Running => head.go_forward(active).await,
            _ => head.go_back(active).await,
        };
        if let Err(error) = outcome {
            complaints.warn(format_args!("the rollout cannot go on for now: {error:#}"));
        }
        slot.take_if(|active| active.course.ended_ms.is_some());
    }
}

impl Active {
    fn at(&self, step: MemberStep) -> Vec<(Mac, Member)> {
        self.members
            .iter()
            .filter(|(_, member)| member.step == step)
            .map(|(mac, member)| (*mac, member.clone()))
            .collect()
    }
}

fn runs(boot: &Boot, release: u32) -> bool {
    boot.plan.as_ref().is_some_and(|plan| plan.release == release)
}

impl Head {
    async fn save_member(&self, active: &mut Active, mac: Mac, member: Member) -> Result<()> {
        if active.members.get(&mac) != Some(&member) {
            let (number, stored) = (active.number, member.clone());
            self.store
                .run(move |database| rollouts::save_member(database, number, mac, &stored))
                .await?;
            active.members.insert(mac, member);
        }
        Ok(())
    }

    /// Time that the head was away does not count.
    fn is_overdue(&self, member: &Member, course: &Course) -> bool {
        unix_ms()
            > member.since_ms.max(self.started_ms)
                + u64::from(course.options.timeout_seconds) * 1000
    }

    /// That time does not count either.
    fn waits_for_jobs(&self, mac: Mac, member: &mut Member) -> bool {
        let waits = !self.take_leave(mac, Purpose::Rollout, true);
        if waits {
            member.since_ms = unix_ms();
        }
        waits
    }

    async fn current_boot(&self, mac: Mac) -> Result<(Option<Boot>, bool)> {
        let connected = self.links.connected(mac);
        Ok((
            self.store.run(move |database| boots::current(database, mac, connected)).await?,
            connected.is_some(),
        ))
    }

    async fn go_forward(self: &Arc<Self>, active: &mut Active) -> Result<()> {
        for (mac, member) in active.at(MemberStep::Trying) {
            let member = self.follow_try(mac, member, &active.course).await?;
            self.save_member(active, mac, member).await?;
        }
        self.find_relapses(active).await?;
        let failed = active.at(MemberStep::Failed);
        if failed.len() > active.course.options.tolerate as usize
            || failed.iter().any(|(_, member)| member.canary)
        {
            let config = self.config();
            let blame = |(mac, member): &(Mac, Member)| {
                format!(
                    "{}: {}",
                    config.nodes.name_of(*mac),
                    member.note.as_deref().unwrap_or_default()
                )
            };
            return self
                .turn_back(active, Vec::from_iter(failed.iter().take(3).map(blame)).join("; "))
                .await;
        }
        if active.at(MemberStep::Trying).is_empty() {
            self.begin_wave_or_finish(active).await
        } else {
            Ok(())
        }
    }

    /// Some faults take longer to show than a node is watched.
    async fn find_relapses(&self, active: &mut Active) -> Result<()> {
        let looks_ill = |entry: &Arc<Entry>| {
            entry.crash_looping
                || (entry.state == NodeState::Failed && entry.online)
                || (entry.state == NodeState::Offline && unix_ms() > self.reconnected_ms())
        };
        for (mac, member) in active.at(MemberStep::Passed) {
            if !self.overview.index().get(mac).is_some_and(looks_ill) {
                continue;
            }
            let (boot, online) = self.current_boot(mac).await?;
            let Course { release, ref options, .. } = active.course;
            let attempt =
                Attempt { release, baseline: &member.baseline, boots: boot.as_slice(), online };
            if let Some(why) = attempt.relapse(options) {
                let note = Some(format!("after it had passed, {why}"));
                self.save_member(active, mac, Member { step: MemberStep::Failed, note, ..member })
                    .await?;
            }
        }
        Ok(())
    }

    async fn follow_try(&self, mac: Mac, mut member: Member, course: &Course) -> Result<Member> {
        let connected = self.links.connected(mac);
        let all = self.store.run(move |database| boots::of_node(database, mac)).await?;
        let running = all.iter().find(|boot| Some(boot.number) == connected);
        let must_reboot =
            running.is_some_and(|boot| !runs(boot, course.release) && boot.ending.is_none());
        if must_reboot && self.waits_for_jobs(mac, &mut member) {
            return Ok(Member { note: Some("its Slurm jobs must end first".into()), ..member });
        }
        let boots = Vec::from_iter(
            all.into_iter()
                .rev()
                .filter(|boot| boot.number > member.after_boot && boot.plan.is_some()),
        );
        let online = connected.is_some() && connected == boots.last().map(|boot| boot.number);
        let attempt =
            Attempt { release: course.release, baseline: &member.baseline, boots: &boots, online };
        (member.step, member.note) = match attempt.judge(&course.options, unix_ms()) {
            Finding::Passed => (MemberStep::Passed, None),
            Finding::Slow(why) if !member.helped => {
                member.helped =
                    self.links.request_proof(mac, ProofRequest::default()).await.is_some();
                (
                    if self.is_overdue(&member, course) {
                        MemberStep::Failed
                    } else {
                        MemberStep::Trying
                    },
                    Some(why),
                )
            }
            Finding::Slow(why) | Finding::Failed(why) => (MemberStep::Failed, Some(why)),
            Finding::Waiting(why) if self.is_overdue(&member, course) => (
                MemberStep::Failed,
                Some(format!("after {} s, {why}", course.options.timeout_seconds)),
            ),
            Finding::Waiting(why) => {
                if must_reboot {
                    // If it has just gone, a later tick tries again.
                    let _ = self.shut_down(mac, Shutdown::Reboot).await;
                }
                (MemberStep::Trying, Some(why))
            }
        };
        Ok(member)
    }

    async fn begin_wave_or_finish(self: &Arc<Self>, active: &mut Active) -> Result<()> {
        self.refresh_overview().await?;
        let mut awaiting = self.nodes_awaiting(&active.course);
        awaiting.retain(|entry| !active.members.contains_key(&entry.mac));
        let candidate = |entry: &Arc<Entry>| Candidate {
            mac: entry.mac,
            healthy: entry.state == NodeState::Up,
            models: entry
                .gpus
                .iter()
                .filter(|gpu| gpu.passed == Some(true))
                .map(|gpu| gpu.model.clone())
                .collect(),
        };
        let candidates =
            Vec::from_iter(awaiting.iter().filter(|entry| can_take_part(entry)).map(candidate));
        if candidates.is_empty() {
            let may_return = |entry: &Arc<Entry>| {
                entry.state == NodeState::Offline && unix_ms() < self.reconnected_ms()
            };
            let resumed = active.course.started_ms < self.started_ms;
            return if resumed && awaiting.iter().any(may_return) {
                Ok(())
            } else {
                self.finish(active).await
            };
        }
        let passed = active.members.values().filter(|member| member.step == MemberStep::Passed);
        let covered = BTreeSet::from_iter(passed.flat_map(|member| member.models.clone()));
        let number = active.members.values().map(|member| member.wave + 1).max();
        let wave = waves::next(&candidates, number.map(|_| &covered), &active.course.options);
        let starts_blind = number.is_none() && !candidates.iter().any(|node| node.healthy);
        for Candidate { mac, models, .. } in
            candidates.into_iter().filter(|candidate| wave.nodes.contains(&candidate.mac))
        {
            let (Some(boot), true) = self.current_boot(mac).await? else { continue };
            let baseline = Baseline::of(&boot);
            let member = Member {
                wave: number.unwrap_or(1),
                canary: wave.of_canaries,
                step: MemberStep::Trying,
                note: None,
                since_ms: unix_ms(),
                after_boot: boot.number,
                baseline: if starts_blind { baseline.demanding_a_pass() } else { baseline },
                models,
                helped: false,
            };
            self.save_member(active, mac, member).await?;
            self.rollouts.reached().insert(mac, active.course.release);
        }
        let kind = if wave.of_canaries { "canaries" } else { "nodes" };
        self.tell_of_rollout(
            &active.course,
            format!("wave {} reboots {} {kind}", number.unwrap_or(1), wave.nodes.len()),
        );
        Ok(())
    }

    async fn finish(self: &Arc<Self>, active: &mut Active) -> Result<()> {
        if active.members.is_empty() {
            return self.turn_back(active, "no node was left to try it".into()).await;
        }
        let Course { group, release, .. } = active.course.clone();
        self.promote(group.clone(), release).await?;
        self.change_course(
            active,
            RolloutState::Done,
            None,
            format!("release {release} is rolled out to group {group}"),
        )
        .await
    }

    async fn go_back(self: &Arc<Self>, active: &mut Active) -> Result<()> {
        for (mac, member) in active.at(MemberStep::Returning) {
            let member = self.follow_return(mac, member, &active.course).await?;
            self.save_member(active, mac, member).await?;
        }
        let under_way = active.at(MemberStep::Returning).len();
        let left = [MemberStep::Failed, MemberStep::Trying, MemberStep::Passed]
            .map(|step| active.at(step))
            .concat();
        if under_way + left.len() == 0 {
            let (release, lost) = (active.course.release, active.at(MemberStep::Lost).len());
            let rest = if lost > 0 {
                format!(", but {lost} of its nodes did not return")
            } else {
                String::new()
            };
            return self
                .change_course(
                    active,
                    RolloutState::RolledBack,
                    None,
                    format!("release {release} is rolled back{rest}"),
                )
                .await;
        }
        for (mac, member) in
            left.into_iter().take((active.course.options.wave as usize).saturating_sub(under_way))
        {
            let note = member.note.clone().filter(|_| member.step == MemberStep::Failed);
            let member = Member {
                step: MemberStep::Returning,
                since_ms: unix_ms(),
                helped: false,
                note,
                ..member
            };
            self.save_member(active, mac, member).await?;
        }
        Ok(())
    }

    async fn follow_return(
        self: &Arc<Self>,
        mac: Mac,
        mut member: Member,
        course: &Course,
    ) -> Result<Member> {
        let (Some(boot), online) = self.current_boot(mac).await? else {
            return Ok(Member { step: MemberStep::Lost, ..member });
        };
        let state = self.overview.index().get(mac).map(|entry| entry.state);
        let is_silent = matches!(state, Some(NodeState::Stalled | NodeState::Offline))
            && unix_ms() > self.reconnected_ms();
        if online
            && boot.ending.is_none()
            && !runs(&boot, course.release)
            && boot.stage >= Some(Stage::Ready)
        {
            member.step = MemberStep::Returned;
        } else if online
            && boot.ending.is_none()
            && runs(&boot, course.release)
            && self.waits_for_jobs(mac, &mut member)
        {
            return Ok(member);
        } else if self.is_overdue(&member, course) {
            member.step = MemberStep::Lost;
        } else if is_silent && !online && !std::mem::replace(&mut member.helped, true) {
            self.rescue(mac, runs(&boot, course.release));
        } else if runs(&boot, course.release) && boot.ending.is_none() {
            // In mid-boot it takes no order, and a later tick tries again.
            let _ = self.shut_down(mac, Shutdown::Reboot).await;
        }
        Ok(member)
    }
}
