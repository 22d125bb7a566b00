//! `rigboot check` and `rigboot doctor`.

use anyhow::{Result, ensure};
use rigboot_server::config::{Config, ConfigSource, Overrides};
use rigboot_server::doctor::{self, Diagnosis, Grade};
use rigboot_server::faults_of_config;

use crate::context::Context;
use crate::output::columns;

fn check_configuration(
    context: &Context,
    overrides: Overrides,
) -> (Vec<Diagnosis>, Option<Config>) {
    let loaded = ConfigSource::new(&context.data, overrides)
        .load()
        .and_then(|config| config.require_interface().map(|()| config));
    let config = match loaded {
        Ok(config) => config,
        Err(error) => return (vec![Diagnosis::of(Err(error), Grade::Fault)], None),
    };
    let good = |text| Diagnosis { grade: Grade::Good, text };
    let mut findings =
        Vec::from_iter(config.networks.iter().map(|network| good(network.to_string())));
    findings.push(good(format!("{} nodes are listed", config.nodes.listed().count())));
    findings.extend(config.private_sources().iter().map(|(path, mode)| {
        good(format!(
            "{} is private (mode {mode:04o}), and goes only where secrets go",
            path.display()
        ))
    }));
    findings.extend(config.link_sources().iter().map(|(path, target)| {
        good(format!("{} goes to the nodes as a link to {target}", path.display()))
    }));
    let mut warnings = config.findings.warnings.clone();
    let faults = faults_of_config(&context.data, &config).unwrap_or_else(|error| {
        warnings.push(format!("the groups are not checked against the database: {error:#}"));
        config.findings.faults.clone()
    });
    findings.extend(warnings.into_iter().map(|text| Diagnosis { grade: Grade::Warning, text }));
    findings.extend(faults.into_iter().map(|text| Diagnosis { grade: Grade::Fault, text }));
    findings.extend(doctor::certificate(&context.data, &config));
    (findings, Some(config))
}

pub fn check(context: &Context, overrides: Overrides, can_start: bool) -> Result<()> {
    let (mut findings, config) = check_configuration(context, overrides);
    if can_start && config.is_some() {
        let faults = findings.iter_mut().filter(|finding| finding.grade == Grade::Fault);
        faults.for_each(|fault| fault.grade = Grade::Warning);
    }
    report_findings(context, &findings)
}

pub async fn doctor(context: &Context, overrides: Overrides) -> Result<()> {
    let (mut findings, config) = check_configuration(context, overrides);
    if let Some(config) = config {
        findings
            .extend(doctor::examine(&context.data, &config, context.head().await.is_ok()).await);
    }
    findings.extend(doctor::stored_state(&context.data));
    let tools = rigboot_image_builder::check_tools().await;
    findings.extend(tools.into_iter().map(|outcome| Diagnosis::of(outcome, Grade::Warning)));
    report_findings(context, &findings)
}

fn report_findings(context: &Context, findings: &Vec<Diagnosis>) -> Result<()> {
    let row = |finding: &Diagnosis| {
        let grade = match finding.grade {
            Grade::Good => "ok",
            Grade::Warning => "warning",
            Grade::Fault => "FAULT",
        };
        [grade.into(), finding.text.clone()]
    };
    context.report(findings, |findings| columns("", findings.iter().map(row)))?;
    ensure!(findings.iter().all(|finding| finding.grade != Grade::Fault), "mend the faults above");
    Ok(())
}
