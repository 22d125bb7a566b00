//! Checks a result that differs from run to run, against as many trusted samples as it takes.
//!
//! A result that lies outside its samples is rejected, which only costs a further run. Its node is
//! blamed only after a retest, in which all of the node's fresh runs lie outside as well.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use rigboot_formats::Name;
use rigboot_spool::runs::Files;

use super::audits::{Audit, Sample};
use super::comparison::counterpart;
use super::inspection::{ResultFault, last_line};
use super::{Controller, JobFailure, RunVariation};
use crate::arrays::Rows;
use crate::compare::statistics::{
    Distances, RETEST_COUNTS, Retest, SAMPLE_COUNTS, root_mean_square,
};
use crate::executor::{Executor, NodeClass, NodeSelector};
use crate::spec::Output;

/// A run with the result's own seed reproduces it if it comes within this share of the spread.
const REPRODUCED: f64 = 0.01;
/// A result that lies this many spreads away casts doubt on its node, even if the retest clears it.
const FAR_OUT: f64 = 10.0;

/// The distance of two runs by one measure: one of an output's two, or the user's command.
#[derive(Clone)]
struct Reading {
    distance: f64,
    is_within_fixed_limit: bool,
    /// Why the distance is infinite.
    fault: Option<String>,
}

impl Reading {
    fn infinite(fault: String) -> Self {
        Self { distance: f64::INFINITY, is_within_fixed_limit: false, fault: Some(fault) }
    }
}

/// How the result stands by one measure.
#[derive(Clone, Default)]
struct Standing {
    distances: Distances,
    has_passed: bool,
    fault: Option<String>,
}

const READINGS_PER_OUTPUT: usize = 2;

