//! The API over TCP, and what watches a fleet through it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use rigboot_formats::wire::{FromAgent, Inventory, Reading};
use rigboot_lab::{Process, output_of};
use rigboot_tests::{PATIENCE, Site, assert_contains, eventually, project_file};
use serde_json::{Value, json};

use rigboot_tests::agent::{QUICK_PROOFS, Rig, with_cards};

const API: &str = "http://127.0.0.1:8473/api/v1";

fn curl(site: &Site, token: &str, path: &str) -> Command {
    let mut curl = site.network.command("curl");
    curl.args([
        "--silent",
        "--no-buffer",
        "--globoff",
        "--noproxy",
        "*",
        "--oauth2-bearer",
        token,
        &format!("{API}{path}"),
    ]);
    curl
}

/// The status and the body. With a body, it is a POST.
fn call(site: &Site, token: &str, path: &str, body: Option<&str>) -> (u16, String) {
    let mut curl = curl(site, token, path);
    let answer = output_of(
        curl.args(["--write-out", "%{http_code}"])
            .args(body.iter().flat_map(|body| ["--json", body])),
    )
    .unwrap();
    let (body, status) = answer.split_at(answer.len() - 3);
    (status.parse().unwrap(), body.into())
}

fn get(site: &Site, token: &str, path: &str) -> Value {
    let (status, body) = call(site, token, path, None);
    assert_eq!(status, 200, "{path}: {body}");
    serde_json::from_str(&body).unwrap()
}

pub fn new_token(site: &Site, arguments: &[&str]) -> String {
    site.data.rigboot(&[&["token", "create"], arguments].concat()).trim().into()
}

