//! The dashboard in Chromium, by the keyboard alone. It leaves screenshots beside its logs.

use fantoccini::key::Key;
use rigboot_formats::gpu_monitor::{Fault, Severity};
use rigboot_formats::wire::{FromAgent, Inventory, MachineState, Reading};
use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};
use rigboot_tests::simulated_monitor::SimulatedMonitor;
use rigboot_tests::{Site, assert_contains};

use crate::browser::Browser;
use crate::power::restart_with_a_job_on;

const MARKUP: &str = "<img src=x onerror=\"document.title='run'\"><b>bold</b>";
const TUNED: &str = "[proof]\nretest_seconds = 1\ntuning_trial_minutes = 0
    [[group]]\nname = 'default'\ntuning.'10de:fff2'.power_limit_watts = 220";

#[test]
fn an_operator_logs_in_finds_a_failed_node_reads_why_and_reboots_it() {
    let nodes: String = (1..=3)
        .map(|n| format!("[[node]]\nmac = '02:00:00:00:00:0{n}'\nname = 'rig{n}'\n"))
        .collect();
    let site = Site::start_with_filler(
        "dashboard",
        &format!("allow_other_dhcp = true\n{nodes}{QUICK_PROOFS}\n{TUNED}"),
    );
    // Three cards of one model would be held to their median rate.
    let monitor = SimulatedMonitor::with_uuids(&["GPU-5f1c"]);
    let healthy = Rig::with_monitor(&site, 1, with_cards(&[0xfff2]), Some(monitor.clone()));
    healthy.wait_for_state(&site, "up");
    site.data.build_plugin("computes-wrongly", "delete = ['/etc/motd']");
    site.data.rigboot(&["release", "create", "--promote", "--note", MARKUP]);
    let failed =
        Rig::switch_on(&site, 2, Inventory { cpu: MARKUP.into(), ..with_cards(&[0xfff1; 2]) });
    failed.to_head.send(FromAgent::Log { text: MARKUP.into() }).unwrap();
    let machine = MachineState { watchdog: Some("iTCO_wdt".into()), ..MachineState::default() };
    failed.to_head.send(FromAgent::Machine(machine)).unwrap();
    let reading =
        Reading { device: "0000:01:00.0".into(), celsius: Some(93.0), watts: Some(187.0) };
    failed.to_head.send(FromAgent::Readings { readings: vec![reading] }).unwrap();
    failed.wait_for(&site, |node| {
        node["state"] == "failed" && node["gpus"][1]["product"].is_object()
    });
    site.data.rigboot(&["release", "rollback"]);

    let browser = Browser::open(&site.network, &site.data.0);
    let screenshot = |name: &str| browser.screenshot(&site.data.path(format!("{name}.png")));
    browser.go_to("http://127.0.0.1:8473/");
    browser.wait_for_text("Log in");
    browser.type_text(&"0".repeat(64));
    browser.press(Key::Enter);
    browser.wait_for_text("That token is not valid");
    screenshot("login");
    browser.type_text(&site.data.new_token(&["operator", "--admin"]));
    browser.press(Key::Enter);
    browser.wait_for_text("0000:01:00.0: wrong");
    let cells = "[...document.querySelectorAll('.cells a')].map((cell) => cell.innerText).join()";
    assert_eq!(browser.evaluate(cells), "✓ rig1,✕ rig2,? rig3");
    screenshot("fleet");

    browser.tab_to("rig1: up");
    browser.press(Key::Right);
    browser.wait_for_text("rig2: failed, needs reboot");
    browser.type_text("/wrong");
    browser.wait_until(&format!("{cells} == '✕ rig2'"));
    browser.activate("rig2: failed");
    browser.wait_until("document.querySelector('pre')?.innerText.includes('<b>bold</b>')");
    assert_contains(
        browser.evaluate("document.querySelector('#cause').innerText").as_str().unwrap(),
        "0000:01:00.0: wrong: its self-check failed",
    );
    for text in [
        "iTCO_wdt",
        "not armed",
        "✕ proved",
        "✕ speed: wrong",
        "✓ speed: pass",
        "Rate: last ",
        "Temperature: last 93 °C",
        "Power: last 187 W",
    ] {
        browser.wait_for_text(text);
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b').length"), 0);
    screenshot("node");

    browser.activate("Reboot");
    browser.wait_for_text("Reboot rig2? The head waits for Slurm jobs to end. Other work is lost.");
    browser.activate("Reboot");
    browser.wait_for_text("rig2: told to reboot");
    browser.wait_for_text("✓ up");
    assert_contains(&site.data.rigboot(&["audit"]), "POST /api/v1/nodes/rig2/reboot");
    for (button, answer) in
        [("Prove", "rig2: asked for a proof"), ("Wake", "rig2: queued for waking")]
    {
        browser.activate(button);
        browser.wait_for_text(answer);
    }

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.activate("Dark theme");
    assert_ne!(background(), light);
    screenshot("node-dark");
    browser.activate("Releases");
    browser.wait_for_text(MARKUP);
    site.data.rigboot(&["release", "rollout", "2", "--canaries", "1", "--detach"]);
    browser.wait_for_text("✕ rolled back");
    browser.wait_for_text("0000:01:00.0: wrong");
    screenshot("releases");

    healthy.wait_for_state(&site, "up");
    let fault =
        Fault { kind: "fan-stopped".into(), severity: Severity::Warning, detail: MARKUP.into() };
    monitor.0.lock().report.cards[0].faults.push(fault);
    healthy.to_head.send(monitor.report()).unwrap();
    browser.go_to("http://127.0.0.1:8473/#/nodes/rig1");
    for text in [
        "GPU-5f1c",
        "op/s per watt",
        "power_limit_watts",
        "it keeps power_limit_watts = 220",
        MARKUP,
    ] {
        browser.wait_for_text(text);
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main b').length"), 0);
    screenshot("card");

    browser.go_to(&format!("http://127.0.0.1:8473/#token={}", site.data.new_token(&["guest"])));
    browser.wait_for_text("live, read-only");
    assert_eq!(browser.evaluate("[location.hash, document.cookie, document.querySelector('[data-key=reboot]').disabled].join()"), "#/,,true");
    browser.assert_no_errors();
}

#[test]
fn an_operator_sees_what_a_reboot_waits_for_and_calls_it_off_or_skips_the_wait() {
    let node = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'rig1'\n";
    let mut site = Site::start_with_filler(
        "dashboard-orders",
        &format!("allow_other_dhcp = true\n{node}{QUICK_PROOFS}"),
    );
    let rig = Rig::switch_on(&site, 1, Inventory::default());
    rig.wait_for_state(&site, "up");
    let _slurm = restart_with_a_job_on(&mut site, "rig1");
    rig.wait_for_state(&site, "up");

    let browser = Browser::open(&site.network, &site.data.0);
    let token = site.data.new_token(&["me", "--admin"]);
    browser.go_to(&format!("http://127.0.0.1:8473/#token={token}"));
    browser.wait_for_text("● live");
    browser.go_to("http://127.0.0.1:8473/#/nodes/rig1");
    browser.wait_for_text("Next boot");
    browser.activate("Reboot");
    browser.wait_for_text("Reboot rig1?");
    browser.activate("Reboot");
    browser.wait_for_text("rig1: the head waits for its Slurm jobs to end");
    browser.wait_for_text("“Reboot” was ordered at");
    browser.screenshot(&site.data.path("waiting.png"));
    browser.activate("Call off");
    browser.wait_until("!document.querySelector('#order')");
    assert!(site.node(rig.mac)["other_boots"][0].is_null());

    site.data.rigboot(&["node", "reboot", "rig1"]);
    browser.wait_for_text("“Reboot” was ordered at");
    browser.activate("Reboot now");
    browser.wait_for_text("Its Slurm jobs are lost.");
    browser.activate("Reboot now");
    rig.wait_for(&site, |node| node["release"] == 2 && node["state"] == "up");

    site.data.rigboot(&["release", "rollback", "--reboot", "--detach"]);
    browser.activate("Releases");
    browser.wait_for_text("its Slurm jobs must end first");
    browser.wait_for_text("0 of 1 node returned.");
    browser.screenshot(&site.data.path("rollback.png"));
    browser.activate("Abort");
    browser.wait_for_text("Stop the rollback");
    browser.activate("Abort");
    browser.wait_for_text("the operator stopped it");
    browser.assert_no_errors();
}

/// The manual's pictures are this test's `fleet.png` and `node.png`.
#[test]
#[ignore = "slow; make test-full runs it"]
fn two_racks_show_their_faults_at_a_glance() {
    let entry = |n: u8| {
        let mac = format!("02:00:00:00:00:{n:02x}");
        let rack = n.div_ceil(24);
        format!("[[node]]\nmac = '{mac}'\nname = 'rig{n:03}'\ngroup = 'rack{rack}'\n")
    };
    let nodes: String = (1..=48).map(entry).collect();
    let groups = "[[group]]\nname = 'rack1'\n[[group]]\nname = 'rack2'\n";
    let site = Site::start_with_filler(
        "dashboard-racks",
        &format!("allow_other_dhcp = true\n{groups}{nodes}{QUICK_PROOFS}"),
    );
    let switch_on = |number| {
        let inventory = Inventory {
            cpu: "Simulated CPU".into(),
            memory_bytes: 4 << 30,
            nic_mbps: Some(if number == 31 { 100 } else { 1000 }),
            ..with_cards(&[0xfff2; 2])
        };
        Rig::switch_on(&site, number, inventory)
    };
    let rigs = Vec::from_iter((1..=46).filter(|number| *number != 17).map(switch_on));
    for rig in &rigs {
        rig.wait_for(&site, |node| node["stage"] == "proved");
    }
    site.data.build_plugin("computes-wrongly", "delete = ['/etc/motd']");
    site.data.rigboot(&["release", "create", "--promote"]);
    let failed = switch_on(17);
    failed.wait_for(&site, |node| {
        node["state"] == "failed" && node["gpus"][1]["product"].is_object()
    });
    site.data.rigboot(&["release", "rollback"]);

    let browser = Browser::open(&site.network, &site.data.0);
    browser.go_to(&format!(
        "http://127.0.0.1:8473/#token={}",
        site.data.new_token(&["me", "--admin"])
    ));
    browser.wait_for_text("its link runs at 100 Mbit/s");
    assert_eq!(browser.evaluate("document.querySelectorAll('.cells a').length"), 48);
    browser.screenshot(&site.data.path("fleet.png"));
    browser.go_to("http://127.0.0.1:8473/#/nodes/rig017");
    browser.wait_for_text("✕ speed: wrong");
    browser.screenshot(&site.data.path("node.png"));
}
