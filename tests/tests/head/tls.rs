//! The API and the dashboard on an address that is not loopback.

use rigboot_tests::{Checks, HEAD_ADDRESS, Outputs, Site, assert_contains, outputs_of};

use crate::browser::Browser;

fn settings(api: &str) -> String {
    format!("allow_other_dhcp = true\n[api]\nlisten = '0.0.0.0:8473'\n{api}")
}

/// Asks for the head's status, as a client that trusts only the certificate in `trusted`.
fn fetch(site: &Site, base: &str, trusted: &str, token: &str) -> Outputs {
    let mut curl = site.network.command("curl");
    curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--oauth2-bearer", token]);
    curl.args(["--resolve", &format!("head.example:8473:{HEAD_ADDRESS}"), "--cacert"]);
    outputs_of(curl.arg(site.data.path(trusted)).arg(format!("{base}:8473/api/v1/status")))
}

fn save_certificate(site: &Site, file: &str) -> String {
    let certificate = site.data.rigboot(&["certificate"]);
    site.data.write(file, &certificate);
    certificate
}

#[test]
fn off_loopback_the_api_speaks_only_tls_with_a_certificate_that_clients_can_trust() {
    let mut site = Site::start_with_filler("tls-own", &settings(""));
    let token = site.data.new_token(&["me", "--admin"]);
    let certificate = save_certificate(&site, "head.pem");
    let by_address = format!("https://{HEAD_ADDRESS}");
    site.kill_head();
    site.start_head();

    let mut checks = Checks::default();
    checks.run("the certificate outlasts a restart, and its key stays private", || {
        assert_contains(&fetch(&site, &by_address, "head.pem", &token).stdout, r#""admin":true"#);
        assert!(!certificate.contains("PRIVATE"), "{certificate}");
        assert_eq!(site.data.shell("stat -c %a state/keys/api.pem"), "600\n");
    });
    checks.run("the fingerprint is the one that other programs show", || {
        let digest = site.data.shell("openssl x509 -in head.pem -outform der | sha256sum");
        assert_contains(&site.data.messages(&["certificate"]), &digest[..64]);
    });
    checks.run("plain HTTP gets advice, and no service even with a valid token", || {
        let answer = fetch(&site, &format!("http://{HEAD_ADDRESS}"), "head.pem", &token);
        assert_contains(&answer.stdout, "use https:// in place of http://, and replace your token");
        assert_contains(&answer.stderr, "400");
    });
    checks.run("loopback takes both", || {
        for base in ["http://127.0.0.1", "https://127.0.0.1"] {
            assert_contains(&fetch(&site, base, "head.pem", &token).stdout, r#""admin":true"#);
        }
    });
    checks.run("a browser that has been told to trust the certificate opens the dashboard", || {
        site.data.shell(
            "mkdir -p .pki/nssdb; certutil -d sql:.pki/nssdb -N --empty-password
            certutil -d sql:.pki/nssdb -A -t P,, -n rigboot -i head.pem",
        );
        let browser = Browser::open(&site.network, &site.data.0);
        browser.go_to(&format!("{by_address}:8473/#token={token}"));
        browser.wait_for_text("● live");
        browser.assert_no_errors();
    });
    checks.run("a further name gets a new certificate", || {
        let by_name = || fetch(&site, "https://head.example", "head.pem", &token);
        assert_contains(&by_name().stderr, "head.example");
        site.configure(&settings("names = ['Head.Example']"));
        site.wait_for_log("configuration applied");
        assert_ne!(save_certificate(&site, "head.pem"), certificate);
        assert_contains(&by_name().stdout, r#""admin":true"#);
    });
}

#[test]
fn the_operators_certificate_is_followed_through_a_renewal_and_a_faulty_one_stops_nothing() {
    let site = Site::start_with_filler(
        "tls-operator",
        &settings("names = ['head.example']\ncertificate = 'api.crt'\nkey = 'api.key'"),
    );
    let token = site.data.new_token(&["me"]);
    let status = |trusted| fetch(&site, "https://head.example", trusted, &token).both();
    assert_contains(&site.head_log(), "the API uses the head's own certificate");
    let check = outputs_of(&mut site.command(&["check"]));
    assert_eq!(check.code, Some(0));
    assert_contains(&check.stdout, "config/api.crt: No such file");
    save_certificate(&site, "own.pem");
    assert_contains(&status("own.pem"), "config/api.crt: No such file");

    site.data.shell(
        "for name in first second; do
            openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=$name -keyout $name.key \
                -addext subjectAltName=DNS:head.example -out $name.crt
        done
        cp first.crt config/api.crt; cp first.key config/api.key",
    );
    assert_contains(&status("first.crt"), r#""warnings":[]"#);
    site.data.shell("mv second.key config/api.key");
    assert_contains(&status("first.crt"), "do not go together");
    site.data.shell("cp second.crt renewed; mv renewed config/api.crt");
    assert_contains(&status("second.crt"), r#""warnings":[]"#);
}
