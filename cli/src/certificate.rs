//! `rigboot certificate`.

use anyhow::Result;
use rigboot_api::{Certificate, paths};

use crate::context::Context;

pub async fn print(context: &Context) -> Result<()> {
    let certificate: Certificate = context.head().await?.get(paths::CERTIFICATE).await?;
    context.report(&certificate, |certificate| certificate.pem.trim_end().into())?;
    eprintln!("its SHA-256 fingerprint is {}", certificate.sha256);
    Ok(())
}
