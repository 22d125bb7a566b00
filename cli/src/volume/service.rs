//! Creates and removes volumes for listed users.

pub async fn serve(_context: &crate::context::Context) -> anyhow::Result<()> {
    std::future::pending().await
}
