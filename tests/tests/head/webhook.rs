//! The webhook, with a receiver on loopback in the head's network namespace.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rigboot_delivery::pinned_tls;
use rigboot_lab::Process;
use rigboot_tests::agent::{QUICK_PROOFS, Rig};
use rigboot_tests::{Data, Site, TIMEOUT, eventually};
use serde_json::Value;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

pub fn settings(scheme: &str) -> String {
    format!(
        "allow_other_dhcp = true\n[health]\nwebhook = '{scheme}://127.0.0.1:9000/hook'\n{QUICK_PROOFS}"
    )
}

pub fn listen(site: &Site) -> TcpListener {
    let listener = site.network.inside(|| TcpListener::bind("127.0.0.1:9000")).unwrap().unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

pub fn accept(listener: &TcpListener) -> TcpStream {
    eventually(TIMEOUT, || listener.accept().ok()).unwrap().0
}

/// Answers one request with `status`, and returns its body.
pub fn receive(stream: impl Read + Write, status: u16) -> Value {
    let mut reader = BufReader::new(stream);
    let headers = Vec::from_iter(
        (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
    );
    let length = headers
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok())
        .unwrap();
    let mut body = vec![0; length];
    reader.read_exact(&mut body).unwrap();
    write!(reader.get_mut(), "HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n").unwrap();
    serde_json::from_slice(&body).unwrap()
}

/// Writes a self-signed certificate to `NAME.pem`, and returns a TLS server that presents it.
fn tls_server(data: &Data, name: &str) -> ServerConnection {
    data.shell(&format!(
        "openssl req -x509 -newkey ed25519 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    ));
    let certificate = CertificateDer::from_pem_file(data.path(format!("{name}.pem"))).unwrap();
    let key = PrivateKeyDer::from_pem_file(data.path(format!("{name}.key"))).unwrap();
    let config = ServerConfig::builder_with_provider(Arc::new(pinned_tls::provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap();
    ServerConnection::new(Arc::new(config)).unwrap()
}

#[test]
fn a_failure_reaches_the_webhook_and_the_event_stream() {
    let site = Site::start_with_filler("webhook", &settings("http"));
    let listener = listen(&site);
    let _rig = Rig::degraded_with_awkward_texts(&site);

    let refused = receive(accept(&listener), 503);
    assert_eq!(receive(accept(&listener), 200), refused, "what the webhook refused is sent again");
    assert_eq!(refused["text"], "rig-020000000001: degraded");
    assert_eq!(refused["events"][0]["detail"], r#""\\u{1b}[2J has failed"#);

    let stream = Process::start(
        &mut site.data.command(&["--json", "events", "--after", "0"]),
        &site.data.path("events.log"),
    )
    .unwrap();
    let log = eventually(TIMEOUT, || {
        Some(stream.log()).filter(|log| log.contains("degraded") && log.ends_with('\n'))
    })
    .unwrap();
    let events =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(events.iter().zip(1..).all(|(event, id)| event["id"] == id), "{log}");
    assert!(events.iter().any(|event| event["what"] == "proved"), "{log}");
    assert!(events.contains(&refused["events"][0]), "{log}");
}

#[test]
fn an_https_webhook_gets_failures_only_with_a_certificate_that_the_machine_trusts() {
    let mut site = Site::new(Data::with_filler("webhook-https"), &settings("https"));
    let trusted = tls_server(&site.data, "trusted");
    let mut unknown = tls_server(&site.data, "unknown");
    let mut serve = site.command(&["serve"]);
    site.start_head_as(serve.env("SSL_CERT_FILE", site.data.path("trusted.pem")));
    let listener = listen(&site);
    let _rig = Rig::degraded_with_awkward_texts(&site);

    unknown.complete_io(&mut accept(&listener)).unwrap_err();
    site.wait_for_log("UnknownIssuer");
    let message = receive(StreamOwned::new(trusted, accept(&listener)), 200);
    assert_eq!(message["text"], "rig-020000000001: degraded");
}
