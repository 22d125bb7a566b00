//! Thins out the kernel's lines about corrected PCIe errors. A bad riser causes thousands a second,
//! which would use up the node's share of the log.

use std::time::{Duration, Instant};

/// This many of the lines are kept in each period, which is enough to name the devices.
const LINES_KEPT: u64 = 20;
const PERIOD: Duration = Duration::from_secs(600);
/// Older kernels say "Corrected".
const FIRST_LINES: [&str; 4] = [
    "Correctable error message received",
    "Corrected error received",
    "severity=Correctable",
    "severity=Corrected",
];
/// Lines such as these follow an error of any severity.
const DETAILS: [&str; 11] = [
    "error status/mask=",
    "Error of this Agent",
    "found no error details",
    "] RxErr",
    "] BadTLP",
    "] BadDLLP",
    "] Rollover",
    "] Timeout",
    "] NonFatalErr",
    "] CorrIntErr",
    "] HeaderOF",
];

#[derive(Default)]
pub struct CorrectedErrors {
    is_within_one: bool,
    period_start: Option<Instant>,
    lines: u64,
}

pub enum Verdict {
    Keep,
    /// Say that such lines are left out from here on.
    Announce,
    Drop,
}

impl CorrectedErrors {
    pub fn judge(&mut self, line: &str, now: Instant) -> Verdict {
        let has_any = |texts: &[&str]| texts.iter().any(|text| line.contains(text));
        if line.contains("PCIe Bus Error") || line.contains("AER: ") && line.contains(" received") {
            self.is_within_one = has_any(&FIRST_LINES);
        }
        if !self.is_within_one || !(has_any(&FIRST_LINES) || has_any(&DETAILS)) {
            return Verdict::Keep;
        }
        if self.period_start.is_none_or(|start| now - start >= PERIOD) {
            (self.period_start, self.lines) = (Some(now), 0);
        }
        self.lines += 1;
        match self.lines.saturating_sub(LINES_KEPT) {
            0 => Verdict::Keep,
            1 => Verdict::Announce,
            _ => Verdict::Drop,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORRECTED: [&str; 4] = [
        "pcieport 0000:00:1c.0: AER: Multiple Correctable error message received from 0000:03:00.0",
        "amdgpu 0000:03:00.0: PCIe Bus Error: severity=Correctable, type=Physical Layer, (Receiver ID)",
        "amdgpu 0000:03:00.0:   device [1002:67df] error status/mask=00000001/00002000",
        "amdgpu 0000:03:00.0:    [ 0] RxErr                  (First)",
    ];
    const USEFUL: [&str; 4] = [
        "amdgpu 0000:03:00.0: ring gfx timeout",
        "pcieport 0000:00:1c.0: AER: Uncorrectable (Fatal) error message received from 0000:03:00.0",
        "amdgpu 0000:03:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer",
        "amdgpu 0000:03:00.0:   device [1002:67df] error status/mask=00004000/00000000",
    ];

    #[test]
    fn a_flood_is_cut_short_and_every_other_line_stays() {
        let mut errors = CorrectedErrors::default();
        let start = Instant::now();
        let mut kept = |lines: &[&str], now| {
            lines.iter().filter(|line| matches!(errors.judge(line, now), Verdict::Keep)).count()
        };
        assert_eq!(kept(&CORRECTED.repeat(1000), start), 20);
        assert_eq!(kept(&USEFUL, start), 4);
        assert_eq!(kept(&CORRECTED, start), 0);
        assert_eq!(kept(&CORRECTED, start + PERIOD), 4);
    }
}
