//! A Coinboot site moves over, and its plugins boot beside one of Rigboot's own.

use std::fs;

use rigboot_lab::{Boot, MachineSpec, Network};
use rigboot_tests::{Checks, Data, Site, assert_contains, test_data};

const NATIVE: &str = r#"enable = ['native']
run = 'useradd --system --groups video native && install -d -o native -g native /var/lib/native'
[[files]]
path = '/etc/systemd/system/native.service'
text = """
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'mkdir /run/rigboot/not-ready && echo warming up >/run/rigboot/not-ready/native'
[Install]
WantedBy=multi-user.target"""
"#;

#[test]
fn a_coinboot_site_imports_twice_and_boots_with_its_variables_and_plugins() {
    let mut site = Site::new(Data::new("coinboot"), "");
    let elsewhere = Data::empty("coinboot-site");
    let data = &site.data;
    fs::remove_file(data.layout().settings_file()).unwrap();
    let root = data.blob_path(&data.manifest("images/default")["root"]);
    elsewhere.shell(&format!(
        "ROOT={} bash {}",
        root.display(),
        test_data("coinboot/make-site.sh")
    ));
    let state = "find . -path ./cache -prune -o -type f -printf '%p %m ' -exec cksum {} ';' -o -print | sort";
    let old = elsewhere.path("old").display().to_string();
    let untouched = elsewhere.shell(state);

    let report = data.rigboot(&["import", "coinboot", &old]);
    let (carried, left) = report.split_once("NOT carried over").unwrap();
    let mut checks = Checks::default();
    checks.run("the report names what was carried over", || {
        for line in [
            "plugin eth-miner, for every node",
            "plugin site-tweaks, for every node",
            "tftp-max=4096: not needed",
            "mtu = 9000",
            "tweaks.tar.gz: root replaces the owner 1000:1000 on 1 of its files",
            "the recipe for plugin needy",
        ] {
            assert_contains(carried, line);
        }
    });
    let causes = [
        "broken.yaml:2: not a Coinboot recipe",
        "is for kernel 5.11.0-46-generic, and the image has 6.",
        "lack: libancient.so.1; add them and import it again, or build it from its recipe (its recipe is config/coinboot/plugins/src/tools/needy.yaml)",
        "would replace Debian's own libraries: /usr/lib/x86_64-linux-gnu/libc.so.6",
        "cut.tar.gz: ",
        "tweaks.tar.gz: these of its files: /etc/hosts",
        "it conflicts with plugin amdgpu-polaris: they differ on /usr/lib/firmware/amdgpu/polaris10_mc.bin",
    ];
    checks.run("the report names all that was left, and why", || {
        for cause in causes {
            assert_contains(left, cause);
        }
        assert_eq!(left.trim().lines().count(), causes.len(), "{left}");
    });

    checks.run("a second import changes nothing", || {
        let imported = data.shell(state);
        assert_eq!(data.rigboot(&["import", "coinboot", &old]), report);
        assert_eq!(data.shell(state), imported);
    });
    let needy = data.json(&["plugin", "build", &format!("{old}/plugins/src/tools/needy.yaml")]);
    assert_eq!(needy["version"], "21.50");
    checks.run("the old site is untouched", || assert_eq!(elsewhere.shell(state), untouched));

    data.shell("echo EDITED=1 >>config/env/coinboot-miner.sh");
    assert_contains(
        &data.rigboot(&["import", "coinboot", &old]),
        "coinboot-miner.sh exists and differs",
    );
    let timings = format!("{old}/server/plugins/coinboot_timings_1_20210101.1200.tar.gz");
    data.rigboot(&["plugin", "import", &timings, "--depends", "amdgpu-polaris"]);
    data.build_plugin("native", NATIVE);
    site.start_head_as(&mut site.command(&["serve", "--interface", Network::BRIDGE]));
    let guest = site.power_on(&MachineSpec::new(1, Boot::Bios));
    let node = site.wait_for_node(&guest, |node| node["problem"].is_string());
    assert_eq!([&node["stage"], &node["problem"]], ["plugins", "native: warming up"]);
    checks.run("the node has the old site's settings and plugins", || {
        site.run_in(&guest, &fs::read_to_string(test_data("coinboot/check.sh")).unwrap())
    });
    site.run_in(&guest, "printenv EDITED && rm /run/rigboot/not-ready/native");
    site.wait_for_node(&guest, |node| node["stage"] == "proved" && node["problem"].is_null());
}
