//! The real head and the real worker, with pretend cards and no guest.

use std::ops::ControlFlow;
use std::sync::Mutex;

use rigboot_formats::wire::{FromAgent, MAX_MESSAGE_BYTES, ToAgent};
use rigboot_tests::{PATIENCE, Site, assert_contains, eventually};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use rigboot_tests::agent::{Agent, register, with_cards};
use rigboot_tests::stand_in::{StandIn, begin_boot, play};

struct Rig<'a> {
    site: &'a Site,
    node: &'a StandIn,
    /// What the head last said of the operator's work.
    may_work: &'a Mutex<Option<bool>>,
    /// Takes messages to send as the agent's. Dropping it switches the rig off.
    forge: mpsc::UnboundedSender<FromAgent>,
}

fn set_faults(site: &Site, faults: Value) {
    site.data.write("faults.json", faults.to_string());
}

/// One boot of a rig, which lasts as long as `scene`.
fn boot(site: &Site, node: &StandIn, cards: usize, scene: impl FnOnce(&Rig<'_>)) {
    let (boot, may_work, (forge, mut forged)) =
        (begin_boot(node), Mutex::new(None), mpsc::unbounded_channel());
    let relay = async {
        let head = register(node, &boot, with_cards(&vec![0x2335; cards])).await;
        let obey = |order| {
            *may_work.lock().unwrap() = Some(matches!(order, ToAgent::StartWork));
            ControlFlow::Continue(None)
        };
        Agent::start(head, &boot, &site.data.path("faults.json")).link(&mut forged, obey).await;
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(node, relay));
        scene(&Rig { site, node, may_work: &may_work, forge });
    });
    eventually(PATIENCE, || (site.node(node.mac)["online"] == false).then_some(())).unwrap();
}

impl Rig<'_> {
    #[track_caller]
    fn wait_for(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        let found =
            eventually(PATIENCE / 2, || Some(self.site.node(self.node.mac)).filter(&wanted));
        let Some(node) = found else { panic!("{:#}", self.site.node(self.node.mac)) };
        node
    }

    #[track_caller]
    fn wait_for_verdict(&self, passed: bool) -> Value {
        let is_settled = |node: &Value| {
            node["proof_requested"] == false
                && node["problem"].is_null() == passed
                && node["gpus"][0]["product"].is_object()
        };
        self.wait_for(|node| is_settled(node) && *self.may_work.lock().unwrap() == Some(passed))
    }

    fn command(&self, before: &[&str], after: &[&str]) -> String {
        self.site.data.rigboot(&[&["node"], before, &[&self.node.mac.to_string()], after].concat())
    }
}

const RATES: &str = "[proof.gpu.'10DE:2335']\ntops = 0.001";

#[test]
fn each_faulty_card_gets_its_own_verdict_and_the_rig_works_on_once_they_are_disabled() {
    let site = Site::start("faulty-cards", RATES);
    let faults = json!({"0000:02:00.0": "FlipsOneBit", "0000:03:00.0": "Hangs", "0000:04:00.0": "Dies", "0000:05:00.0": "DoesNotStart"});
    set_faults(&site, faults);
    boot(&site, &StandIn::join(&site, 1, &[]), 5, |rig| {
        let node = rig.wait_for_verdict(false);
        let verdicts = |bus| {
            let attempts = node["proofs"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|attempt| attempt["device"] == format!("0000:0{bus}:00.0"));
            Vec::from_iter(attempts.map(|attempt| attempt["verdict"].as_str().unwrap())).join(" ")
        };
        assert_eq!(
            [1, 2, 3, 4, 5].map(verdicts),
            [
                "pass pass pass pass",
                "wrong",
                "silent silent silent",
                "error error error",
                "error error error"
            ]
        );
        assert_contains(
            &site.data.rigboot(&["node", "list"]),
            "0000:02:00.0: wrong: its self-check failed at rows [",
        );

        // What was wrong stays wrong, though the card would now pass.
        set_faults(&site, json!({}));
        let mac = rig.node.mac.to_string();
        assert_contains(
            &site.data.refusal(&["node", "prove", &mac]),
            "failed: 0000:02:00.0: wrong",
        );
        assert_contains(
            &site.data.refusal(&["node", "gpu", "disable", &mac, "09:00.0"]),
            "no GPU at 09:00.0",
        );
        rig.command(&["gpu", "disable"], &["02:00.0"]);
        assert_eq!(rig.wait_for_verdict(true)["score"], 0.4);
        let shown = rig.command(&["show"], &[]);
        for wanted in
            ["DISABLED", "NVIDIA H200", "reported by the node", "memory: pass", "Pretend\\u{1b}"]
        {
            assert_contains(&shown, wanted);
        }
        rig.command(&["gpu", "enable"], &["0000:02:00.0"]);
        rig.wait_for_verdict(false);
    });
}

#[test]
fn a_laggard_is_flagged_a_lost_card_is_missed_and_a_trusted_node_sets_the_rates() {
    let site = Site::start("lost-card", &format!("{RATES}\n[proof]\nconcurrency = 1"));
    let node = StandIn::join(&site, 1, &[]);
    set_faults(&site, json!({"0000:05:00.0": "Dawdles"}));
    boot(&site, &node, 5, |rig| {
        assert_contains(
            rig.wait_for_verdict(true)["gpus"][4]["warning"].as_str().unwrap(),
            "of the median rate of its model",
        );
    });
    boot(&site, &node, 1, |rig| {
        assert_contains(
            rig.wait_for_verdict(false)["problem"].as_str().unwrap(),
            "4 of 5 GPUs missing, last seen at 0000:02:00.0",
        );
        rig.command(&["accept-hardware"], &[]);
        rig.wait_for_verdict(true);

        site.configure("[proof]\nconcurrency = 1\ninterval_minutes = 0");
        assert_contains(&rig.command(&["calibrate"], &[]), "now has the rates of 10de:2335");
        assert_contains(&site.data.shell("cat config/rates.toml"), "tops = ");

        site.configure(&format!(
            "{RATES}\n[proof]\nconcurrency = 1\ninterval_minutes = 0.02\nrandom_delay_seconds = 1"
        ));
        let attempts = |node: &Value| node["proofs"].as_array().unwrap().len();
        let before = attempts(&site.node(node.mac));
        rig.wait_for(|node| attempts(node) > before);
        rig.forge.send(FromAgent::Log { text: "x".repeat(MAX_MESSAGE_BYTES) }).unwrap();
        assert!(rig.wait_for(|node| node["online"] == false)["problem"].is_null());
    });
}
