//! A head without sockets, and the nodes that call it.

use std::net::Ipv4Addr;
use std::path::Path;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{Request, StatusCode};
use rigboot_api::{NewRelease, paths};
use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::wire::{self, Stage};
use rigboot_formats::{Blob, DataDir, Mac};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tower::ServiceExt;

use crate::booter::samples;
use crate::clock::{Now, unix_ms};
use crate::config::{ConfigSource, Overrides};
use crate::model::boot::Boot;
use crate::model::lease::Lease;
use crate::model::proof::ProofRecord;
use crate::model::start::HeadStart;
use crate::net::http::Endpoints;
use crate::serve::Parts;
use crate::state::links::LinkCommand;
use crate::state::live_config::LiveConfig;
use crate::store::boots;

/// The subnet is on loopback, so that nothing which the head might send can leave the machine.
const NETWORK: &str = "[[network]]\nsubnet = '127.5.0.0/24'\nrouter = '127.5.0.254'\n";

pub fn mac(node: u8) -> Mac {
    Mac([2, 0, 0, 0, 0, node])
}

fn address(node: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 5, 0, node)
}

pub fn seconds_from_now(seconds: u64) -> Now {
    Now { unix_ms: unix_ms() + seconds * 1000, ..Now::read() }
}

pub struct Answer {
    pub status: StatusCode,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, StatusCode::OK, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        let body: Value = serde_json::from_str(&self.text).unwrap();
        let has_cause = body["error"].as_str().is_some_and(|error| error.contains(cause));
        assert!(self.status == status && has_cause, "{}: {}", self.status, self.text);
    }
}

/// A caller of the routes. Without `ends`, it is on the head's Unix socket.
#[derive(Clone)]
pub struct Client {
    routes: Router,
    pub ends: Option<Endpoints>,
    pub token: Option<String>,
}

impl Client {
    pub async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, Body::empty()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, body.to_string().into()).await
    }

    pub async fn send(&self, method: &str, path: &str, body: Body) -> Answer {
        let mut request = Request::builder().method(method).uri(path);
        request = request.header(CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some(ends) = self.ends {
            request = request.extension(ends);
        }
        let response = self.routes.clone().oneshot(request.body(body).unwrap()).await.unwrap();
        let status = response.status();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        Answer { status, text: String::from_utf8(body.into()).unwrap() }
    }
}

/// A node whose agent is connected, for as long as this value lives.
pub struct RunningNode {
    pub boot: Boot,
    pub client: Client,
    pub commands: mpsc::Receiver<LinkCommand>,
}

pub struct TestHead {
    pub parts: Parts,
    /// This client is an operator on the head itself.
    pub api: Client,
    node_routes: Router,
    directory: TempDir,
}

impl TestHead {
    /// The head has these further settings, and has promoted release 1.
    pub async fn start(settings: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        write_settings(directory.path(), settings);
        std::fs::create_dir(DataDir::new(&directory).state()).unwrap();
        let head = Self::open(directory, 0).await;
        head.build_image("first");
        head.parts.releases.ensure_first().await.unwrap();
        head
    }

    /// Returns a head that has only the data directory in common with this one.
    pub async fn restart(self) -> Self {
        self.flush().await;
        Self::open(self.directory, unix_ms()).await
    }

    async fn open(directory: TempDir, started_ms: u64) -> Self {
        let data = DataDir::new(&directory);
        let config = LiveConfig::load(ConfigSource::new(&data, Overrides::default())).unwrap();
        let parts = Parts::build(&data, config, HeadStart::at(started_ms)).await.unwrap();
        let servers = parts.node_servers();
        let api = Client { routes: parts.api_routes(), ends: None, token: None };
        Self { parts, api, node_routes: servers.boot_routes.merge(servers.node_routes), directory }
    }

    /// Waits until every queued write is on disk.
    pub async fn flush(&self) {
        self.parts.store.run(|_| Ok(())).await.unwrap();
    }

    pub fn write_settings(&self, settings: &str) {
        write_settings(self.directory.path(), settings);
    }

    pub fn build_image(&self, contents: &str) -> Blob {
        let file = self.directory.path().join("built");
        files::replace(&file, 0o644, contents).unwrap();
        let artifacts = Artifacts::in_data_dir(&self.parts.data);
        let blob = artifacts.add_file(&file).unwrap();
        artifacts.put_image(&samples::image(blob)).unwrap();
        blob
    }

    pub async fn create_release(&self, contents: &str) -> u32 {
        self.build_image(contents);
        let request = NewRelease::default();
        self.parts.releases.create(request).await.unwrap()
    }

    /// The client calls the API over TCP.
    pub fn remote_api(&self, token: Option<String>) -> Client {
        Client { token, ends: self.client_at(1).ends, ..self.api.clone() }
    }

    /// The client is root on the machine with this node's address.
    pub fn client_at(&self, node: u8) -> Client {
        let ends = Endpoints { remote: address(node), remote_port: 1000, local: address(250) };
        Client { routes: self.node_routes.clone(), ends: Some(ends), token: None }
    }

    /// Gives the node its lease, and returns the iPXE script that it then gets.
    pub async fn ask_for_script(&self, node: u8) -> String {
        let lease = Lease { mac: mac(node), address: address(node), expires: 1 << 40 };
        self.parts.leases.save(lease).await.unwrap();
        let answer = self.client_at(node).get(&script_path(node)).await;
        assert_eq!(answer.status, StatusCode::OK, "{}", answer.text);
        answer.text
    }

    pub async fn latest_boot(&self, node: u8) -> Boot {
        self.parts.boots.of_node(mac(node)).await.unwrap().remove(0)
    }

    /// Takes a node through its boot, up to a proof that `passes` or fails.
    pub async fn boot(&self, node: u8, passes: bool) -> RunningNode {
        self.ask_for_script(node).await;
        let boot = self.latest_boot(node).await;
        let mut client = self.client_at(node);
        let welcome = client.post(wire::REGISTER_PATH, registration(&boot)).await.json();
        client.token = welcome["token"].as_str().map(String::from);
        client.post(wire::REPORT_PATH, report(Stage::Ready, "reached")).await.json();
        let commands = self.parts.links.open(boot.mac, boot.number);

        let proof = ProofRecord {
            passed: Some(passes),
            concluded_ms: Some(unix_ms()),
            ..Default::default()
        };
        let problem = (!passes).then(|| "cpu: wrong".to_owned());
        let judge = move |database: &_| {
            boots::set_proof(database, boot.number, &proof)?;
            boots::set_verdict(database, boot.number, problem.as_ref())
        };
        self.parts.store.run(judge).await.unwrap();
        RunningNode { boot, client, commands }
    }

    pub async fn show(&self, node: u8) -> Value {
        self.api.get(&paths::fill(paths::NODE, &[&mac(node)])).await.json()
    }
}

fn write_settings(data: &Path, settings: &str) {
    files::replace(DataDir::new(data).settings_file(), 0o644, format!("{NETWORK}{settings}"))
        .unwrap();
}

pub fn script_path(node: u8) -> String {
    format!("/boot/v1/scripts/ipxe/{}", mac(node).dashed())
}

pub fn registration(boot: &Boot) -> Value {
    json!({"boot": boot.id, "mac": boot.mac, "inventory": wire::Inventory::default()})
}

pub fn report(stage: Stage, outcome: &str) -> Value {
    json!({"events": [{"stage": stage, "outcome": outcome, "detail": "as the node says"}]})
}