#[test]
fn every_route_needs_a_token_and_every_change_an_admins_which_the_audit_log_names() {
    let nodes: String = (1..=5)
        .map(|n| format!("[[node]]\nmac = '02:00:00:00:00:0{n}'\nname = 'rig0{n}'\n"))
        .collect();
    let site = Site::start("api", &format!("allow_other_dhcp = true\n{nodes}"));
    let (reader, admin) = (new_token(&site, &["reader"]), new_token(&site, &["boss", "--admin"]));
    let document = get(&site, &reader, "/openapi.json");
    let mut operations = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path
            .strip_prefix("/api/v1")
            .unwrap()
            .replace("{node}", "rig01")
            .replace(['{', '}'], "");
        for (method, operation) in methods.as_object().unwrap() {
            let body = (method == "post").then_some("{}");
            for stranger in ["none", &"0".repeat(64)] {
                assert_eq!(call(&site, stranger, &path, body).0, 401, "{method} {path}");
            }
            if body.is_some() || ["/audit", "/tokens", "/nodes/rig01/ssh"].contains(&path.as_str())
            {
                assert_eq!(call(&site, &reader, &path, body).0, 403, "{method} {path}");
            }
            operations.push(operation["operationId"].as_str().unwrap());
        }
    }
    let count = operations.len();
    operations.sort_unstable();
    operations.dedup();
    assert!(count > 30 && operations.len() == count, "{operations:?}");
    for reference in document.to_string().split("\"#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not described");
    }
    assert_eq!(call(&site, &admin, "/tokens", Some(r#"{"name": "heir"}"#)).0, 403);

    // What a page on another site can send carries no token, and it gets no leave to add one.
    let mut preflight = site.network.command("curl");
    preflight.args([
        "-si",
        "--noproxy",
        "*",
        "-XOPTIONS",
        "-HOrigin: http://elsewhere.invalid",
        "-HAccess-Control-Request-Method: POST",
    ]);
    let answer =
        output_of(preflight.arg(format!("{API}/nodes/rig01/wake"))).unwrap().to_lowercase();
    assert!(answer.starts_with("http/1.1 401") && !answer.contains("access-control"), "{answer}");

    let names = |query: &str| {
        let page = get(&site, &reader, &format!("/nodes?{query}"));
        let names =
            page["items"].as_array().unwrap().iter().map(|node| node["name"].as_str().unwrap());
        format!("{} {}", Vec::from_iter(names).join(","), page["next"])
    };
    assert_eq!(names("limit=2"), r#"rig01,rig02 "rig02""#);
    assert_eq!(
        names("limit=2&after=rig02&nodes=rig[02-04,09]&state=Unseen,up"),
        "rig03,rig04 null"
    );
    assert_eq!([names("search=00:05+RIG"), names("state=up")], ["rig05 null", " null"]);
    for (query, cause) in [
        ("nodes=rig9", "no node rig9"),
        ("state=fine", "use one of up,"),
        ("limit=x", "invalid digit"),
        ("group=x", "no [[group]]"),
    ] {
        let refusal: Value =
            serde_json::from_str(&call(&site, &reader, &format!("/nodes?{query}"), None).1)
                .unwrap();
        assert_contains(refusal["error"].as_str().unwrap(), cause);
    }
    assert_eq!(site.data.command(&["node", "reboot"]).output().unwrap().status.code(), Some(2));

    assert_eq!(call(&site, &admin, "/secrets/all/pool-key", Some("hunter2")).0, 200);
    assert_eq!(call(&site, &admin, "/groups/default/promote", Some(r#"{"release":1}"#)).0, 200);
    let mut stream =
        Process::start(&mut curl(&site, &reader, "/events?after=0"), &site.data.path("stream.log"))
            .unwrap();
    site.data.rigboot(&["node", "wake", "rig01"]);
    eventually(PATIENCE, || stream.log().contains("sent Wake-on-LAN").then_some(())).unwrap();
    site.data.rigboot(&["token", "revoke", "reader"]);
    assert_eq!(call(&site, &reader, "/status", None).0, 401);
    eventually(PATIENCE, || stream.require_running().err())
        .expect("a revoked token's stream goes on");
    let audit = site
        .data
        .rigboot(&["audit", "-n", "2000"])
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    for entry in [
        "reader from 127.0.0.1 403 POST /api/v1/nodes/rig01/reboot",
        r#"boss from 127.0.0.1 200 POST /api/v1/groups/default/promote {"release":1}"#,
        "200 POST /api/v1/secrets/all/pool-key",
        "socket 200 POST /api/v1/tokens/reader/revoke",
    ] {
        assert_contains(&audit, entry);
    }
    assert!(
        ![
            audit,
            site.head.as_ref().unwrap().log(),
            site.data.rigboot(&["--json", "secret", "list"])
        ]
        .concat()
        .contains("hunter2")
    );
}

/// Only unpacked, since installing its package would start a server.
fn promtool(site: &Site) -> std::path::PathBuf {
    site.data.shell("apt-get download promtool || apt-get download prometheus; dpkg-deb --fsys-tarfile prom*.deb | tar -x ./usr/bin/promtool");
    site.data.path("usr/bin/promtool")
}

/// The body of the next request, which gets this status.
fn receive(listener: &TcpListener, status: u16) -> Value {
    let mut reader = BufReader::new(eventually(PATIENCE, || listener.accept().ok()).unwrap().0);
    let headers = Vec::from_iter(
        (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
    );
    let length = headers.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    write!(reader.get_mut(), "HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n").unwrap();
    serde_json::from_slice(&body).unwrap()
}

#[test]
fn a_failure_reaches_the_webhook_the_stream_and_the_metrics_and_a_nodes_words_stay_text() {
    let settings = format!(
        "allow_other_dhcp = true\n[health]\nwebhook = 'http://127.0.0.1:9000/hook'\n{QUICK_PROOFS}"
    );
    let site = Site::start("watching", &settings);
    let listener = site.network.inside(|| TcpListener::bind("127.0.0.1:9000")).unwrap().unwrap();
    listener.set_nonblocking(true).unwrap();
    let token = new_token(&site, &["prometheus"]);
    let rig = Rig::switch_on(
        &site,
        1,
        Inventory { cpu: "=cmd|x;@y\x1b[2J".into(), ..with_cards(&[0x2335]) },
    );
    rig.wait_for_state(&site, "up");
    let reading =
        |device: &str| Reading { device: device.into(), celsius: Some(91.0), watts: Some(150.0) };
    rig.says
        .send(FromAgent::Readings { readings: vec![reading("0000:01:00.0"), reading("\"\\\n} 1")] })
        .unwrap();
    let unit =
        json!({"name": "\"\\\x1b[2J", "state": "failed", "restarts": 5, "crash_looping": true});
    rig.says.send(FromAgent::Units { units: vec![serde_json::from_value(unit).unwrap()] }).unwrap();

    let refused = receive(&listener, 503);
    assert_eq!(receive(&listener, 200), refused, "what the webhook refused is sent again");
    assert_eq!(refused["text"], "rig-020000000001: degraded");
    assert_eq!(refused["events"][0]["detail"], r#""\\u{1b}[2J has failed"#);

    let stream = Process::start(
        &mut site.data.command(&["--json", "events", "--after", "0"]),
        &site.data.path("events.log"),
    )
    .unwrap();
    let log = eventually(PATIENCE, || {
        Some(stream.log()).filter(|log| log.contains("degraded") && log.ends_with('\n'))
    })
    .unwrap();
    let events =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(events.iter().zip(1..).all(|(event, id)| event["id"] == id));
    assert!(
        events.iter().any(|event| event["what"] == "proved")
            && events.contains(&refused["events"][0])
    );

    let csv = site.data.rigboot(&["node", "list", "--csv"]);
    assert_contains(&csv, r"'=cmd|x;'@y\u{1b}[2J");
    assert!(
        ![
            csv,
            site.data.rigboot(&["node", "list"]),
            site.data.rigboot(&["node", "show", "rig-020000000001"])
        ]
        .concat()
        .contains('\x1b')
    );

    let metrics = call(&site, &token, "/metrics", None).1;
    let labels = r#"node="rig-020000000001",group="default""#;
    for sample in [
        r#"rigboot_nodes{group="default",state="degraded"} 1"#.into(),
        format!("rigboot_node_crash_looping{{{labels}}} 1"),
        format!(r#"rigboot_gpu_passed{{{labels},device="0000:01:00.0",model="10de:2335"}} 1"#),
        format!(r#"rigboot_device_temperature_celsius{{{labels},device="0000:01:00.0"}} 91"#),
    ] {
        assert_contains(&metrics, &sample);
    }
    let rules = std::fs::read_to_string(project_file("examples/prometheus/alerts.yml")).unwrap();
    for name in rules
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("rigboot_"))
    {
        assert_contains(&metrics, &format!("\n{name}"));
    }
    site.data.write("metrics.txt", metrics);
    site.data.write("rigboot-token", token);
    let (promtool, examples) = (promtool(&site), project_file("examples/prometheus"));
    site.data.shell(&format!("cp {examples:?}/* .; {promtool:?} check metrics <metrics.txt; {promtool:?} check config prometheus.yml"));
}
