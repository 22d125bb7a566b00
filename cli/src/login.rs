//! `rigboot login`.

use anyhow::Result;
use rigboot_spool::Spool;

use crate::context::Context;
use crate::volume;

/// The users need the volume service wherever they log in.
pub async fn serve(context: &Context, port: u16) -> Result<()> {
    let slurm_settings = Spool::in_data_dir(&context.data).slurm_settings();
    tokio::select! {
        biased;
        ended = rigboot_services::login::serve(&context.data, port, &slurm_settings) => ended,
        ended = volume::service::serve(context) => ended,
    }
}
