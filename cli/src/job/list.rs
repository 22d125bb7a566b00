//! `rigboot job list`.

#[derive(clap::Args)]
pub struct ListOptions {}

pub async fn run(_context: &crate::context::Context, _options: ListOptions) -> anyhow::Result<()> {
    anyhow::bail!("this command is not built yet")
}
