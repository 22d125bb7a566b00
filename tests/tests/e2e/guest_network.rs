//! Names, time, routes and the MTU on a real node.

use std::net::TcpListener;

use rigboot_lab::{Boot, Machine, MachineSpec, Network, Process};
use rigboot_tests::routers::{add_outside, start_resolver, start_router};
use rigboot_tests::{Checks, Data, Site, program, wait_for_text};

use crate::guest_storage;

/// These lines go into the head's own `[[network]]`.
const NETWORK: &str = "domain = 'hall.example'\nsearch = ['example.org']\nmtu = 1400
    routes = ['10.9.0.0/16 via 10.77.0.7']";
/// Only the head knows this node's name.
const SPARE: &str = "[[node]]\nmac = '02:00:00:00:00:09'\nname = 'spare'\naddress = '10.77.0.9'";

const OWN_NAME: &str = r#"
    address=$(ip -4 -json route get 10.77.0.1 | grep -oP '"prefsrc":"\K[^"]+')
    [ "$(getent ahosts "$(hostname)" | cut -d ' ' -f 1 | sort -u)" = "$address" ]
    [ "$(hostname --fqdn)" = "$(hostname).hall.example" ]"#;

/// The line in `/etc/hosts` is made to look as it would after a change of address.
const NEW_ADDRESS: &str = r#"
    sed -i '/# this node$/s/^[^ ]*/192.0.2.99/' /etc/hosts
    grep 192.0.2.99 /etc/hosts
    networkctl renew "$(ip -4 route get 10.77.0.1 | grep -oP 'dev \K\S+')"
    timeout 100 sh -c 'while grep -q 192.0.2.99 /etc/hosts; do sleep 1; done'"#;

const OTHER_NAMES: &str = r#"
    [ "$(getent ahosts spare | sed -n 1p | xargs)" = '10.77.0.9 STREAM spare.hall.example' ]
    [ "$(getent hosts spare.hall.example | xargs)" = '10.77.0.9 spare.hall.example' ]
    [ "$(getent hosts 10.77.0.9 | xargs)" = '10.77.0.9 spare.hall.example' ]
    getent ahosts head | grep '^10.77.0.1 '"#;

const OUTSIDE_NAMES: &str = r#"
    getent ahosts www.example.org | grep '^192.0.2.80 '
    getent ahosts filer | grep '^192.0.2.81 '"#;

const LINK: &str = r#"
    grep -x 'search hall.example example.org' /etc/resolv.conf
    ip route get 10.9.1.1 | grep 'via 10.77.0.7 '
    ip link | grep 'mtu 1400 '
    ip -4 route show default | grep 'via 10.77.0.2 '"#;

/// Moves the clock by two hours, and waits until it is back.
const TIME: &str = r#"
    until timedatectl timesync-status | grep 'Packet count: [1-9]'; do sleep 1; done
    timedatectl show-timesync | grep -x ServerAddress=10.77.0.1
    wrong=$(($(date +%s) - 7200))
    date --set=@$wrong
    timeout 200 sh -c "until [ \$(date +%s) -gt $((wrong + 7000)) ]; do sleep 1; done""#;

/// The guest is ready, its router is 10.77.0.2, and the network has no `ntp`.
fn check(site: &mut Site, guest: &Machine, network: &str, checks: &mut Checks) {
    for (name, script) in [
        ("it corrects its own address with each lease", NEW_ADDRESS),
        ("its own name is at its real address", OWN_NAME),
        ("it resolves the head and another node, forward and back", OTHER_NAMES),
        ("it has the network's search list, routes and MTU", LINK),
        ("its clock returns to the head's time", TIME),
    ] {
        checks.run(name, || site.run_in(guest, script));
    }
    checks.run("it resolves the site's names", || site.run_in(guest, OUTSIDE_NAMES));
    checks.run("after a rename it has its new name at its real address", || {
        configure(site, network, "rig2");
        site.wait_for_node(guest, |node| node["name"] == "rig2");
        site.data.rigboot(&["node", "apply", "rig2"]);
        site.run_in(guest, &format!("[ $(hostname) = rig2 ]{OWN_NAME}"));
        let old_name = "resolvectl flush-caches; getent hosts rig1";
        wait_for_text("rig1.hall.example", || site.run_in(guest, old_name));
    });
    checks.run("names resolve while the head is away", || check_without_head(site, guest));
}

