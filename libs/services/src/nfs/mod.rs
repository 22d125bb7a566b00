//! `rigboot nfs`.

pub async fn serve(_data: &rigboot_formats::DataDir) -> anyhow::Result<()> {
    anyhow::bail!("this service is not built yet")
}
