//! Users and their storage. The head decides both, and its services and the nodes carry that out.

pub mod accounts;
pub mod audit;
mod directory;
pub mod node;
pub mod storage;
pub mod userdb;

pub use directory::ServiceDirectory;
