//! The record of a UID or a GID that the head has given out.

use rigboot_team::accounts::AccountName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IssuedId {
    pub id: u32,
    pub name: AccountName,
    /// A user has a GID too. The ID of a Unix group has none.
    pub user_gid: Option<u32>,
}
