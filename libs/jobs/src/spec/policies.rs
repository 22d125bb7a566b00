//! The `[verify]` and `[compare]` tables.

use anyhow::{Result, ensure};
use rigboot_formats::text::TextFile;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::values::{Amount, Argv, Count, Pattern, choose};
use super::{Output, Spec};
use crate::arrays::OutputFormat;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verify {
    pub simple: Option<Simple>,
    pub command: Option<Verifier>,
    spot: Option<Spanned<Spot>>,
    redundant: Option<Spanned<Redundant>>,
    sequential: Option<Spanned<Sequential>>,
    pub trusted: Option<Trusted>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Simple {
    pub log: Option<Pattern>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verifier {
    pub run: Argv,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spot {
    #[serde(default)]
    pub when: When,
    pub parts: Option<Count<1, 100_000>>,
    #[serde(default)]
    pub on: Checker,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redundant {
    copies: Option<Count<2, 9>>,
    pub overlap: Option<Count<1, 1_000_000_000>>,
}

impl Redundant {
    pub fn copies(&self) -> usize {
        self.copies.map_or(2, |copies| copies.0 as usize)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sequential {
    pub steps: Count<1, 1000>,
    pub dump: String,
    pub max_bytes: Option<Count<1, 4_000_000_000>>,
    pub replays: Option<Count<1, 1000>>,
    #[serde(default)]
    pub when: When,
    #[serde(default)]
    pub on: Checker,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trusted {
    pub reputation: Option<Share>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Share(pub f64);

impl TryFrom<f64> for Share {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        (number > 0.0 && number <= 1.0)
            .then_some(Self(number))
            .ok_or("this must be over 0, and at most 1")
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub enum When {
    #[default]
    Every,
    /// Only the first result that each node returns in this job is checked.
    First,
    Sometimes(f64),
}

impl TryFrom<Value> for When {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let when = match value.as_str() {
            Some(text) => choose(text, &[("every", Self::Every), ("first", Self::First)]).ok(),
            None => value.try_into().ok().map(|Share(share)| Self::Sometimes(share)),
        };
        when.ok_or(r#"write "every", "first", or a probability such as 0.1"#)
    }
}

/// The machine that recomputes a result.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Checker {
    #[default]
    Submitter,
    Trusted,
}

impl TryFrom<String> for Checker {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        choose(&text, &[("submitter", Self::Submitter), ("trusted", Self::Trusted)])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Method {
    #[default]
    Exact,
    Tolerance,
    Psnr,
    Command,
}

impl TryFrom<String> for Method {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        use Method::{Command, Exact, Psnr, Tolerance};
        choose(
            &text,
            &[("exact", Exact), ("tolerance", Tolerance), ("psnr", Psnr), ("command", Command)],
        )
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Compare {
    #[serde(default)]
    pub by: Method,
    pub absolute: Option<Amount>,
    pub relative: Option<Amount>,
    pub min_db: Option<Amount>,
    pub run: Option<Argv>,
    #[serde(default)]
    pub calibrate: bool,
    coefficient: Option<Amount>,
}

impl Compare {
    pub const EXACT: Self = Self {
        by: Method::Exact,
        absolute: None,
        relative: None,
        min_db: None,
        run: None,
        calibrate: false,
        coefficient: None,
    };
    /// As a ratio, this lies halfway between the distance of an honest result, which is 1, and that
    /// of a result with a quarter of the samples, which is 1.58.
    pub const USUAL_COEFFICIENT: f64 = 1.25;

    pub fn coefficient(&self) -> f64 {
        self.coefficient.map_or(Self::USUAL_COEFFICIENT, |coefficient| coefficient.0)
    }

    fn fault(&self) -> Option<&'static str> {
        let has_tolerance = self.absolute.or(self.relative).is_some();
        let faults = [
            (
                has_tolerance && self.by != Method::Tolerance,
                r#"a tolerance needs by = "tolerance""#,
            ),
            (self.min_db.is_some() && self.by != Method::Psnr, r#"min_db needs by = "psnr""#),
            (
                self.run.is_some() != (self.by == Method::Command),
                r#"`run` and by = "command" go together"#,
            ),
            (self.calibrate && self.by == Method::Exact, "calibrating needs a distance; set `by`"),
            (self.coefficient.is_some() && !self.calibrate, "a coefficient needs calibrate = true"),
            (
                self.coefficient() <= 1.0,
                "a coefficient of 1 or less rejects half of all honest results",
            ),
            (
                self.by == Method::Tolerance && !has_tolerance && !self.calibrate,
                "set `absolute`, `relative` or `calibrate`",
            ),
            (
                self.by == Method::Psnr && self.min_db.is_none() && !self.calibrate,
                "set `min_db` or `calibrate`",
            ),
        ];
        faults.into_iter().find_map(|(holds, fault)| holds.then_some(fault))
    }
}

impl Verify {
    pub fn spot(&self) -> Option<&Spot> {
        self.spot.as_ref().map(Spanned::get_ref)
    }

    pub fn redundant(&self) -> Option<&Redundant> {
        self.redundant.as_ref().map(Spanned::get_ref)
    }

    pub fn sequential(&self) -> Option<&Sequential> {
        self.sequential.as_ref().map(Spanned::get_ref)
    }

    pub fn has_audits(&self) -> bool {
        self.spot.is_some() || self.sequential.is_some()
    }

    pub fn needs_a_trusted_checker(&self) -> bool {
        let checkers = [self.spot().map(|spot| spot.on), self.sequential().map(|policy| policy.on)];
        checkers.contains(&Some(Checker::Trusted))
    }

    pub fn names(&self) -> Vec<String> {
        let policies = [
            ("simple", true),
            ("command", self.command.is_some()),
            ("spot", self.spot.is_some()),
            ("redundant", self.redundant.is_some()),
            ("sequential", self.sequential.is_some()),
            ("trusted", self.trusted.is_some()),
        ];
        policies.into_iter().filter(|(_, used)| *used).map(|(name, _)| name.into()).collect()
    }
}

impl Spec {
    /// Results that are random by nature never agree in a file that has no distance.
    fn fault_of_calibration(&self) -> Option<&'static str> {
        let Compare { by, calibrate, .. } = *self.comparison();
        if calibrate
            && self.outputs().any(|output| output.pattern.is_some() && output.is_compared())
        {
            return Some(
                "calibrating needs named files; give folders and patterns compare = false",
            );
        }
        let has_distance = |output: &Output| match output.format() {
            OutputFormat::Png => true,
            OutputFormat::Npy | OutputFormat::Safetensors => by == Method::Tolerance,
            OutputFormat::Bytes | OutputFormat::Text | OutputFormat::Json => false,
        };
        let measures = |output: Output| output.is_compared() && has_distance(&output);
        // A replay of any step but the last is judged by its dump alone.
        let is_measured = self.delivered().into_iter().any(measures)
            && (self.steps() < 2 || self.dump(1).is_some_and(measures));
        (calibrate && by != Method::Command && !is_measured).then_some(
            r#"this method finds no distance to calibrate in these files; use "tolerance" for npy and safetensors, "psnr" for png, and "command" for the rest"#,
        )
    }

    pub(super) fn check_policies(&self, file: &TextFile) -> Result<()> {
        let Verify { spot, redundant, sequential, .. } = &self.verify;
        let recomputes = spot.is_some() || redundant.is_some() || sequential.is_some();
        let spans = spot.iter().map(Spanned::span).chain(redundant.iter().map(Spanned::span));
        if let Some(span) = spans.chain(sequential.iter().map(Spanned::span)).next()
            && self.resources.node_count() > 1
        {
            let fault = "this policy cannot tell which of a subtask's nodes went wrong; with resources.nodes, check with [verify.command]";
            return Err(file.error_at(span.start, fault));
        }
        if let Some(compare) = &self.compare {
            let idle =
                (!recomputes).then_some("nothing is recomputed; add spot, redundant or sequential");
            if let Some(fault) = compare.get_ref().fault().or(idle).or(self.fault_of_calibration())
            {
                return Err(file.error_at(compare.span().start, fault));
            }
        }
        if let Some(policy) = sequential {
            let fault = |message| file.error_at(policy.span().start, message);
            ensure!(
                policy.get_ref().dump.contains("{step}") && self.dump(self.steps()).is_some(),
                fault(r#"name the dumps as in "state-{step}.npy""#)
            );
            let replays = policy.get_ref().replays.map_or(1, |replays| replays.0);
            ensure!(replays <= self.steps(), fault("there are more replays than steps"));
        }
        if let Some(policy) = redundant {
            let fault = |message| file.error_at(policy.span().start, message);
            ensure!(
                !self.comparison().calibrate,
                fault("calibrating takes trusted samples, which copies are not; use spot instead")
            );
            ensure!(
                policy.get_ref().overlap.is_none() || policy.get_ref().copies() == 2,
                fault("an overlap stands for two copies; remove `copies`")
            );
        }
        let first =
            spot.iter().map(Spanned::span).chain(redundant.iter().map(Spanned::span)).next();
        match first.filter(|_| !self.delivered().iter().any(|output| output.is_compared())) {
            Some(span) => Err(file
                .error_at(span.start, "every output has compare = false, so this checks nothing")),
            None => Ok(()),
        }
    }
}
