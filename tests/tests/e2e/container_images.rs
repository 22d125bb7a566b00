//! Profiles that start from a container image.

use rigboot_lab::{Boot, MachineSpec};
use rigboot_tests::{Data, Site, assert_contains, containers, debian};
use serde_json::Value;

fn listing(data: &Data, image: &Value) -> String {
    data.shell(&format!("unsquashfs -l {}", data.blob_path(&image["root"]).display()))
}

/// Makes the OCI layout `oci`, with the named tars as its layers.
fn write_layout(data: &Data, layers: &str) {
    data.shell(&format!(
        r#"rm -rf oci && mkdir -p oci/blobs/sha256
        add() {{ sum=$(sha256sum <"$1" | cut -c -64); cp "$1" "oci/blobs/sha256/$sum"; echo "{{\"digest\": \"sha256:$sum\"}}"; }}
        echo "{{\"layers\": [$(for layer in {layers}; do add $layer; done | paste -sd ,)]}}" >manifest
        echo "{{\"manifests\": [$(add manifest)]}}" >oci/index.json"#
    ));
}

#[test]
fn an_image_from_a_dockerfile_boots_as_a_machine_and_keeps_its_capabilities() {
    let mut site = Site::new(Data::for_image_builds("dockerfile"), "");
    let data = &site.data;
    let steps =
        "RUN apt-get update && apt-get install --yes libcap2-bin && cp /usr/bin/true /opt/ping \\
        && setcap cap_net_raw=ep /opt/ping && mkdir /opt/d && touch /opt/d/old /opt/gone
        RUN rm /opt/d/old /opt/gone && touch /opt/d/new
        COPY . /opt/context";
    data.write("site/Dockerfile", format!("FROM {}\n{steps}", containers::debian_image()));
    data.write("site/.dockerignore", "# Private\r\nsecret\r\n");
    data.write("site/secret", "");
    let profile = data.write("site/default.toml", "extends = 'default'\ndockerfile = 'Dockerfile'");
    data.rigboot(&["image", "build", &profile]);
    assert_contains(&data.messages(&["image", "build", &profile]), "image default is up to date");

    site.start_head();
    let guest = site.power_on(&MachineSpec::new(1, Boot::Bios));
    site.wait_for_stage(&guest, "ready");
    site.run_in(
        &guest,
        r#"
        [ "$(systemctl is-system-running)" = running ]
        [ "$(systemd-detect-virt --container || true)" = none ]
        [ "$(getcap /opt/ping)" = '/opt/ping cap_net_raw=ep' ]
        [ "$(cd /opt; echo * d/* context/*)" = 'context d ping d/new context/Dockerfile context/default.toml' ]
        [ ! -e /usr/sbin/policy-rc.d ]
        getent hosts localhost"#,
    );
}

#[test]
fn a_container_image_that_is_absent_or_not_debian_is_refused() {
    let data = Data::for_image_builds("not-debian");
    data.shell(r#"mkdir -p usr/lib && printf 'ID=ubuntu\nPRETTY_NAME="Ubuntu 24.04"' >usr/lib/os-release && tar -czf layer usr"#);
    write_layout(&data, "layer");
    data.write(
        "Dockerfile",
        format!("FROM {}\nRUN echo last words; false", containers::debian_image()),
    );
    for (line, cause) in [
        ("from = './oci'", "the container image is Ubuntu 24.04; base it on Debian 13"),
        ("from = './layer'", "neither an OCI layout nor"),
        ("from = './absent'", "p.toml:1: cannot read"),
        ("dockerfile = 'Dockerfile'", "| last words"),
    ] {
        assert_contains(&data.refusal(&["image", "build", &data.write("p.toml", line)]), cause);
    }
}

#[test]
#[ignore = "slow; make test-full runs it"]
fn an_oci_archive_loses_its_markers_and_an_engines_image_keeps_its_own_kernel() {
    let data = Data::for_image_builds("oci");
    data.shell(&format!(
        "tar -C {} -c . | zstd >debian
        mkdir -p 1/d 2/d && touch 1/d/old 1/.dockerenv 2/d/.keep 2/d/.wh..wh..opq 2/d/new
        tar -C 1 -czf one . && tar -C 2 -cf two d/.keep d/.wh..wh..opq d/new",
        debian::root_with("trixie", "mawk").display()
    ));
    write_layout(&data, "debian one two");
    data.shell("tar -C oci -cf image.tar .");
    let files = listing(
        &data,
        &data.json(&["image", "build", &data.write("oci.toml", "from = './image.tar'")]),
    );
    let relevant = files
        .lines()
        .filter(|path| ["root/d/", "/.wh.", ".dockerenv"].iter().any(|sign| path.contains(sign)));
    assert_eq!(Vec::from_iter(relevant), ["squashfs-root/d/.keep", "squashfs-root/d/new"]);

    let with_kernel = "RUN apt-get update && apt-get install --yes --no-install-recommends linux-image-cloud-amd64";
    data.write("kernel/Dockerfile", format!("FROM {}\n{with_kernel}", containers::debian_image()));
    data.shell("docker build --tag localhost/rigboot-test-kernel kernel");
    let image = data.json(&[
        "image",
        "build",
        &data.write("own.toml", "from = 'localhost/rigboot-test-kernel'"),
    ]);
    assert!(image["kernel_release"].as_str().unwrap().ends_with("-cloud-amd64"));
    assert!(!listing(&data, &image).contains("/boot/initrd"));
}
