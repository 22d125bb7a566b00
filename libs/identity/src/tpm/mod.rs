//! Credential activation, by which a TPM 2.0 proves that it holds its endorsement key.
//!
//! The head encrypts a secret to the key, and only the TPM that has the key can decrypt it. Part 1
//! of the TCG's TPM 2.0 Library specifies this under "Credential Protection".
//!
//! The exchange takes five commands, which are written out here. The usual library, tpm2-tss, would
//! bring OpenSSL into the init.

mod credential;
mod device;
mod marshal;

pub use credential::make_credential;
pub use device::Tpm;
