//! The container's entry point, which runs without a container too.

use rigboot_lab::Network;
use rigboot_tests::{Data, assert_contains, outputs_of, programs_directory, project_file};

#[test]
fn the_containers_entrypoint_turns_env_settings_into_flags() {
    let data = Data::empty("entrypoint");
    let network = Network::new(Some("10.77.0.1/24")).unwrap();
    let check = |settings: &[(&str, &str)]| {
        let mut entrypoint = network.command(project_file("docker/entrypoint.sh"));
        let path = format!("{}:/usr/bin:/bin", programs_directory().display());
        entrypoint
            .env_clear()
            .env("PATH", path)
            .env("RIGBOOT_DATA", &data.0)
            .envs(settings.iter().copied());
        outputs_of(entrypoint.arg("check")).both()
    };
    assert_contains(&check(&[("INTERFACE", "")]), "this machine has lab0 (10.77.0.1/24)");
    assert_contains(
        &check(&[("INTERFACE", "lab0"), ("RANGE", "10.77.0.5 - 10.77.0.6")]),
        "leases 10.77.0.5-10.77.0.6",
    );
    assert_contains(
        &check(&[("INTERFACE", "lab0"), ("PROXY", "Yes")]),
        "another server's addresses; boots known machines only",
    );
    assert_contains(
        &check(&[("INTERFACE", "lab0"), ("PROXY", "maybe")]),
        "PROXY=maybe; write yes or no",
    );
}
