//! Chromium in a private network, driven through `fantoccini`.

use std::path::Path;

use fantoccini::actions::{InputSource, KeyAction, KeyActions};
use fantoccini::key::Key;
use fantoccini::wd::WebDriverCompatibleCommand;
use fantoccini::{Client, ClientBuilder};
use hyper::Method;
use hyper_util::client::legacy::connect::HttpConnector;
use rigboot_lab::{Network, Process};
use rigboot_tests::{TIMEOUT, eventually, wait_for_text};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use url::{ParseError, Url};

const DRIVER_PORT: u16 = 9515;

/// Chromium cannot use its sandbox as root, but it sees nothing except the private network.
const CHROMIUM_ARGUMENTS: [&str; 6] = [
    "--headless",
    "--no-sandbox",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size=1280,1000",
];

/// Takes the entries of the browser's console, for which the WebDriver standard has no command.
#[derive(Debug)]
struct TakeConsoleLog;

impl WebDriverCompatibleCommand for TakeConsoleLog {
    fn endpoint(&self, base: &Url, session: Option<&str>) -> Result<Url, ParseError> {
        base.join(&format!("session/{}/se/log", session.unwrap()))
    }

    fn method_and_body(&self, _: &Url) -> (Method, Option<String>) {
        (Method::POST, Some(json!({"type": "browser"}).to_string()))
    }
}

pub struct Browser {
    client: Client,
    runtime: Runtime,
    _driver: Process,
}

impl Browser {
    /// The driver's log goes into `directory`, which is also the browser's home.
    pub fn open(network: &Network, directory: &Path) -> Self {
        let mut command = network.command("chromedriver");
        command.arg(format!("--port={DRIVER_PORT}")).env("HOME", directory);
        let mut driver = Process::start(&mut command, &directory.join("chromedriver.log")).unwrap();
        wait_for_text("started successfully", || {
            driver.require_running().unwrap();
            driver.log()
        });
        // The client connects from the runtime's worker thread. That thread is started inside the
        // network namespace, and stays there.
        let start_runtime =
            || tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = network.inside(start_runtime).unwrap().unwrap();
        let capabilities = [
            ("goog:chromeOptions".into(), json!({"args": CHROMIUM_ARGUMENTS})),
            ("goog:loggingPrefs".into(), json!({"browser": "SEVERE"})),
        ];
        let connecting = runtime.spawn(async move {
            let mut builder = ClientBuilder::new(HttpConnector::new());
            builder.capabilities(capabilities.into_iter().collect());
            builder.connect(&format!("http://127.0.0.1:{DRIVER_PORT}")).await.unwrap()
        });
        Self { client: runtime.block_on(connecting).unwrap(), runtime, _driver: driver }
    }

    #[track_caller]
    pub fn go_to(&self, url: &str) {
        self.runtime.block_on(self.client.goto(url)).unwrap();
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.runtime.block_on(self.client.execute(&script, Vec::new())).unwrap()
    }

    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        let held = eventually(TIMEOUT / 5, || {
            (self.evaluate(&format!("Boolean({expression})")) == true).then_some(())
        });
        assert!(
            held.is_some(),
            "never true: {expression}\n{}\n{:?}",
            self.evaluate("document.body.innerText"),
            self.take_errors()
        );
    }

    #[track_caller]
    pub fn wait_for_text(&self, text: &str) {
        self.wait_until(&format!("document.body.innerText.includes({})", json!(text)));
    }

    pub fn type_text(&self, text: &str) {
        let mut keyboard = KeyActions::new("keyboard".into());
        for value in text.chars() {
            keyboard = keyboard.then(KeyAction::Down { value }).then(KeyAction::Up { value });
        }
        self.runtime.block_on(self.client.perform_actions(keyboard)).unwrap();
    }

    pub fn press(&self, key: Key) {
        self.type_text(&key);
    }

    /// Presses Tab until the focus is on a link or a button whose label has this start.
    #[track_caller]
    pub fn tab_to(&self, start: &str) {
        let label = "(document.activeElement.matches('a, button') ? document.activeElement.ariaLabel ?? document.activeElement.innerText : '')";
        let is_there = |_| {
            self.press(Key::Tab);
            self.evaluate(label).as_str().unwrap().starts_with(start)
        };
        assert!((0..60).any(is_there), "the keyboard does not reach {start:?}");
    }

    /// Follows a link or presses a button, by the keyboard alone.
    #[track_caller]
    pub fn activate(&self, start_of_label: &str) {
        self.tab_to(start_of_label);
        self.press(Key::Enter);
    }

    /// Returns what scripts have thrown and the content policy has blocked since the last call.
    fn take_errors(&self) -> Vec<String> {
        let entries = self.runtime.block_on(self.client.issue_cmd(TakeConsoleLog)).unwrap();
        let own = entries.as_array().unwrap().iter().filter(|entry| entry["source"] != "network");
        own.map(|entry| entry["message"].to_string()).collect()
    }

    /// Logs an error of its own, to show that the page's errors would have been seen.
    #[track_caller]
    pub fn assert_no_errors(&self) {
        self.evaluate("console.error('the last error')");
        let mut errors = Vec::new();
        wait_for_text("the last error", || {
            errors.extend(self.take_errors());
            errors.concat()
        });
        assert_eq!(errors.len(), 1, "{errors:#?}");
    }

    pub fn screenshot(&self, path: &Path) {
        std::fs::write(path, self.runtime.block_on(self.client.screenshot()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Killing the driver alone would leave Chromium running.
        let _ = self.runtime.block_on(self.client.clone().close());
    }
}
