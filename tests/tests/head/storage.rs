//! The storage that a real head gives to each node.

use rigboot_team::node::{TEAM_PATH, TeamSettings};
use rigboot_team::storage::{NodeStorage, ScratchDisk};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::{Site, wait_until};

const SETTINGS: &str = "allow_other_dhcp = true
[[group]]
name = 'row'
scratch_disk = '/dev/disk/by-id/nvme-*'
[[node]]
mac = '02:00:00:00:00:01'
group = 'row'
[[user]]
name = 'ml1'
[[mount]]
share = 'filer:/data'
path = '/data'
";

#[test]
fn each_node_gets_its_groups_storage_and_follows_a_change_without_a_reboot() {
    let site = Site::start_with_filler("storage", SETTINGS);
    let [listed, unknown] = [1, 2].map(|number| {
        let node = SimulatedNode::join(&site, number, &[]);
        let boot = node.begin_boot();
        let head = node.block_on(node.register(&boot, Default::default()));
        move || node.block_on(head.get::<TeamSettings>(TEAM_PATH)).unwrap().storage
    });
    let paths = |storage: NodeStorage| {
        Vec::from_iter(storage.mounts.iter().map(|mount| mount.path.display().to_string()))
    };
    let disk = ScratchDisk { name: "/dev/disk/by-id/nvme-*".into(), cache_percent: 25 };
    assert_eq!((listed().homes, listed().scratch), (true, Some(disk)));
    assert_eq!((unknown().homes, unknown().scratch), (false, None));

    site.configure(&format!("{SETTINGS}[[mount]]\nshare = 'filer:/home'\npath = '/home'"));
    wait_until("the site's own homes replace the head's", || !listed().homes);
    assert_eq!(paths(listed()), ["/data", "/home"]);
    assert_eq!(paths(unknown()), ["/data"]);
}
