//! Chromium in a private network, driven by WebDriver.

use std::path::Path;

use rigboot_lab::{Network, Process, output_of};
use serde_json::{Value, json};

use crate::{PATIENCE, eventually};

/// WebDriver's names for keys.
pub const ENTER: &str = "\u{e007}";
const TAB: &str = "\u{e004}";
pub const RIGHT: &str = "\u{e014}";

pub struct Browser<'a> {
    network: &'a Network,
    session: String,
    _driver: Process,
}

fn request(network: &Network, method: &str, path: &str, body: &Value) -> anyhow::Result<Value> {
    let mut curl = network.command("curl");
    curl.args([
        "--silent",
        "--show-error",
        "--fail-with-body",
        "--noproxy",
        "*",
        "--request",
        method,
    ]);
    curl.args(
        (method == "POST").then(|| ["--json".into(), body.to_string()]).into_iter().flatten(),
    );
    Ok(serde_json::from_str::<Value>(&output_of(
        curl.arg(format!("http://127.0.0.1:9515{path}")),
    )?)?["value"]
        .take())
}

impl<'a> Browser<'a> {
    pub fn open(network: &'a Network, directory: &Path) -> Self {
        let mut driver = Process::start(
            network.command("chromedriver").arg("--port=9515"),
            &directory.join("chromedriver.log"),
        )
        .unwrap();
        let answers = || {
            driver.require_running().unwrap();
            request(network, "GET", "/status", &Value::Null).ok()
        };
        eventually(PATIENCE, answers).unwrap();
        // As root it has no sandbox, and it sees nothing but the private network.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--no-proxy-server",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--window-size=1280,1000",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session =
            request(network, "POST", "/session", &json!({"capabilities": {"alwaysMatch": wanted}}))
                .unwrap();
        Self {
            network,
            session: format!("/session/{}", session["sessionId"].as_str().unwrap()),
            _driver: driver,
        }
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        request(self.network, "POST", &format!("{}/{path}", self.session), &body).unwrap()
    }

    pub fn go_to(&self, url: &str) {
        self.post("url", json!({"url": url}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        let held = eventually(PATIENCE / 5, || {
            (self.evaluate(&format!("Boolean({expression})")) == true).then_some(())
        });
        assert!(
            held.is_some(),
            "never true: {expression}\n{}\n{:?}",
            self.evaluate("document.body.innerText"),
            self.errors()
        );
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        self.wait_until(&format!("document.body.innerText.includes({})", json!(text)));
    }

    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({"type": stroke, "value": key}))
        });
        self.post("actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)}]}));
    }

    /// Presses Tab until the focus is on something whose label or text starts like this.
    #[track_caller]
    pub fn tab_to(&self, start: &str) {
        let label = "(document.activeElement.matches('a, button') ? document.activeElement.ariaLabel ?? document.activeElement.innerText : '')";
        let is_there = |_| {
            self.press(TAB);
            self.evaluate(label).as_str().unwrap().starts_with(start)
        };
        assert!((0..60).any(is_there), "the keyboard does not reach {start:?}");
    }

    /// What scripts threw and the content policy blocked, since the last call.
    pub fn errors(&self) -> Vec<String> {
        let entries = self.post("se/log", json!({"type": "browser"}));
        let own = entries.as_array().unwrap().iter().filter(|entry| entry["source"] != "network");
        own.map(|entry| entry["message"].to_string()).collect()
    }

    pub fn screenshot(&self, png: &Path) {
        let image =
            request(self.network, "GET", &format!("{}/screenshot", self.session), &Value::Null)
                .unwrap();
        std::fs::write(png, image.as_str().unwrap()).unwrap();
        output_of(
            std::process::Command::new("sh")
                .args(["-ec", r#"base64 -d "$0" >"$0~"; mv "$0~" "$0""#])
                .arg(png),
        )
        .unwrap();
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        let _ = request(self.network, "DELETE", &self.session, &Value::Null);
    }
}
