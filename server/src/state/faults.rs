//! What is wrong with the head itself. The log, the webhook, the metrics, the dashboard and every
//! command show these faults.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rigboot_api::EventKind;
use tracing::{info, warn};

use super::event_log::EventLog;
use crate::clock::unix_ms;
use crate::model::event::NewEvent;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    DiskLow,
    DiskFull,
    /// The head does not serve one of its networks.
    Interface,
    /// The head cannot listen on `api.listen`.
    ApiPort,
    /// The configuration in force has faults.
    Configuration,
    /// The keys or the database on the disk are missing or damaged.
    DamagedState,
    DamagedRelease,
    DamagedVolume,
}

impl FaultKind {
    pub const ALL: [Self; 8] = [
        Self::DiskLow,
        Self::DiskFull,
        Self::Interface,
        Self::ApiPort,
        Self::Configuration,
        Self::DamagedState,
        Self::DamagedRelease,
        Self::DamagedVolume,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::DiskLow => "disk_low",
            Self::DiskFull => "disk_full",
            Self::Interface => "interface",
            Self::ApiPort => "api_port",
            Self::Configuration => "configuration",
            Self::DamagedState => "damaged_state",
            Self::DamagedRelease => "damaged_release",
            Self::DamagedVolume => "damaged_volume",
        }
    }
}

pub struct HeadFaults {
    events: Arc<EventLog>,
    messages: Mutex<BTreeMap<FaultKind, String>>,
}

impl HeadFaults {
    pub fn new(events: Arc<EventLog>) -> Self {
        Self { events, messages: Mutex::default() }
    }

    /// A fault is announced as it begins and as it ends, and not when only its message changes.
    pub fn set(&self, kind: FaultKind, message: Option<String>) {
        let mut messages = self.messages.lock();
        match (messages.remove(&kind), &message) {
            (None, Some(message)) => self.alert(kind.name(), message.clone()),
            (Some(before), None) => {
                let detail = format!("this is over: {before}");
                info!("{detail}");
                self.log(kind.name(), detail, false);
            }
            _ => {}
        }
        messages.extend(message.map(|message| (kind, message)));
    }

    pub fn alert(&self, what: &str, detail: String) {
        warn!("{detail}");
        self.log(what, detail, true);
    }

    fn log(&self, what: &str, detail: String, failure: bool) {
        let event =
            NewEvent { kind: EventKind::Alert, mac: None, what: what.into(), detail, failure };
        self.events.add(event, unix_ms());
    }

    pub fn has(&self, kind: FaultKind) -> bool {
        self.messages.lock().contains_key(&kind)
    }

    pub fn is_disk_full(&self) -> bool {
        self.has(FaultKind::DiskFull)
    }

    pub fn messages(&self) -> Vec<String> {
        self.messages.lock().values().cloned().collect()
    }
}
