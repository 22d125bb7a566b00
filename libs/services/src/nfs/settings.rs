//! Writes `ganesha.conf`.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::exports::Home;
use super::jail::{EXPORTS, STATE};

/// The server walks its list for each request, so neighbouring addresses are merged.
fn client_block(clients: &BTreeSet<Ipv4Addr>) -> String {
    let networks = Ipv4Net::aggregate(&Vec::from_iter(clients.iter().copied().map(Ipv4Net::from)));
    let line = |some: &[Ipv4Net]| {
        format!("Clients = {};\n", Vec::from_iter(some.iter().map(Ipv4Net::to_string)).join(", "))
    };
    match String::from_iter(networks.chunks(100).map(line)) {
        lines if lines.is_empty() => lines,
        lines => format!("CLIENT {{ Access_Type = RW; Protocols = 4;\n{lines}}}"),
    }
}

pub fn text(homes: &[Home], clients: &BTreeSet<Ipv4Addr>) -> String {
    // Each export has its own copy. Ganesha 4 takes no list among the defaults, and with ganesha 6.5
    // a client that is removed from such a list comes back at a later reload.
    let clients = client_block(clients);
    let export = |Home { number, user, folder }: &Home| {
        format!(
            r#"EXPORT {{ Export_Id = {number}; Path = "{EXPORTS}{}"; Pseudo = "/home/{user}";
    FSAL {{ Name = VFS; }} {clients} }}
"#,
            folder.display()
        )
    };
    format!(
        r#"# `rigboot nfs` writes this file.
NFS_CORE_PARAM {{
    Protocols = 4; Enable_UDP = false; Enable_RQUOTA = false; RPC_Max_Connections = 10000;
    # Without NLM, the grace period ends as soon as all earlier clients are back.
    Enable_NLM = false;
    Allow_Set_Io_Flusher_Fail = true;
}}
NFSv4 {{
    RecoveryRoot = "{STATE}"; Only_Numeric_Owners = true; UseGetpwnam = true;
    # Nodes reclaim their open files only from the same server, and a container's name may change.
    Server_Scope = "rigboot"; Server_Owner = "rigboot";
}}
NFS_KRB5 {{ Active_krb5 = false; }}
# Users change their files on the head too, so the server must cache nothing.
MDCACHE {{ Dir_Chunk = 0; }}
EXPORT_DEFAULTS {{
    Attr_Expiration_Time = 0;
    Access_Type = None; Protocols = 4; Transports = TCP; SecType = sys;
    PrivilegedPort = true; Squash = root_squash; Anonymous_uid = 65534; Anonymous_gid = 65534;
}}
# Without this entry, any machine could mount the folder above the homes, and would find it empty.
EXPORT {{ Export_Id = 0; Path = "/"; Pseudo = "/"; Protocols = 4; Filesystem_id = 152.152;
    FSAL {{ Name = PSEUDO; }} {clients} }}
{}"#,
        String::from_iter(homes.iter().map(export))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_covers_no_address_beside_the_clients() {
        let clients = [1, 2, 3, 5].map(|last| Ipv4Addr::new(10, 0, 0, last));
        let block = client_block(&clients.into());
        assert!(block.contains("Clients = 10.0.0.1/32, 10.0.0.2/31, 10.0.0.5/32;"), "{block}");
        assert_eq!(client_block(&BTreeSet::new()), "");
    }
}
