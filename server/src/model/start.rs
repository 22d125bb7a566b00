//! What the time of the head's own start means for judging silent nodes.

use rigboot_formats::wire::HEARTBEAT;

#[derive(Clone, Copy)]
pub struct HeadStart {
    pub at_ms: u64,
}

impl HeadStart {
    /// By this time every running node has noticed that the head is back, and has reconnected.
    pub fn reconnected_ms(self) -> u64 {
        self.at_ms + 4 * HEARTBEAT.as_millis() as u64
    }

    /// Says whether a node without a link may only be slow to reconnect.
    pub fn nodes_are_reconnecting(self, now_ms: u64) -> bool {
        now_ms < self.reconnected_ms()
    }
}
