//! `rigboot volume create` from a registry, a Dockerfile and pip.

use std::fs;
use std::process::{Command, Stdio};

use rigboot_lab::{Network, Process};
use rigboot_tests::containers::{debian_image, docker};
use rigboot_tests::volume_builds::{
    LAYOUT, UserVolumes, create, create_command, created_by, has_draft, run_in_mounted,
};
use rigboot_tests::{
    Data, assert_contains, failure_of, outputs_of, program, target_path, wait_for_text, wait_until,
};

use crate::registry::{self, REGISTRY, STORED_LOGIN};

const SUDO_UID: &str = "60123";

#[test]
fn a_listed_user_pulls_an_image_with_her_own_login() {
    let lab = UserVolumes::start("volume-users-registry");
    let data = &lab.site.data;
    let _registry = registry::start(data, |program| lab.site.network.command(program));
    data.shell(&format!(
        "{LAYOUT} echo 1 >a && tar -czf a.tar.gz a && layout one amd64 a.tar.gz && chmod -R a+rX one"
    ));
    let pull = format!("rigboot --json volume create app --image {REGISTRY}/app");
    let script = format!(
        "skopeo login --authfile ~/.docker/config.json --tls-verify=false -u alice -p 'open sesame' {REGISTRY} >&2
        skopeo copy --authfile ~/.docker/config.json --dest-tls-verify=false oci:/mnt/one docker://{REGISTRY}/app >&2
        {pull}; find .cache -type f ! -name .lock"
    );
    let version = created_by(&mut lab.as_user("ml1", &script));
    assert_eq!(run_in_mounted(data, &version, "stat -c '%a %u' .; cat a"), "700 41001\n1\n");
    assert_contains(&failure_of(&mut lab.as_user("ml2", &pull)), "log in with");
}

