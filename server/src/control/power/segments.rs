//! Which parts of the network the head can hear. Behind a dead switch every node is silent, and
//! all of them may still be at work.

use std::collections::HashMap;
use std::fmt;

use ipnet::Ipv4Net;

/// A subnet, or the part of it that hangs on one switch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Segment {
    pub subnet: Ipv4Net,
    pub switch: Option<String>,
}

impl fmt::Display for Segment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "subnet {}", self.subnet)?;
        self.switch.iter().try_for_each(|switch| write!(out, " at switch {switch}"))
    }
}

/// The segments in which some agent is connected, and since when that has been so.
#[derive(Default)]
pub struct HeardSegments(HashMap<Segment, u64>);

impl HeardSegments {
    /// Takes the segments of all nodes that are online now.
    pub fn update(&mut self, online: impl IntoIterator<Item = Segment>, now_ms: u64) {
        let before = std::mem::take(&mut self.0);
        for segment in online {
            for heard in [Segment { subnet: segment.subnet, switch: None }, segment] {
                let since_ms = before.get(&heard).copied().unwrap_or(now_ms);
                self.0.insert(heard, since_ms);
            }
        }
    }

    pub fn since_ms(&self, segment: &Segment) -> Option<u64> {
        self.0.get(segment).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_vouches_for_its_subnet_and_its_own_switch_while_it_is_online() {
        let segment = |subnet: u8, switch: Option<&str>| Segment {
            subnet: format!("10.0.{subnet}.0/24").parse().unwrap(),
            switch: switch.map(String::from),
        };
        let asked =
            [segment(1, None), segment(1, Some("a")), segment(1, Some("b")), segment(2, None)];
        let mut heard = HeardSegments::default();
        let mut after = |online: &[Segment], now_ms| {
            heard.update(online.to_vec(), now_ms);
            asked.each_ref().map(|segment| heard.since_ms(segment))
        };
        assert_eq!(after(&asked[1..2], 10), [Some(10), Some(10), None, None]);
        assert_eq!(after(&asked[2..3], 20), [Some(10), None, Some(20), None]);
        assert_eq!(after(&[], 30), [None; 4]);
        assert_eq!(after(&asked[..1], 40), [Some(40), None, None, None]);
    }
}
