//! Binding nodes to TPMs and switch ports, with swtpm and a real DHCP client.

use std::os::unix::net::UnixStream;

use rigboot_delivery::client::with_short_socket_path;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::wire::{
    self, Evidence, Inventory, NodeSettings, TpmAnswer, TpmChallenge, TpmChallengeRequest, TpmKeys,
};
use rigboot_identity::tpm::Tpm;
use rigboot_lab::SoftwareTpm;
use rigboot_tests::node::{SimulatedNode, tls};
use rigboot_tests::routers::start_router;
use rigboot_tests::{Data, Site, assert_contains, test_data};

const LISTED: &str = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'one'";

fn serials() -> Evidence {
    Evidence { board_serials: vec!["M80-B3014700926".into()], ..Evidence::default() }
}

/// Returns the names of the secrets that the machine gets, or the head's refusal.
fn register(node: &SimulatedNode, boot: &HeadArgs, evidence: Option<Evidence>) -> String {
    let settings = node.block_on(async {
        let reply = node.register_showing(boot, Inventory::default(), evidence).await?;
        tls(boot, Some(reply.token)).get::<NodeSettings>(wire::SETTINGS_PATH).await
    });
    match settings {
        Ok(settings) => settings.secrets.keys().map(|name| name.as_str()).collect(),
        Err(refusal) => format!("{refusal:#}"),
    }
}

/// A TPM with its power on. The same name gives the same chip again.
struct Chip {
    tpm: Tpm<UnixStream>,
    _simulator: SoftwareTpm,
}

impl Chip {
    fn power_on(site: &Site, name: &str) -> Self {
        let directory = site.data.path(name);
        let simulator = SoftwareTpm::start(&directory).unwrap();
        let socket = directory.join(SoftwareTpm::SOCKET);
        let device = with_short_socket_path(&socket, |path| UnixStream::connect(path)).unwrap();
        Self { tpm: Tpm::open(device).unwrap(), _simulator: simulator }
    }

    fn answer(&mut self, node: &SimulatedNode, boot: &HeadArgs) -> TpmAnswer {
        let keys = self.tpm.keys();
        let TpmChallenge { credential, issued_ms } = challenge(node, boot, keys);
        let secret = self.tpm.activate(&credential).unwrap();
        TpmAnswer { endorsement_key: keys.endorsement_key, issued_ms, secret }
    }

    fn boot(&mut self, node: &SimulatedNode) -> String {
        let boot = node.begin_boot();
        register(node, &boot, with_answer(self.answer(node, &boot)))
    }
}

fn challenge(node: &SimulatedNode, boot: &HeadArgs, keys: TpmKeys) -> TpmChallenge {
    let request = TpmChallengeRequest { boot: boot.boot, keys };
    node.block_on(tls(boot, None).post(wire::TPM_CHALLENGE_PATH, &request)).unwrap()
}

fn with_answer(answer: TpmAnswer) -> Option<Evidence> {
    Some(Evidence { tpm: Some(answer), ..serials() })
}

#[test]
fn behind_a_proxy_only_the_bound_tpm_gets_the_secrets_until_the_node_is_bound_anew() {
    let mut site = Site::new(Data::with_filler("identity-tpm"), &format!("proxy = true\n{LISTED}"));
    let _router = start_router(&site);
    site.start_head();
    site.data.set_secret(&["key", "--all"], "value");
    let node = SimulatedNode::join(&site, 1, &[]);
    let mut real = Chip::power_on(&site, "real");
    let first_boot = node.begin_boot();
    let first_answer = real.answer(&node, &first_boot);
    assert_eq!(register(&node, &first_boot, with_answer(first_answer)), "key");
    assert_contains(&site.data.rigboot(&["node", "show", "one"]), "bound to its TPM");
    drop(real);

    // A proxy cannot tell whose address this is, so the neighbour need only name the MAC.
    let neighbour = SimulatedNode { mac: node.mac, ..SimulatedNode::join(&site, 2, &[]) };
    let mut other = Chip::power_on(&site, "other");
    assert_contains(&other.boot(&neighbour), "bound to another TPM");
    assert_contains(&site.data.rigboot(&["node", "list"]), "bound to another TPM");

    // Knowing the public key is of no use, and neither is an earlier boot's answer.
    let boot = neighbour.begin_boot();
    let endorsement_key = first_answer.endorsement_key;
    let stolen = challenge(&neighbour, &boot, TpmKeys { endorsement_key, ..other.tpm.keys() });
    assert!(other.tpm.activate(&stolen.credential).is_err());
    for answer in [TpmAnswer { endorsement_key, ..other.answer(&neighbour, &boot) }, first_answer] {
        assert_contains(&register(&neighbour, &boot, with_answer(answer)), "has not proved");
    }
    assert_eq!(register(&neighbour, &boot, None), "");
    assert_eq!(Chip::power_on(&site, "real").boot(&node), "key");

    // The firmware has lost its settings, and has switched the TPM off.
    let boot = node.begin_boot();
    assert_contains(&register(&node, &boot, Some(serials())), "switch its TPM on");
    site.data.rigboot(&["node", "approve", "one"]);
    assert_eq!(register(&node, &boot, Some(serials())), "key");
    assert_eq!(site.node(node.mac)["identity"], "serials");

    site.data.rigboot(&["node", "replace", "one", "02:00:00:00:00:09"]);
    site.wait_for_log("configuration applied");
    let successor = SimulatedNode::join(&site, 9, &[]);
    assert_eq!(other.boot(&successor), "key");
    assert_eq!(site.node(successor.mac)["identity"], "tpm");
}

