//! What the head keeps about a node from one boot to the next.

use ed25519_dalek::SigningKey;
use rigboot_api::IdentityKind;
use rigboot_formats::Hex;
use ssh_key::private::{Ed25519Keypair, Ed25519PrivateKey};

use super::binding::Binding;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NodeFlags {
    /// The operator has run `rigboot node approve` for the node.
    pub approved: bool,
    /// The node has fetched our iPXE, and that iPXE has not asked what to boot.
    pub ipxe_pending: bool,
    /// This is the kind of the node's stored binding.
    pub identity: IdentityKind,
    /// The node is bound, and runs an image that cannot show what it is bound to.
    pub is_unidentified: bool,
}

impl NodeFlags {
    pub fn with(self, binding: &Binding) -> Self {
        Self { identity: binding.kind(), is_unidentified: binding.is_unidentified(), ..self }
    }
}

impl Default for NodeFlags {
    fn default() -> Self {
        Self {
            approved: false,
            ipxe_pending: false,
            identity: IdentityKind::Unbound,
            is_unidentified: false,
        }
    }
}

/// A random value that is drawn once for each node. The node's machine ID and SSH host key derive
/// from it, so they are the same on every boot.
pub struct NodeSeed(pub Hex<32>);

impl NodeSeed {
    /// Returns the seed of the machine that is running. One that may not be the node gets a stand-in,
    /// which gives nothing of the node's own away.
    pub fn in_use(self, binding: &Binding) -> Self {
        match binding.has_stand_in_key() {
            true => Self(Hex(blake3::derive_key("rigboot stand-in seed", &self.0.0))),
            false => self,
        }
    }

    pub fn machine_id(&self) -> Hex<16> {
        let bytes = blake3::derive_key("rigboot machine id", &self.0.0);
        Hex(std::array::from_fn(|index| bytes[index]))
    }

    pub fn ssh_host_key(&self) -> ssh_key::PrivateKey {
        let seed = blake3::derive_key("rigboot ssh host key", &self.0.0);
        let public = ssh_key::public::Ed25519PublicKey(
            SigningKey::from_bytes(&seed).verifying_key().to_bytes(),
        );
        Ed25519Keypair { public, private: Ed25519PrivateKey::from_bytes(&seed) }.into()
    }
}
