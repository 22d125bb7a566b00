//! `rigboot usage`.

#[derive(clap::Args)]
pub struct UsageOptions {}

pub async fn run(_context: &crate::context::Context, _options: UsageOptions) -> anyhow::Result<()> {
    anyhow::bail!("this command is not built yet")
}
