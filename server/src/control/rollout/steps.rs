//! Decides the next step of one member of a rollout. It does no I/O, and is given the time.

use rigboot_api::{MemberStep, RolloutOptions};
use rigboot_formats::wire::Stage;

use super::health::Health;
use crate::model::boot::Boot;
use crate::model::rollout::RolloutMember;
use crate::model::start::HeadStart;

/// What the head must do for a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberAction {
    Reboot,
    ProveAgain,
    /// The node is silent, so only its power can bring it back.
    Rescue {
        on_bad_release: bool,
    },
}

/// The time for which the head was away does not count.
pub fn is_overdue(
    member: &RolloutMember,
    options: &RolloutOptions,
    head_start: HeadStart,
    now_ms: u64,
) -> bool {
    now_ms
        > head_start.count_from(member.since_ms, now_ms) + u64::from(options.timeout_seconds) * 1000
}

/// Moves on a member that is trying the new release. A node `needs_reboot` if it is still running
/// another release, and has not been told to reboot.
pub fn step_forward(
    member: &mut RolloutMember,
    health: Health,
    needs_reboot: bool,
    overdue: bool,
    options: &RolloutOptions,
) -> Option<MemberAction> {
    let (step, note, action) = match health {
        Health::Passed => (MemberStep::Passed, None, None),
        Health::Slow(why) if !member.helped => {
            let step = if overdue { MemberStep::Failed } else { MemberStep::Trying };
            (step, Some(why), Some(MemberAction::ProveAgain))
        }
        Health::Slow(why) | Health::Failed(why) => (MemberStep::Failed, Some(why), None),
        Health::Waiting(why) if overdue => {
            (MemberStep::Failed, Some(format!("after {} s, {why}", options.timeout_seconds)), None)
        }
        Health::Waiting(why) => {
            (MemberStep::Trying, Some(why), needs_reboot.then_some(MemberAction::Reboot))
        }
    };
    member.step = step;
    member.note = note;
    action
}

/// Returns the latest time at which a silent member may have begun its firmware's self-test.
pub fn last_start_ms(member: &RolloutMember, boot: &Boot) -> u64 {
    match boot.shutdown {
        Some(order) => order.at_ms,
        // A running node sends no boot events, so it may have crashed only just now.
        None if boot.stage >= Some(Stage::Ready) => member.since_ms,
        None => boot.updated_ms,
    }
}

/// What the head sees of a member that is returning to its earlier release.
pub struct ReturningNode<'a> {
    pub boot: &'a Boot,
    pub on_bad_release: bool,
    pub online: bool,
    /// The node is stalled or offline, and has had the time to reconnect.
    pub silent: bool,
    pub overdue: bool,
}

/// Moves on a member that is returning to its earlier release.
pub fn step_back(member: &mut RolloutMember, node: &ReturningNode<'_>) -> Option<MemberAction> {
    let has_no_order = node.boot.shutdown.is_none();
    if node.online && has_no_order && !node.on_bad_release && node.boot.stage >= Some(Stage::Ready)
    {
        member.step = MemberStep::Returned;
        None
    } else if node.overdue {
        member.step = MemberStep::Lost;
        None
    } else if node.silent && !node.online && !member.helped {
        member.helped = true;
        Some(MemberAction::Rescue { on_bad_release: node.on_bad_release })
    } else {
        (node.on_bad_release && has_no_order).then_some(MemberAction::Reboot)
    }
}

#[cfg(test)]
mod tests {
    use MemberAction::{ProveAgain, Reboot, Rescue};
    use MemberStep::{Failed, Lost, Passed, Returned, Returning, Trying};

    use super::*;
    use crate::booter::samples;
    use crate::model::boot::{Shutdown, ShutdownOrder};

    fn member(step: MemberStep) -> RolloutMember {
        RolloutMember {
            wave: 1,
            canary: false,
            step,
            note: None,
            since_ms: 1000,
            after_boot: 1,
            baseline: Default::default(),
            models: Default::default(),
            helped: false,
        }
    }

    #[test]
    fn the_timeout_starts_again_when_the_head_does() {
        let options = RolloutOptions { timeout_seconds: 10, ..RolloutOptions::default() };
        let overdue =
            |at_ms, now_ms| is_overdue(&member(Trying), &options, HeadStart::at(at_ms), now_ms);
        assert!(!overdue(0, 11_000) && overdue(0, 11_001));
        assert!(!overdue(50_000, 60_000) && overdue(50_000, 60_001));
    }

    #[test]
    fn a_trying_member_is_rebooted_waited_for_or_judged() {
        let why = || "why".to_owned();
        for (health, needs_reboot, overdue, expected) in [
            (Health::Waiting(why()), true, false, (Trying, Some("why"), Some(Reboot))),
            (Health::Waiting(why()), false, false, (Trying, Some("why"), None)),
            (Health::Waiting(why()), true, true, (Failed, Some("after 1200 s, why"), None)),
            (Health::Failed(why()), false, false, (Failed, Some("why"), None)),
            (Health::Passed, false, true, (Passed, None, None)),
        ] {
            let mut member = member(Trying);
            let options = RolloutOptions::default();
            let action = step_forward(&mut member, health, needs_reboot, overdue, &options);
            assert_eq!((member.step, member.note.as_deref(), action), expected);
        }
    }

    #[test]
    fn a_slow_member_gets_one_more_proof_and_then_fails() {
        let judge = |mut member| {
            let slow = Health::Slow("slow".into());
            let action = step_forward(&mut member, slow, false, false, &RolloutOptions::default());
            (member.step, action)
        };
        assert_eq!(judge(member(Trying)), (Trying, Some(ProveAgain)));
        assert_eq!(judge(RolloutMember { helped: true, ..member(Trying) }), (Failed, None));
    }

    #[test]
    fn a_returning_member_is_rebooted_once_rescued_once_and_lost_in_the_end() {
        let running = samples::boot(Stage::Proved);
        let order = ShutdownOrder { how: Shutdown::Reboot, at_ms: 0 };
        let told = Boot { shutdown: Some(order), ..running.clone() };
        let mut member = member(Returning);
        let mut step = |node: ReturningNode<'_>| (step_back(&mut member, &node), member.step);
        let bad = |boot| ReturningNode {
            boot,
            on_bad_release: true,
            online: true,
            silent: false,
            overdue: false,
        };
        let silent = || ReturningNode { online: false, silent: true, ..bad(&told) };
        assert_eq!(step(bad(&running)), (Some(Reboot), Returning));
        assert_eq!(step(bad(&told)), (None, Returning));
        assert_eq!(step(silent()), (Some(Rescue { on_bad_release: true }), Returning));
        assert_eq!(step(silent()), (None, Returning));
        assert_eq!(step(ReturningNode { overdue: true, ..silent() }), (None, Lost));
    }

    #[test]
    fn a_member_has_returned_only_when_it_is_ready_on_another_release() {
        for (stage, expected) in [(Stage::Plugins, Returning), (Stage::Ready, Returned)] {
            let boot = &samples::boot(stage);
            let node = ReturningNode {
                boot,
                on_bad_release: false,
                online: true,
                silent: false,
                overdue: false,
            };
            let mut member = member(Returning);
            assert_eq!((step_back(&mut member, &node), member.step), (None, expected));
        }
    }
}
