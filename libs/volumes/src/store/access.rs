//! Who may read a volume's files on the head, where users log in.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, fchown};

use rigboot_formats::volume::Description;
use xattr::FileExt;

/// A private volume's file belongs to the head's user, who serves it. An ACL names the volume's
/// owner, who could rewrite a file of their own, and who may share their group with other users.
pub fn set(file: &File, description: &Description, head_uid: Option<u32>) -> io::Result<()> {
    let Some(owner) = description.owner.as_ref().filter(|_| description.owner_only) else {
        return file.set_permissions(Permissions::from_mode(0o444));
    };
    file.set_permissions(Permissions::from_mode(0o400))?;
    fchown(file, head_uid, None)?;
    match file.set_xattr("system.posix_acl_access", &acl_for_reader(owner.uid)) {
        // Nodes can do without it. The owner then cannot run the volume on the head.
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
        outcome => outcome,
    }
}

/// Returns `user::r,user:UID:r,group::-,mask::r,other::-` as in `linux/posix_acl_xattr.h`.
fn acl_for_reader(uid: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    const READ: u16 = 4;
    const NO_ID: u32 = u32::MAX;
    let entries: [(u16, u16, u32); 5] = [
        (0x01, READ, NO_ID),
        (0x02, READ, uid),
        (0x04, 0, NO_ID),
        (0x10, READ, NO_ID),
        (0x20, 0, NO_ID),
    ];
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        bytes.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    bytes
}
