//! The head against third-party programs that have to be downloaded.

use rigboot_formats::command::output_of;
use rigboot_lab::Process;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::node::SimulatedNode;
use rigboot_tests::routers::{RELAYED, start_relay};
use rigboot_tests::{HEAD_ADDRESS, Site, assert_contains, debian, project_file, wait_for_text};

const RANGE: &str = "range = '10.77.1.0-10.77.99.0'";

#[test]
fn perfdhcps_clients_all_get_leases() {
    let site = Site::start_with_filler("perfdhcp", RANGE);
    let line = format!("perfdhcp -4 -l eth0 -R 200 --scenario avalanche {HEAD_ADDRESS}");
    let report = output_of(&mut debian::tool(&site.client_host(), &line)).unwrap();
    assert_contains(&report, "to provision 200 clients");
}

#[test]
fn dhclient_gets_a_lease() {
    let site = Site::start_with_filler("dhclient", RANGE);
    let host = site.neighbour("02:00:00:00:00:09".parse().unwrap());
    let mut dhclient =
        debian::tool(&host, "dhclient -d -1 -sf /bin/true -lf /dev/null --no-pid eth0");
    let dhclient = Process::start(&mut dhclient, &site.data.path("dhclient.log")).unwrap();
    wait_for_text("bound to 10.77.1.", || dhclient.log());
}

#[test]
fn a_client_behind_iscs_relay_gets_the_relays_subnet() {
    let site = Site::start_with_filler("relay", RELAYED);
    let (rack, _relay) = start_relay(&site);
    let client = SimulatedNode::join_on(&site, &rack, 1, &["0x3c:505845436c69656e74"]);
    assert_eq!(client.lease_option("ip"), Some("10.78.0.10"));
    assert_eq!(client.lease_option("siaddr"), Some(HEAD_ADDRESS));
    assert_eq!(client.lease_option("vendor"), None, "only a proxy may call itself PXEClient");
}

#[test]
fn promtool_accepts_the_metrics_and_the_example_configuration() {
    let site =
        Site::start_with_filler("promtool", &format!("allow_other_dhcp = true\n{QUICK_PROOFS}"));
    let _rig = Rig::degraded_with_awkward_texts(&site);
    let token = site.data.new_token(&["prometheus"]);
    let curl = "curl --silent --show-error --fail --noproxy *";
    let fetch = format!("{curl} --oauth2-bearer {token} http://127.0.0.1:8473/api/v1/metrics");
    site.data.write("metrics.txt", site.network.run(&fetch).unwrap());
    site.data.write("rigboot-token", token);
    // The package is only unpacked, since installing it would start a server.
    site.data.shell(&format!(
        "apt-get download promtool || apt-get download prometheus
        dpkg-deb --fsys-tarfile prom*.deb | tar -x ./usr/bin/promtool
        cp {:?}/* .
        usr/bin/promtool check metrics <metrics.txt
        usr/bin/promtool check config prometheus.yml",
        project_file("examples/prometheus")
    ));
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn prometheus_scrapes_over_tls_with_the_example_configuration() {
    let api = format!("allow_other_dhcp = true\n[api]\nlisten = '{HEAD_ADDRESS}:8473'");
    let site = Site::start_with_filler("prometheus-tls", &api);
    site.data.write("rigboot-token", site.data.new_token(&["prometheus"]));
    site.data.write("rigboot.pem", site.data.rigboot(&["certificate"]));
    site.data.shell(&format!(
        "apt-get download prometheus
        dpkg-deb --fsys-tarfile prometheus*.deb | tar -x ./usr/bin/prometheus
        cp {:?}/* .
        sed -i s/head.example.org/{HEAD_ADDRESS}/ remote.yml
        echo 'global: {{ scrape_interval: 1s }}' >>remote.yml",
        project_file("examples/prometheus")
    ));
    let host = site.client_host();
    let mut prometheus = host.command(site.data.path("usr/bin/prometheus"));
    prometheus.current_dir(&site.data.0);
    prometheus.args(["--config.file=remote.yml", "--storage.tsdb.path=samples"]);
    let _prometheus = Process::start(&mut prometheus, &site.data.path("prometheus.log")).unwrap();
    let targets = "curl --silent --noproxy * http://127.0.0.1:9090/api/v1/targets";
    wait_for_text(r#""health":"up""#, || host.run(targets).unwrap_or_default());
}
