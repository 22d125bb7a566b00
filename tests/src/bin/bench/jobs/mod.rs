//! What each policy catches and costs, beside theory, and the overhead beside a bare `sbatch`.

mod calibration;
mod overhead;
mod policies;
mod render;

use crate::table::Table;

/// `cases` chooses among them; none means all.
pub fn run(cases: Vec<String>) -> Table {
    let mut table = Table::default();
    for (name, measure) in [
        ("policies", policies::measure as fn(&mut Table)),
        ("calibration", calibration::measure),
        ("render", render::measure),
        ("overhead", overhead::measure),
    ] {
        if cases.is_empty() || cases.iter().any(|case| case == name) {
            measure(&mut table);
        }
    }
    table
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}