#[test]
fn serial_numbers_count_only_from_the_switch_port_that_this_boot_was_seen_on() {
    let site = Site::start_with_filler("identity-port", LISTED);
    site.data.set_secret(&["key", "--all"], "value");
    // This is a PXE client, with option 82 as a switch adds it for one of its ports.
    let on_port = |port: u8| {
        let option = format!("0x52:0101{port:02x}020200ff");
        SimulatedNode::join(&site, 1, &["0x3c:505845436c69656e74", "0x5d:0000", &option])
    };
    let boot = |node: &SimulatedNode| register(node, &node.begin_boot(), Some(serials()));
    let real = on_port(1);
    assert_eq!(boot(&real), "key");
    assert_contains(&site.data.rigboot(&["node", "show", "one"]), "and its switch port");
    // A forger may skip DHCP, since the lease is still there.
    assert_contains(&boot(&real), "bound to a switch port");
    drop(real);
    assert_contains(&boot(&on_port(2)), "bound to a switch port");
    assert_eq!(boot(&on_port(1)), "key");
}

#[test]
fn a_rig_with_nothing_to_show_is_listed_with_the_command_that_gives_it_secrets() {
    let site = Site::start_with_filler("identity-none", LISTED);
    site.data.set_secret(&["key", "--all"], "value");
    let node = SimulatedNode::join(&site, 1, &[]);
    let boot = || register(&node, &node.begin_boot(), Some(Evidence::default()));
    assert_eq!(boot(), "");
    assert_contains(&site.data.rigboot(&["node", "list"]), "`rigboot node approve --by-mac one`");
    site.data.rigboot(&["node", "approve", "--by-mac", "one"]);
    assert_eq!(boot(), "key");
}

#[test]
fn a_node_from_the_first_database_keeps_its_secret_and_host_key_and_binds_with_a_new_image() {
    let mut site = Site::new(Data::empty("identity-stored"), "");
    site.data.shell(&format!("cp -r {:?}/. .", test_data("stored-1")));
    site.start_head();
    let node = SimulatedNode::join(&site, 1, &[]);
    let host_key = site.node(node.mac)["ssh_host_key"].clone();
    for (evidence, identity) in [(None, "unbound"), (Some(serials()), "serials")] {
        assert_eq!(register(&node, &node.begin_boot(), evidence), "pool-key");
        let shown = site.node(node.mac);
        assert_eq!(shown["identity"], identity);
        assert_eq!(shown["ssh_host_key"], host_key);
    }
    assert_eq!(register(&node, &node.begin_boot(), None), "");
    assert_contains(&site.data.rigboot(&["node", "list"]), "boot it from a newer image");
}

#[test]
fn check_lists_the_private_files_and_a_closed_umask_makes_none() {
    let site = Site::new(Data::empty("identity-files"), "");
    let check = || rigboot_formats::command::output_of(&mut site.command(&["check"])).unwrap();
    site.data.shell(
        "umask 077; mkdir -p config/files/all/root/.ssh; echo x >config/files/all/root/.ssh/key",
    );
    assert!(!check().contains("is private"));
    site.data.shell("chmod 755 config/files/all");
    assert_contains(&check(), "config/files/all/root/.ssh/key is private (mode 0600)");
}
