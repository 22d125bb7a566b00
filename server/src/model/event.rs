//! An event on its way into the event log.

use rigboot_api::EventKind;
use rigboot_formats::Mac;

pub struct NewEvent {
    pub kind: EventKind,
    pub mac: Option<Mac>,
    pub what: String,
    pub detail: String,
    pub failure: bool,
}