/// `node ssh` needs the head, so this waits in the guest and leaves a verdict.
fn check_without_head(site: &mut Site, guest: &Machine) {
    let script = format!(
        "while (: </dev/tcp/10.77.0.1/8470); do sleep 0.5; done
        resolvectl flush-caches
        {OWN_NAME}{OTHER_NAMES}{OUTSIDE_NAMES}"
    );
    let verdict = "if bash -euxo pipefail /run/away; then v=resolve; else v=fail; fi
        echo \"without the head, names $v\" >/dev/console";
    let start = format!(
        "cat >/run/away <<'END'\n{script}\nEND\ncat >/run/verdict <<'END'\n{verdict}\nEND
        systemd-run bash /run/verdict"
    );
    let earlier = guest.console.log().len();
    site.run_in(guest, &start);
    site.kill_head();
    let console = wait_for_text("without the head, names ", || {
        guest.console.log().get(earlier..).unwrap_or_default().into()
    });
    site.start_head();
    assert!(console.contains("without the head, names resolve"), "{}", guest.console.tail());
}

fn configure(site: &Site, network: &str, name: &str) {
    let node = guest_storage::group_and_node("", &format!("name = '{name}'"));
    site.configure(&format!("{network}\n{NETWORK}\n{SPARE}\n{node}"));
}

/// The head asks the site's server, as it would the one in its own `resolv.conf`.
fn check_without_dns(site: &mut Site, guest: &Machine, network: &str) {
    configure(site, &network.replace("dns =", "# dns ="), "rig2");
    site.kill_head();
    let script = r#"mount -t tmpfs none /etc; echo nameserver 10.77.0.3 >/etc/resolv.conf
        exec "$0" serve"#;
    let mut serve = site.network.command("unshare");
    site.start_head_as(serve.args(["--mount", "sh", "-ec", script]).arg(program("rigboot")));
    site.wait_for_node(guest, |node| node["online"] == true);
    site.data.rigboot(&["node", "apply", "rig2"]);
    let asks_the_head = "until resolvectl dns | grep '^Link.*: 10.77.0.1$'; do sleep 1; done";
    site.run_in(guest, &format!("{asks_the_head}{OTHER_NAMES}{OUTSIDE_NAMES}{LINK}"));
    check_without_head(site, guest);
}

fn boot(site: &mut Site, network: &str) -> Machine {
    configure(site, network, "rig1");
    site.data.rigboot(&["plugin", "remove", "pog-miner"]);
    site.start_head();
    let mut spec = MachineSpec::new(1, Boot::Bios);
    guest_storage::add_disks(site, &mut spec);
    let guest = site.power_on(&spec);
    site.wait_for_stage(&guest, "ready");
    guest
}

/// The network must have `gateway = true`, and `ml1` must be able to run a job on the guest.
pub fn check_a_job_gets_out(site: &Site) {
    let outside = add_outside(site);
    let gateway = Process::start(&mut site.command(&["gateway"]), &site.data.path("gateway.log"));
    let gateway = gateway.unwrap();
    wait_for_text("the head is the gateway of", || gateway.log());
    let pool = outside.inside(|| TcpListener::bind("192.0.2.2:3333")).unwrap().unwrap();
    site.logged_in("ml1", "srun timeout 60 bash -c 'echo share >/dev/tcp/192.0.2.2/3333'");
    let (connection, source) = pool.accept().unwrap();
    assert_eq!(source.ip().to_string(), "192.0.2.1");
    assert_eq!(std::io::read_to_string(connection).unwrap(), "share\n");
}

/// Starts the site's DNS server at 10.77.0.3.
fn start_site_resolver(site: &Site) -> (Network, Process) {
    let host = site.neighbour("02:00:00:00:01:05".parse().unwrap());
    host.run("ip address add 10.77.0.3/16 dev eth0").unwrap();
    let resolver = start_resolver(site, &host);
    (host, resolver)
}

#[test]
fn a_node_has_names_time_and_routes_and_then_its_homes_its_shares_and_its_disk() {
    let network = "router = '10.77.0.2'\ndns = ['10.77.0.3']";
    let mut site = Site::new(Data::new("guest-network"), "");
    let _resolver = start_site_resolver(&site);
    let guest = boot(&mut site, network);
    let mut checks = Checks::default();
    check(&mut site, &guest, network, &mut checks);
    checks.run("without `dns`, outside names outlast the head too", || {
        check_without_dns(&mut site, &guest, network)
    });
    guest_storage::check(&mut site, &guest, &mut checks);
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn a_proxys_node_has_names_time_and_routes() {
    let mut site = Site::new(Data::new("guest-network-proxy"), "");
    let _servers = (start_router(&site), start_site_resolver(&site));
    let guest = boot(&mut site, "proxy = true");
    check(&mut site, &guest, "proxy = true", &mut Checks::default());
}
