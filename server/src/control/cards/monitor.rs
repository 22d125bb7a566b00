//! The head's end of the exchange with one node's GPU monitor.

use rigboot_formats::gpu_monitor::{MAX_FAULTS, MonitorReport, Orders};
use rigboot_formats::text::printable;

use crate::model::hardware::MAX_GPUS;

const MAX_DETAIL_CHARS: usize = 200;

#[derive(Default)]
pub struct MonitorLink {
    /// This is `None` while the monitor is not connected.
    pub report: Option<MonitorReport>,
    sent: Option<Orders>,
    serial: u32,
}

/// Keeps one bounded entry for each card.
fn sanitise(mut report: MonitorReport) -> MonitorReport {
    let bound = |text: &mut String| *text = printable(text, MAX_DETAIL_CHARS);
    report.cards.truncate(MAX_GPUS);
    report.cards.shrink_to_fit();
    report.cards.iter_mut().for_each(|card| bound(&mut card.address));
    report.cards.sort_by(|a, b| a.address.cmp(&b.address));
    report.cards.dedup_by(|a, b| a.address == b.address);
    report.site_check.iter_mut().for_each(bound);
    for card in &mut report.cards {
        let is_plain =
            |uuid: &str| uuid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        card.uuid.take_if(|uuid| !(1..=64).contains(&uuid.len()) || !is_plain(uuid));
        card.refused.iter_mut().for_each(bound);
        card.faults.sort_by_key(|fault| std::cmp::Reverse(fault.severity));
        card.faults.truncate(MAX_FAULTS);
        card.faults.shrink_to_fit();
        for fault in &mut card.faults {
            fault.kind = printable(&fault.kind, 40);
            bound(&mut fault.detail);
        }
    }
    report
}

impl MonitorLink {
    /// A line that is no report is ignored, since a newer monitor may have more to say.
    pub fn receive(&mut self, line: &str) {
        let Ok(report) = serde_json::from_str::<MonitorReport>(line) else { return };
        // A monitor that has started anew has replaced the one that got the orders.
        let was_confirmed = self.report.as_ref().is_some_and(|last| last.carried_out.is_some());
        self.sent.take_if(|_| was_confirmed && report.carried_out.is_none());
        self.report = Some(sanitise(report));
    }

    pub fn disconnect(&mut self) {
        self.report = None;
        self.sent = None;
    }

    /// Returns the orders to send, unless the monitor has them already or is not connected.
    pub fn order(&mut self, wanted: Orders) -> Option<&Orders> {
        let wanted = Orders { serial: self.serial, ..wanted };
        if self.report.is_none() || self.sent.as_ref() == Some(&wanted) {
            return None;
        }
        self.serial = self.serial.wrapping_add(1);
        Some(self.sent.insert(Orders { serial: self.serial, ..wanted }))
    }

    /// Returns the last orders, if the monitor has dealt with them.
    pub fn confirmed(&self) -> Option<&Orders> {
        let carried_out = self.report.as_ref()?.carried_out;
        self.sent.as_ref().filter(|sent| Some(sent.serial) == carried_out)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn orders_go_out_once_for_each_change_and_again_to_a_new_monitor() {
        let mut link = MonitorLink::default();
        let closing = || Orders { closed: ["a".into()].into(), ..Orders::default() };
        assert_eq!(link.order(closing()), None);
        link.receive("{}");
        assert_eq!(link.order(closing()).unwrap().serial, 1);
        link.receive("{}");
        assert!(link.order(closing()).is_none() && link.confirmed().is_none());
        link.receive(r#"{"carried_out": 1}"#);
        assert!(link.confirmed().is_some());
        link.receive("{}");
        assert_eq!(link.order(closing()).unwrap().serial, 2);
        assert_eq!(link.order(Orders::default()).unwrap().serial, 3);
    }

    #[test]
    fn a_report_is_bounded_and_keeps_the_worst_faults() {
        let fault =
            |severity| json!({"kind": "k", "severity": severity, "detail": "\u{1b}".repeat(999)});
        let faults = [vec![fault("note"); 99], vec![fault("serious")]].concat();
        let card = json!({"address": "a", "uuid": "<b>", "faults": faults});
        let mut link = MonitorLink::default();
        let line = json!({"cards": [card, card]}).to_string();
        link.receive(&line);
        let [card] = &link.report.unwrap().cards[..] else { panic!() };
        assert_eq!((&card.uuid, card.faults.len()), (&None, MAX_FAULTS));
        assert_eq!(json!(card.faults[0].severity), "serious");
        assert!(card.faults[0].detail.len() < 2000 && !card.faults[0].detail.contains('\u{1b}'));
    }
}
