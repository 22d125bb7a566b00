//! `rigboot usage`.

use anyhow::{Result, ensure};
use rigboot_api::{MonthlyUsage, UsageReport, paths};

use crate::context::Context;
use crate::node::spreadsheet::escape_formulas;
use crate::output::{self, table};

#[derive(clap::Args)]
pub struct UsageOptions {
    /// Only this user
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Only this month
    #[arg(short, long, value_name = "YYYY-MM", value_parser = parse_month)]
    month: Option<String>,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

fn parse_month(text: &str) -> Result<String, &'static str> {
    let parse = || {
        let (year, month) = text.trim().split_once('-')?;
        let (year, month) = (year.parse::<u16>().ok()?, month.parse::<u8>().ok()?);
        let is_real = (1970..=9999).contains(&year) && (1..=12).contains(&month);
        is_real.then(|| format!("{year}-{month:02}"))
    };
    parse().ok_or("write a month as in 2027-01")
}

fn cells(row: &MonthlyUsage, decimals: usize) -> [String; 5] {
    let [gpus, cpus] = [row.gpu_hours, row.cpu_hours].map(|hours| format!("{hours:.decimals$}"));
    [row.month.clone(), row.user.clone(), row.jobs.to_string(), gpus, cpus]
}

fn as_csv(rows: &[MonthlyUsage]) -> Result<String> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(["month", "user", "jobs", "gpu_hours", "cpu_hours"])?;
    for row in rows {
        out.write_record(cells(row, 4).map(escape_formulas))?;
    }
    Ok(String::from_utf8(out.into_inner()?)?)
}

pub async fn run(context: &Context, options: UsageOptions) -> Result<()> {
    let UsageOptions { user, month, csv } = options;
    ensure!(!(csv && context.json), "give either --csv or --json");
    let UsageReport { mut usage, warnings } = context.head().await?.get(paths::USAGE).await?;
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    usage.retain(|row| user.as_ref().is_none_or(|user| *user == row.user));
    usage.retain(|row| month.as_ref().is_none_or(|month| *month == row.month));
    if csv {
        return output::print(as_csv(&usage)?.trim_end());
    }
    context.report(&usage, |rows| {
        let titles = ["MONTH", "USER", "JOBS", "GPU-HOURS", "CPU-HOURS"];
        table(titles, rows.iter().map(|row| cells(row, 2)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_may_lack_its_zero_but_must_exist() {
        assert_eq!(parse_month(" 2027-1").as_deref(), Ok("2027-01"));
        for text in ["2027-13", "27-01", "2027", "2027-01-02"] {
            assert!(parse_month(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_users_name_stays_text_in_a_spreadsheet() {
        let (month, user) = ("2027-01".into(), "=a,b".into());
        let row = MonthlyUsage { month, user, jobs: 2, gpu_hours: 1.5, cpu_hours: 3.0 };
        assert!(as_csv(&[row]).unwrap().ends_with("\n2027-01,\"'=a,b\",2,1.5000,3.0000\n"));
    }
}