#[test]
fn an_image_is_pulled_with_the_callers_docker_login_however_it_is_stored() {
    let data = Data::empty("volume-registry");
    let network = Network::new(None).unwrap();
    let on_host = |program| network.command(program);
    let _registry = registry::start(&data, on_host);
    data.shell(&format!(
        "{LAYOUT} echo 1 >a && tar -czf a.tar.gz a && echo 2 >b && tar --zstd -cf b.tar.zst b
        layout one amd64 a.tar.gz && layout two amd64 a.tar.gz b.tar.zst && layout arm arm64 a.tar.gz"
    ));
    registry::push(&data, on_host, "one", "team/app:1");
    registry::push(&data, on_host, "arm", "team/arm");

    // Other users can reach this folder. It is the home of the user who calls sudo.
    let outside = tempfile::tempdir().unwrap();
    let home = Data(outside.path().into());
    home.write(
        "docker-credential-test",
        format!(
            r#"#!/bin/sh
            [ "$(id -u) $1 $(cat)" = "${{SUDO_UID:-0}} get {REGISTRY}" ] || exit 1
            echo '{{"Username": "alice", "Secret": "open sesame"}}'"#
        ),
    );
    home.shell(&format!(
        r#"chmod 755 . docker-credential-test; echo "alice:x:{SUDO_UID}:{SUDO_UID}::$PWD:/bin/sh" >passwd"#
    ));
    let pull = |image: &str, variables: &[(&str, &str)]| {
        let mut command = network.command("unshare");
        command.args(["--mount", "sh", "-ec", r#"mount --bind "$0" /etc/passwd; exec "$@""#]);
        command.arg(home.path("passwd")).arg(program("rigboot"));
        command.args([
            "--json",
            "volume",
            "create",
            "app",
            "--image",
            &format!("{REGISTRY}/{image}"),
        ]);
        command.env_clear().env("RIGBOOT_DATA", &data.0).env("HOME", data.path("root"));
        command.env("PATH", format!("{}:/usr/bin:/bin", home.0.display()));
        command.envs(variables.iter().copied()).current_dir(&data.0);
        command
    };
    assert_contains(
        &failure_of(&mut pull("team/app:1", &[])),
        "log in with `docker login 127.0.0.1:5000`",
    );

    data.write("elsewhere/config.json", STORED_LOGIN);
    let first = created_by(&mut pull("team/app:1", &[("DOCKER_CONFIG", "elsewhere")]));
    assert_eq!(first["squashfs"], create(&data, "one --image one")["squashfs"]);
    assert_eq!(first["source"], "image 127.0.0.1:5000/team/app:1");

    let by_registry =
        format!(r#"{{"credsStore": "absent", "credHelpers": {{"{REGISTRY}": "test"}}}}"#);
    for (owner, variables) in [(&data.path("root"), &[][..]), (&home.0, &[("SUDO_UID", SUDO_UID)])]
    {
        for config in [STORED_LOGIN, r#"{"credsStore": "test"}"#, &by_registry] {
            Data(owner.clone()).write(".docker/config.json", config);
            let again = outputs_of(&mut pull("team/app:1", variables));
            assert!(
                again.code == Some(0) && !again.stderr.contains("pulling"),
                "{config}: {again:?}"
            );
        }
        fs::remove_dir_all(owner.join(".docker")).unwrap();
    }

    data.write("root/.docker/config.json", STORED_LOGIN);
    registry::push(&data, on_host, "two", "team/app:1");
    let second = created_by(&mut pull("team/app:1", &[]));
    assert_eq!(run_in_mounted(&data, &second, "cat a b"), "1\n2\n");
    assert_contains(&failure_of(&mut pull("team/arm", &[])), "the image is for linux/arm64");
    assert_contains(&failure_of(&mut pull("team/absent", &[])), "manifest unknown");
    assert!(!has_draft(&data));
}

#[test]
fn a_dockerfile_is_built_and_cached_and_a_failed_or_killed_build_leaves_no_image() {
    const TAG: &str = "localhost/rigboot-volume:test-dockerfile";
    const LINE: &str = "test-dockerfile --dockerfile app/Dockerfile";
    let data = Data::empty("volume-dockerfile");
    let _ = docker(&format!("rmi {TAG}"));
    // The label tells this run's images from those of other tests.
    let label = format!("rigboot-test={}", std::process::id());
    // Docker lists images of the same second in any order.
    let made = |kind: &str| {
        let ids = docker(&format!("{kind} ls --all --quiet --filter label={label}")).unwrap();
        String::from_iter(std::collections::BTreeSet::from_iter(ids.split_inclusive('\n')))
    };
    let write_steps = |last: &str| {
        let start = format!("FROM {}\r\nLABEL {label}\r\nWORKDIR /app\r\nCOPY . .", debian_image());
        data.write("app/Dockerfile", format!("\u{feff}{start}\r\n{last}\r\n"));
    };
    data.write("app/.dockerignore", "*.key\nDockerfile\n");
    data.shell("cd app && mkdir sub && touch a.key sub/b.key && touch -d @1790000000 main.py");
    write_steps("ENV A=b\nRUN rm /usr/bin/mawk && chown 12:34 main.py");
    let version = create(&data, LINE);
    run_in_mounted(
        &data,
        &version,
        r#"[ "$(chroot . find app -name '*.key')" = app/sub/b.key ]
        [ "$(stat -c '%u:%g %Y' app/main.py)" = '12:34 1790000000' ]
        [ ! -e usr/bin/mawk ]
        grep '"A": "b"' .rigboot-image.json
        grep '"working_directory": "/app"' .rigboot-image.json"#,
    );
    let again = outputs_of(&mut create_command(&data, LINE));
    assert!(again.code == Some(0) && !again.stderr.contains("compressing"), "{again:?}");
    docker(&format!("save --output {} {TAG}", data.path("saved.tar").display())).unwrap();
    assert_eq!(create(&data, "saved --image saved.tar")["squashfs"], version["squashfs"]);

    let images = made("image");
    write_steps("RUN touch /new\nRUN echo last words; false");
    assert_contains(&failure_of(&mut create_command(&data, LINE)), "| last words");
    assert_eq!((made("image"), made("container")), (images.clone(), String::new()));

    write_steps("RUN touch /new\nRUN sleep 600");
    let log = fs::File::create(data.path("killed.log")).unwrap();
    let mut build = create_command(&data, LINE).stdout(Stdio::null()).stderr(log).spawn().unwrap();
    wait_for_text("RUN sleep", || fs::read_to_string(data.path("killed.log")).unwrap());
    assert_ne!(made("image"), images);
    build.kill().unwrap();
    build.wait().unwrap();
    wait_until("the killed build's files, container and images are gone", || {
        !has_draft(&data) && made("container").is_empty() && made("image") == images
    });
    assert_eq!(data.manifest("volumes/test-dockerfile/current"), version);
    docker(&format!("rmi {TAG}")).unwrap();
    assert_eq!(made("image"), "");
}

/// Writes the wheel `$1` into the folder `$2`. Its script prints its name.
const WHEEL: &str = r#"
    wheel() {
        local info=$1-1.dist-info
        mkdir -p "$2" "src-$1/$info" && pushd "src-$1" >/dev/null
        echo "def main(): print('$1')" >"$1.py"
        printf 'Metadata-Version: 2.1\nName: %s\nVersion: 1\n' "$1" >"$info/METADATA"
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >"$info/WHEEL"
        printf '[console_scripts]\n%s = %s:main\n' "$1" "$1" >"$info/entry_points.txt"
        touch "$info/RECORD"
        python3 -m zipfile -c "../$2/$1-1-py3-none-any.whl" ./* && popd >/dev/null
    }
"#;

/// A build back end, which compiles a program and notes who ran it.
const BACK_END: &str = r#"
import os, subprocess, zipfile
def build_wheel(folder, *_, **__):
    subprocess.run(["gcc", "-fopenmp", "-xc", "-o", "compiled", "-"], input=b"int main() {}", check=True)
    with zipfile.ZipFile(f"{folder}/source-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("source.py", f"BUILT_BY = {os.getuid()}")
        wheel.writestr("source-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: source\nVersion: 1")
        wheel.writestr("source-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("source-1.dist-info/RECORD", "")
    return "source-1-py3-none-any.whl"
"#;

/// Serves the current folder over TLS, to those who know the password.
const INDEX: &str = r#"
import base64, http.server, ssl
class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"alice:sesame-9f2c").decode():
            return super().do_GET()
        self.send_error(401)
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("../index.crt", "../index.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, "serving", flush=True)
server.serve_forever()
"#;

#[test]
fn pip_installs_from_a_private_index_and_local_files_and_stores_bytecode_but_no_password() {
    let data = Data::empty("volume-pip");
    // The Debian root stays between runs.
    fs::create_dir_all(target_path("test-builds-python")).unwrap();
    std::os::unix::fs::symlink(target_path("test-builds-python"), data.layout().cache()).unwrap();

    data.write(
        "project/source/pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'build'\nbackend-path = ['.']",
    );
    data.write("project/source/build.py", BACK_END);
    data.write("common/base.txt", "-f wheels\nlinked\n");
    data.shell(&format!(
        r#"{WHEEL} umask 077
        wheel indexed index/indexed && wheel beside project && wheel linked common/wheels
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=index -addext subjectAltName=DNS:localhost \
            -keyout index.key -out index.crt 2>/dev/null
        printf '%s\r\n' '-r ../common/base.txt' indexed ./beside-1-py3-none-any.whl ./source |
            iconv -t UTF-16 >project/requirements.txt"#
    ));
    let mut serve = Command::new("setpriv");
    serve.args(["--pdeathsig", "KILL", "python3"]);
    serve.args(["-c", INDEX]).current_dir(data.path("index"));
    let index = Process::start(&mut serve, &data.path("index.log")).unwrap();
    let log = wait_for_text("serving", || index.log());
    let (port, certificate) = (log.split(' ').next().unwrap(), data.path("index.crt"));
    data.write(
        "home/.config/pip/pip.conf",
        format!(
            "[global]\nindex-url = https://alice:sesame-9f2c@localhost:{port}\ncert = {}
[install]\nuser = yes",
            certificate.display()
        ),
    );
    let pip = |file: &str| {
        let mut command = Command::new(program("rigboot"));
        command.args(["--json", "volume", "create", "python", "--pip", file]).current_dir(&data.0);
        // Only the Debian mirror is outside this machine.
        command.env_clear().envs(std::env::vars().filter(|(name, _)| name == "http_proxy"));
        command.env("RIGBOOT_DATA", &data.0).env("HOME", data.path("home"));
        command
    };
    let version = created_by(&mut pip("project/requirements.txt"));
    let said = run_in_mounted(
        &data,
        &version,
        r#"path=$(sed -n 's/.*"PATH": "\(.*\)".*/\1/p' .rigboot-image.json)
        run() { chroot --userspec=1234:1234 . /usr/bin/env -i PATH="$path" "$@"; }
        run sh -c 'indexed; beside; linked'
        run python -c 'import source, ssl, ctypes; ctypes.CDLL("libgomp.so.1"); print(source.BUILT_BY)'
        run python -v -c 'import indexed, json, asyncio' 2>../imports
        grep -q "json/__pycache__/__init__.*pyc matches" ../imports
        grep -q "__pycache__/indexed.*pyc matches" ../imports
        grep -c -e 'is stale' -e 'could not create' ../imports || true
        find opt ! -user 0 | wc -l
        { grep -rlF -e sesame-9f2c -e "$(sed -n 2p ../index.crt)" etc home opt root tmp var || true; } | wc -l"#,
    );
    assert_eq!(said, "indexed\nbeside\nlinked\n65533\n0\n0\n0\n");
    let again = outputs_of(&mut pip("project/requirements.txt"));
    assert_eq!((again.code, again.stderr.as_str()), (Some(0), ""));

    data.write("common/base.txt", "-f wheels\nabsent\n");
    let refusal = failure_of(&mut pip("project/requirements.txt"));
    assert_contains(&refusal, "No matching distribution found for absent");
    assert!(!refusal.contains("sesame"), "{refusal}");
    for (text, complaint) in [
        ("\n./gone.whl", "bad.txt:2: cannot read"),
        ("-r bad.txt", "bad.txt:1: the files include one another"),
    ] {
        assert_contains(&failure_of(&mut pip(&data.write("bad.txt", text))), complaint);
    }
    assert_eq!(data.manifest("volumes/python/current"), version);
    assert!(!has_draft(&data));
}
