//! Gives the node the users' accounts, and ends the processes of users who are no longer listed.

use anyhow::Result;
use rigboot_team::accounts::Accounts;
use rigboot_team::node::set_problem;
use rigboot_team::userdb;

pub async fn apply(accounts: Accounts) -> Result<()> {
    // A lookup may wait for an LDAP server.
    let install = move || (userdb::install(&accounts), userdb::end_orphaned_processes(&accounts));
    let (installed, ended) = tokio::task::spawn_blocking(install).await?;
    let problem = match &installed {
        Ok(installed) => installed.clashes.first().map(|clash| format!("it lacks a user: {clash}")),
        Err(error) => Some(format!("it lacks the users: {error:#}")),
    };
    set_problem("users", problem.as_deref())?;
    installed.and(ended)
}
