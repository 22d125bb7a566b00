//! Brings a release to a group, wave by wave, for as long as the proofs allow.
//!
//! The group's pointer moves only at the end. Until then the members alone boot the new release, so
//! going back needs no more than their reboot.

mod driver;
mod gate;
mod waves;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
pub use driver::{can_take_part, drive};
use gate::Baseline;
use rigboot_formats::{Mac, Name};
use serde::{Deserialize, Serialize};

use crate::api::types::{EventKind, MemberStep, NewRollout, RolloutOptions, RolloutState};
use crate::overview::Entry;
use crate::store::boots::BootNumber;
use crate::store::feed::{self, News};
use crate::store::{self, Store};
use crate::{Head, unix_ms};

#[derive(Clone, Serialize, Deserialize)]
pub struct Course {
    pub release: u32,
    pub group: Name,
    pub options: RolloutOptions,
    pub state: RolloutState,
    pub cause: Option<String>,
    pub started_ms: u64,
    pub ended_ms: Option<u64>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub wave: u32,
    pub canary: bool,
    pub step: MemberStep,
    /// What it waits for, or why it failed.
    pub note: Option<String>,
    since_ms: u64,
    /// The boot that it was in when its turn came.
    after_boot: BootNumber,
    baseline: Baseline,
    models: BTreeSet<String>,
    /// It has had its second proof, or on the way back its power switched.
    helped: bool,
}

struct Active {
    number: u32,
    course: Course,
    members: BTreeMap<Mac, Member>,
}

pub struct Rollouts {
    /// Whoever changes a rollout, or a pointer, holds this.
    active: tokio::sync::Mutex<Option<Active>>,
    /// The release of each node that a running rollout has reached.
    reached: Mutex<HashMap<Mac, u32>>,
}

impl Rollouts {
    pub async fn load(store: &Store) -> Result<Self> {
        let read = store.run(|database| {
            let unfinished = store::rollouts::all(database)?
                .into_iter()
                .find(|(_, course)| course.ended_ms.is_none());
            unfinished
                .map(|(number, course)| {
                    Ok(Active {
                        number,
                        course,
                        members: store::rollouts::members(database, number)?,
                    })
                })
                .transpose()
        });
        let active: Option<Active> = read.await?;
        let running = active.iter().filter(|active| active.course.state == RolloutState::Running);
        let reached = running
            .flat_map(|active| active.members.keys().map(|mac| (*mac, active.course.release)));
        Ok(Self { reached: Mutex::new(reached.collect()), active: active.into() })
    }

    fn reached(&self) -> MutexGuard<'_, HashMap<Mac, u32>> {
        self.reached.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn release_for(&self, mac: Mac) -> Option<u32> {
        self.reached().get(&mac).copied()
    }

    /// No rollout starts while the guard is held.
    pub async fn require_none(&self) -> Result<impl Send> {
        let active = self.active.lock().await;
        require_none(active.as_ref())?;
        Ok(active)
    }
}

fn require_none(active: Option<&Active>) -> Result<()> {
    match active.map(|active| &active.course) {
        None => Ok(()),
        Some(Course { state: RolloutState::Running, release, .. }) => {
            bail!("release {release} is being rolled out; wait, or run `rigboot release abort`")
        }
        Some(Course { release, .. }) => {
            bail!("release {release} is being rolled back; see `rigboot release status`")
        }
    }
}

impl Head {
    /// The nodes that would change with the group's pointer, in the order of their names.
    pub fn nodes_awaiting(&self, course: &Course) -> Vec<Arc<Entry>> {
        let (catalog, mut entries) = (self.releases.catalog(), self.overview.entries());
        let follows = |group: &Name| {
            *group == course.group
                || (course.group == Name::default() && !catalog.pointers.contains_key(group))
        };
        entries.retain(|entry| follows(&entry.group) && entry.release != Some(course.release));
        entries
    }

    pub async fn start_rollout(self: &Arc<Self>, request: NewRollout) -> Result<u32> {
        let NewRollout { release, group, options } = request;
        options.check()?;
        self.require_group(&group)?;
        let mut active = self.rollouts.active.lock().await;
        require_none(active.as_ref())?;
        let catalog = self.releases.catalog();
        catalog.get(release)?;
        ensure!(
            catalog.current_for(&group).is_none_or(|(current, _)| current.number != release),
            "release {release} is promoted already, so there is nothing to go back to; run `rigboot release rollback` first"
        );
        let course = Course {
            release,
            group,
            options,
            state: RolloutState::Running,
            cause: None,
            started_ms: unix_ms(),
            ended_ms: None,
        };
        self.refresh_overview().await?;
        ensure!(
            self.nodes_awaiting(&course).iter().any(|entry| can_take_part(entry)),
            "no node of group {} is up on another release, so none can try this one; for next boots, run `rigboot release promote`",
            course.group
        );
        let stored = course.clone();
        let number =
            self.store.run(move |database| store::rollouts::insert(database, &stored)).await?;
        self.tell_of_rollout(
            &course,
            format!("release {release} is being rolled out to group {}", course.group),
        );
        *active = Some(Active { number, course, members: BTreeMap::new() });
        Ok(number)
    }

    pub async fn abort_rollout(&self, number: u32) -> Result<()> {
        let mut active = self.rollouts.active.lock().await;
        let running = active.as_mut().filter(|active| {
            active.number == number && active.course.state == RolloutState::Running
        });
        self.turn_back(
            running.context("that rollout is not running")?,
            "the operator aborted it".into(),
        )
        .await
    }

    async fn turn_back(&self, active: &mut Active, cause: String) -> Result<()> {
        let detail = format!("release {} is being rolled back: {cause}", active.course.release);
        self.change_course(active, RolloutState::RollingBack, Some(cause), detail).await
    }

    /// No state but the first has members on the new release by the rollout's say.
    async fn change_course(
        &self,
        active: &mut Active,
        state: RolloutState,
        cause: Option<String>,
        detail: String,
    ) -> Result<()> {
        let ended_ms = (state != RolloutState::RollingBack).then(unix_ms);
        let course = Course {
            state,
            ended_ms,
            cause: cause.or(active.course.cause.clone()),
            ..active.course.clone()
        };
        let (number, stored) = (active.number, course.clone());
        self.store.run(move |database| store::rollouts::update(database, number, &stored)).await?;
        active.course = course;
        std::mem::take(&mut *self.rollouts.reached())
            .into_keys()
            .for_each(|mac| self.overview.touch(mac));
        self.tell_of_rollout(&active.course, detail);
        Ok(())
    }

    fn tell_of_rollout(&self, course: &Course, detail: String) {
        tracing::info!("{detail}");
        let (what, failure) = (course.state.name(), course.state == RolloutState::RollingBack);
        drop(self.store.run(move |database| {
            feed::add(
                database,
                &News { kind: EventKind::Rollout, mac: None, what, detail: &detail, failure },
                unix_ms(),
            )
        }));
    }
}