impl<E: Executor> Controller<'_, E> {
    /// Returns the machine that took the samples, and the verdict.
    pub(super) async fn calibrate(
        &self,
        audit: &Audit<'_>,
    ) -> Result<(Name, Result<(), ResultFault>)> {
        let node = &audit.result.node;
        let coefficient = self.spec.comparison().coefficient();
        let mut samples: Vec<Sample> = Vec::new();
        let mut standings = Vec::new();
        let mut has_failed_retest = None;
        for count in SAMPLE_COUNTS {
            for sample in self.draw_samples(audit, count - samples.len()).await? {
                self.add_sample(audit, &mut standings, &samples, &sample).await?;
                samples.push(sample);
            }
            for standing in &mut standings {
                standing.has_passed |= !standing.distances.result_is_outlier(coefficient);
            }
            if standings.iter().all(|standing| standing.has_passed) {
                return Ok((samples[0].checker.clone(), Ok(())));
            }
            // A node's results take turns from here on, so that one retest serves for them all.
            if has_failed_retest.is_none() {
                let turn =
                    Arc::clone(self.failed_retests.borrow_mut().entry(node.clone()).or_default());
                has_failed_retest = Some(turn.lock_owned().await);
            }
            if has_failed_retest.as_deref() == Some(&true)
                || self.journal.borrow().caught.contains_key(node)
            {
                let cause = "it lies outside the samples, as others of its node's results do";
                return Ok((
                    samples[0].checker.clone(),
                    Err(ResultFault::Inconclusive(cause.into())),
                ));
            }
        }
        let checker = samples[0].checker.clone();
        self.pass_what_is_reproduced(audit, &mut standings).await?;
        let Some(measure) = standings.iter().position(|standing| !standing.has_passed) else {
            return Ok((checker, Ok(())));
        };
        let Standing { distances, fault, .. } = &standings[measure];
        let outputs = self.outputs_behind(audit, measure);
        let cause = fault.clone().unwrap_or_else(|| {
            let what = outputs.first().filter(|_| self.spec.comparison().run.is_none());
            format!(
                "{} is {:.3e} away, where the farthest of {} trusted samples is {:.3e}",
                what.map_or("it", |output| output.name.as_str()),
                distances.of_result(),
                samples.len(),
                distances.spread()
            )
        });
        let fault = if self.fails_retest(audit, measure, &samples[..SAMPLE_COUNTS[0]]).await? {
            has_failed_retest.iter_mut().for_each(|has_failed| **has_failed = true);
            let mismatch =
                self.mismatch(&outputs, &audit.result.files, audit.rows, &samples[0].files)?;
            self.fault_for(mismatch, format!("{cause}, and so are all its runs in a retest"))
        } else if distances.of_result() > FAR_OUT * distances.spread() {
            ResultFault::Doubtful(cause)
        } else {
            ResultFault::Unlucky(cause)
        };
        Ok((checker, Err(fault)))
    }

    async fn draw_samples(&self, audit: &Audit<'_>, count: usize) -> Result<Vec<Sample>> {
        let variation = RunVariation { resampled: true, ..audit.variation.clone() };
        try_join_all((0..count).map(|_| self.recompute(audit, &variation))).await
    }

    async fn add_sample(
        &self,
        audit: &Audit<'_>,
        standings: &mut Vec<Standing>,
        earlier_samples: &[Sample],
        sample: &Sample,
    ) -> Result<()> {
        let to_result = self.measure(audit, None, audit.rows, &sample.files).await?;
        let mut to_earlier = Vec::new();
        for earlier in earlier_samples {
            to_earlier
                .push(self.measure(audit, Some(&earlier.files), audit.rows, &sample.files).await?);
        }
        if let Some(fault) = to_earlier.iter().flatten().find_map(|reading| reading.fault.as_ref())
        {
            let cause = format!(
                "two trusted samples of subtask {} have no distance: {fault}",
                audit.subtask
            );
            bail!(JobFailure { cause, log: String::new() });
        }
        standings.resize(to_result.len(), Standing::default());
        for (measure, (standing, reading)) in standings.iter_mut().zip(to_result).enumerate() {
            let between = to_earlier.iter().map(|readings| readings[measure].distance);
            standing.distances.add_sample(reading.distance, between.collect());
            standing.has_passed |= reading.is_within_fixed_limit;
            standing.fault = standing.fault.take().or(reading.fault);
        }
        Ok(())
    }

    /// If the seed decides the result, every honest node would return the same outlier. So the
    /// result is computed once more as its node was told to compute it.
    async fn pass_what_is_reproduced(
        &self,
        audit: &Audit<'_>,
        standings: &mut [Standing],
    ) -> Result<()> {
        let is_part = matches!(audit.rows, Rows::Part { .. });
        let variation = if is_part { RunVariation::default() } else { audit.variation.clone() };
        let again = self.recompute(audit, &variation).await?;
        let readings = self.measure(audit, None, Rows::All, &again.files).await?;
        for (standing, reading) in standings.iter_mut().zip(readings) {
            standing.has_passed |= reading.is_within_fixed_limit
                || reading.distance < REPRODUCED * standing.distances.spread();
        }
        Ok(())
    }

    /// Every run in a retest is fresh, so the luck that led to the retest has no part in it.
    async fn fails_retest(
        &self,
        audit: &Audit<'_>,
        measure: usize,
        reference: &[Sample],
    ) -> Result<bool> {
        let distance_of = async |files: &Files| {
            let mut distances = Vec::new();
            for sample in reference {
                let reading = self
                    .measure(audit, Some(files), audit.rows, &sample.files)
                    .await?
                    .swap_remove(measure);
                distances.push(if reading.is_within_fixed_limit { 0.0 } else { reading.distance });
            }
            anyhow::Ok(root_mean_square(&distances))
        };
        let variation = RunVariation { resampled: true, ..audit.variation.clone() };
        let selector =
            NodeSelector { class: NodeClass::Only(audit.result.node.clone()), avoid: [].into() };
        let mut retest = Retest::default();
        for count in RETEST_COUNTS {
            let missing = count - retest.node.len();
            let runs =
                (0..missing).map(|_| self.run(audit.subtask, &variation, Some(&selector), false));
            let (runs, samples) =
                tokio::try_join!(try_join_all(runs), self.draw_samples(audit, missing))?;
            for (run, sample) in runs.into_iter().zip(samples) {
                // A node that is gone or that crashes has shown nothing.
                let Some(run) = run.filter(|run| run.result.exit.failure.is_none()) else {
                    return Ok(false);
                };
                retest.node.push(distance_of(&run.result.files).await?);
                retest.trusted.push(distance_of(&sample.files).await?);
            }
            if !retest.node_is_apart(self.spec.comparison().coefficient()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn outputs_behind(&self, audit: &Audit<'_>, measure: usize) -> Vec<Output> {
        let mut compared = audit.outputs.iter().filter(|output| output.is_compared()).cloned();
        match self.spec.comparison().run {
            Some(_) => compared.collect(),
            None => Vec::from_iter(compared.nth(measure / READINGS_PER_OUTPUT)),
        }
    }

    /// Returns a reading for each measure, from a further run to a sample. Without a further run,
    /// it measures from the result.
    async fn measure(
        &self,
        audit: &Audit<'_>,
        further: Option<&Files>,
        rows: Rows,
        sample: &Files,
    ) -> Result<Vec<Reading>> {
        let settings = self.spec.comparison();
        let result = &audit.result.files;
        if let Some(command) = &settings.run {
            // Two runs of one part are both whole, as far as the command can know.
            let (one, rows) = further.map_or((result, rows), |files| (files, Rows::All));
            let (exit, _) = self.run_comparison(command, audit.subtask, one, rows, sample).await?;
            if let Some(failure) = &exit.failure {
                return Ok(vec![Reading::infinite(format!("the comparison: {failure}"))]);
            }
            let number = last_line(&exit).trim().parse::<f64>().ok();
            let Some(distance) = number.filter(|number| *number >= 0.0) else {
                let cause = "to calibrate, the comparison must print a distance last".into();
                bail!(JobFailure { cause, log: exit.log });
            };
            return Ok(vec![Reading {
                distance,
                is_within_fixed_limit: distance == 0.0,
                fault: None,
            }]);
        }
        let mut readings = Vec::new();
        for output in audit.outputs.iter().filter(|output| output.is_compared()) {
            let (whole, sample) = (self.read(output, result)?, self.read(output, sample)?);
            let further = further.map(|files| self.read(output, files)).transpose()?;
            let difference = whole.and_then(|whole| {
                let one = match further {
                    Some(further) => counterpart(&further?, &whole, rows),
                    None => whole.cut(rows),
                };
                let difference = settings.difference(&one, &counterpart(&sample?, &whole, rows));
                difference.map_err(|how| format!("{} {how}", output.name))
            });
            let pair: [Reading; READINGS_PER_OUTPUT] = match difference {
                Ok(difference) => {
                    let is_within_fixed_limit = settings.judge(difference).is_ok();
                    [difference.typical, difference.distance].map(|distance| Reading {
                        distance,
                        is_within_fixed_limit,
                        fault: None,
                    })
                }
                Err(fault) => std::array::from_fn(|_| Reading::infinite(fault.clone())),
            };
            readings.extend(pair);
        }
        Ok(readings)
    }
}
