//! Lets programs on the head resolve the nodes' names.

use std::convert::Infallible;

use rigboot_formats::DataDir;

pub async fn follow(_data: &DataDir) -> Infallible {
    std::future::pending().await
}

pub async fn serve(_data: &DataDir) -> anyhow::Result<()> {
    anyhow::bail!("this service is not built yet")
}
