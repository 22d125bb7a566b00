//! Says in words what a node is bound to.

use rigboot_api::IdentityKind;

use crate::booter::BootInputs;
use crate::booter::decision::wanted_release;
use crate::booter::entitlement::is_due_anything_private;
use crate::model::binding::Binding;

pub fn describe(inputs: &BootInputs, binding: &Binding) -> String {
    let what = match binding.kind() {
        IdentityKind::Tpm => "its TPM's endorsement key",
        IdentityKind::Serials => "its serial numbers",
        IdentityKind::Mac => "its MAC, which a neighbour can forge",
        IdentityKind::Nothing => {
            return "none, since it has shown no TPM and no usable serial numbers".into();
        }
        IdentityKind::Unbound => {
            return "not bound yet, since it has booted no image that can show one".into();
        }
    };
    let port = if binding.includes_port() { ", and its switch port" } else { "" };
    let when = if inputs.is_known() { "" } else { ", once it is listed or approved" };
    format!("bound to {what}{port}{when}")
}

/// A node with nothing to show is at fault only if it misses something for that.
pub fn warning(inputs: &BootInputs) -> Option<String> {
    let misses_something = inputs.lacks_identity()
        && inputs.is_known()
        && wanted_release(inputs).is_ok_and(|own| is_due_anything_private(inputs, &own.contents));
    misses_something.then(|| {
        let name = inputs.name();
        if inputs.flags.is_unidentified {
            return format!(
                "it gets no secrets, since its image is too old to show its identity; boot it from a newer image, or trust its MAC until then with `rigboot node approve {name}`"
            );
        }
        format!(
            "it gets no secrets, since it has shown no TPM and no usable serial numbers; to trust its MAC, run `rigboot node approve --by-mac {name}`"
        )
    })
}
