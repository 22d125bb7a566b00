//! What is known of one GPU card. It outlasts boots, and follows the card from slot to slot.

use rigboot_api::BurnInReport;
use rigboot_proofs::round::Judgement;
use serde::{Deserialize, Serialize};

use super::tuning::TuningState;

const DAY_MS: u64 = 86_400_000;
/// A card is quarantined when it makes its node reboot for this many times.
const REBOOTS_TO_QUARANTINE: usize = 3;
/// A serious fault counts for this long.
const SERIOUS_FAULT_COUNTS_MS: u64 = 30 * DAY_MS;
/// A fault that is not the card's own counts for this long, which is enough to end a reboot loop.
const OTHER_FAULT_COUNTS_MS: u64 = DAY_MS;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    /// The model is written as `VENDOR:DEVICE`.
    pub model: String,
    /// The size picks the card's settings, also while its driver does not give it.
    pub memory_bytes: Option<u64>,
    /// This round was wrong, and fails the card until a burn-in passes or the operator clears it.
    pub wrong: Option<Judgement>,
    /// The card last passed a proof under this release.
    pub passed_release: Option<u32>,
    /// The card was wrong under this release and has never passed under it, so the release may be at
    /// fault. A burn-in settles that.
    pub suspect_release: Option<u32>,
    /// This says why the card is quarantined.
    pub quarantined: Option<String>,
    /// Each reboot that the card has caused counts until its time here.
    pub reboots_count_until_ms: Vec<u64>,
    /// The card's link has had this many lanes in its present slot.
    pub widest_link: Option<u32>,
    pub tuning: TuningState,
    pub burn_in: Option<BurnInReport>,
}

impl Card {
    pub fn note_wrong(&mut self, round: Judgement, release: u32) {
        self.wrong = Some(round);
        self.suspect_release = Some(release).filter(|_| self.passed_release != Some(release));
    }

    /// Returns whether the card has left the release that may have made it wrong.
    pub fn deserves_retest(&self, release: u32) -> bool {
        self.wrong.is_some() && self.suspect_release.is_some_and(|suspect| suspect != release)
    }
}

/// A card in one of a node's slots.
#[derive(Clone)]
pub struct SeatedCard {
    pub number: i64,
    pub address: String,
    pub uuid: Option<String>,
    /// A card that has vanished keeps its slot until another takes it.
    pub present: bool,
    pub card: Card,
    /// These lines go into the card's history when the card is stored.
    pub news: Vec<String>,
}

impl SeatedCard {
    /// Counts a reboot that this card's fault causes, and quarantines the card at the third.
    pub fn count_reboot(&mut self, fault: &str, is_serious: bool, now_ms: u64) {
        let reboots = &mut self.card.reboots_count_until_ms;
        // A reboot that would count for longer than any can is from before the clock was set back.
        let longest_ms = SERIOUS_FAULT_COUNTS_MS.max(OTHER_FAULT_COUNTS_MS);
        reboots.retain(|until_ms| (now_ms + 1..=now_ms + longest_ms).contains(until_ms));
        reboots.push(
            now_ms + if is_serious { SERIOUS_FAULT_COUNTS_MS } else { OTHER_FAULT_COUNTS_MS },
        );
        let count = reboots.len();
        self.news.push(format!("its node is rebooted, {count} of {REBOOTS_TO_QUARANTINE} times"));
        if count >= REBOOTS_TO_QUARANTINE {
            self.card.quarantined =
                Some(format!("{count} faults needed a reboot; the last: {fault}"));
            self.news.push("it is quarantined".into());
        }
    }

    /// Forgets all that counts against the card.
    pub fn clear(&mut self) {
        self.card.wrong = None;
        self.card.quarantined = None;
        self.card.reboots_count_until_ms.clear();
    }
}

#[cfg(test)]
mod tests {
    use rigboot_proofs::round::Verdict;
    use rigboot_proofs::sizing::Workload;

    use super::*;

    /// Each reboot is its day, and whether its fault was serious.
    fn is_quarantined_after(reboots: &[(u64, bool)]) -> bool {
        let mut seated = SeatedCard {
            number: 1,
            address: String::new(),
            uuid: None,
            present: true,
            card: Card::default(),
            news: Vec::new(),
        };
        for &(day, is_serious) in reboots {
            seated.count_reboot("Xid 79", is_serious, day * DAY_MS);
        }
        seated.card.quarantined.is_some()
    }

    #[test]
    fn a_wrong_card_is_retested_only_after_leaving_a_release_under_which_it_never_passed() {
        let retests = |passed_release| {
            let mut card = Card { passed_release, ..Card::default() };
            card.note_wrong(Judgement::failure(Verdict::Wrong, "", Workload::product(None)), 2);
            [1, 2, 3].map(|release| card.deserves_retest(release))
        };
        assert_eq!([None, Some(1)].map(retests), [[true, false, true]; 2]);
        assert_eq!(retests(Some(2)), [false; 3]);
    }

    #[test]
    fn three_serious_faults_in_a_month_or_any_three_in_a_day_quarantine_a_card() {
        assert!(!is_quarantined_after(&[(0, true), (1, true)]));
        assert!(is_quarantined_after(&[(0, true), (1, true), (29, true)]));
        assert!(!is_quarantined_after(&[(0, true), (1, true), (30, true)]));
        assert!(is_quarantined_after(&[(5, false), (5, false), (5, false)]));
        assert!(!is_quarantined_after(&[(5, false), (6, false), (7, false)]));
    }
}
