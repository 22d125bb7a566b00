//! `rigboot-pog` on one machine: its back ends, its commands and the reference protocol.

use std::fs;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};

use rigboot_formats::Hex;
use rigboot_lab::output_of;
use rigboot_pog_miner::device::SOFTWARE_VULKAN;
use rigboot_proofs::messages::{Answer, Assignment, FromWorker, Setup, ToWorker, VERSION, Work};
use rigboot_proofs::pog::task::Size;
use rigboot_tests::cards::{Card, Fault};
use rigboot_tests::{Data, PATIENCE, assert_contains, program};
use rigboot_worker::crew::{Crew, unshared};
use rigboot_worker::responder::Responder;
use serde_json::{Value, json};

/// Debian's backport of Mesa, whose lavapipe has cooperative matrices.
const MAKE_MESA_ROOT: &str = r#"[ -e "$0/ready" ] || { rm -rf "$0" && mmdebstrap --quiet --mode=root --variant=extract \
    --setup-hook='sed -i "/ trixie main/{p;s/ trixie / trixie-backports /}" "$1/etc/apt/sources.list"' \
    --aptopt='APT::Default-Release "trixie-backports"' --include=base-files,mesa-vulkan-drivers trixie "$0" && touch "$0/ready"; }"#;

fn mesa_root() -> &'static PathBuf {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| {
        let root = program("rigboot-pog").parent().unwrap().with_file_name("test-mesa");
        output_of(Command::new("unshare").args(["--mount", "sh", "-c", MAKE_MESA_ROOT]).arg(&root))
            .unwrap();
        fs::copy(program("rigboot-pog"), root.join("rigboot-pog")).unwrap();
        root
    })
}

fn under_lavapipe() -> Command {
    let mut command = Command::new("unshare");
    command.arg("--mount-proc").arg("--root").arg(mesa_root()).arg("/rigboot-pog");
    command
}

fn on_host() -> Command {
    Command::new(program("rigboot-pog"))
}

/// Every answer of the device must equal the CPU's. Returns `false` if it lacks that arithmetic.
fn answers_as_the_cpu_does(
    launch: fn() -> Command,
    id: &str,
    arithmetic: &'static str,
    work: Work,
) -> bool {
    let (outbox, inbox) = mpsc::channel();
    let launcher = move |_: &str| {
        let mut command = launch();
        command.env("RIGBOOT_POG_ARITHMETIC", arithmetic);
        Ok(command)
    };
    let mut crew = Crew::new(
        Box::new(launcher),
        unshared,
        Arc::new(move |message| drop(outbox.send(message))),
    );
    let mut ask = |message: &ToWorker| {
        crew.handle(message).unwrap();
        inbox.recv_timeout(PATIENCE).unwrap()
    };
    let round = Hex([1; 8]);
    let prepared = ask(&ToWorker::Prepare {
        round,
        setup: Setup { devices: vec![id.into()], ..Setup::default() },
    });
    let FromWorker::Prepared { devices, .. } = prepared else { panic!("{prepared:?}") };
    if devices[0].as_ref().is_err_and(|cause| cause.starts_with("RIGBOOT_POG_ARITHMETIC is")) {
        return false;
    }
    assert!(devices[0].as_ref().unwrap().backend.ends_with(arithmetic));
    let mut cpu = Responder::new(id, Card::with(Fault::None).unwrap());
    let challenge = ToWorker::Challenge {
        round,
        version: VERSION,
        seed: Hex([2; 32]),
        devices: vec![Assignment { device: id.into(), work }],
    };
    let walk = matches!(work, Work::Memory { .. })
        .then_some(ToWorker::Walk { round, nonce: Hex([3; 32]) });
    for message in
        [challenge].into_iter().chain(walk).chain([ToWorker::Pick { round, pick: Hex([4; 32]) }])
    {
        let answer = ask(&message);
        assert!(
            !matches!(answer, FromWorker::Answer { answer: Answer::Error(_), .. }),
            "{answer:?}"
        );
        assert!(
            Some(answer) == cpu.answer(&message),
            "{id} in {arithmetic} differs on {message:?}"
        );
    }
    true
}

fn product(side: u32) -> Work {
    Work::Product { size: Size::at_most(side) }
}

fn memory(mebibytes: u32) -> Work {
    Work::Memory {
        mebibytes: mebibytes.try_into().unwrap(),
        epochs: NonZeroU32::MIN.saturating_add(2),
    }
}

#[test]
fn the_plain_and_cooperative_shaders_match_the_cpu_bit_for_bit() {
    for (arithmetic, work) in [("fp32", product(768)), ("int8", product(256)), ("fp32", memory(3))]
    {
        assert!(
            answers_as_the_cpu_does(under_lavapipe, SOFTWARE_VULKAN, arithmetic, work),
            "lavapipe has no {arithmetic}"
        );
    }
}

/// The exit status and the findings.
fn check(mut command: Command, options: &[&str]) -> (Option<i32>, Vec<Value>) {
    let output =
        command.args(["check", "--json", "--duration", "1s"]).args(options).output().unwrap();
    let findings = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code(), findings)
}

#[test]
#[ignore = "needs a GPU: make test-gpu"]
fn on_a_real_gpu_every_multiplication_matches_the_cpu_and_the_check_passes() {
    let (status, findings) = check(on_host(), &["--gpus", "1"]);
    println!("{:#}", json!(findings));
    assert_eq!(status, Some(0));
    for id in findings
        .iter()
        .filter(|finding| finding["is_gpu"] == true)
        .map(|finding| finding["device"].as_str().unwrap())
    {
        let mut exact = vec!["int8", "fp16", "dp4a", "fp32"];
        exact.retain(|arithmetic| answers_as_the_cpu_does(on_host, id, arithmetic, product(8448)));
        println!("{id} matches the CPU in {exact:?}");
        assert!(answers_as_the_cpu_does(on_host, id, exact[0], memory(19)));
    }
}

#[test]
fn check_passes_a_sound_machine_and_names_each_fault_of_a_bad_one() {
    let (status, findings) = check(on_host(), &["--device", "cpu"]);
    assert_eq!(
        (status, &findings[0]["verdict"], &findings[0]["is_gpu"]),
        (Some(0), &json!("pass"), &json!(false))
    );
    assert_eq!(check(on_host(), &["--device", "cpu", "--gpus", "1"]).0, Some(1));
    let (status, findings) = check(on_host(), &["--device", "0000:ff:1f.7"]);
    assert_eq!((status, &findings[0]["cause"]), (Some(1), &json!("there is no such device")));

    let faults = [
        ("None", "pass", ""),
        ("FlipsOneBit", "wrong", "rows [17], columns [200]"),
        ("Dies", "error", "its process ended (exit status: 0)"),
        ("DoesNotStart", "error", "firmware"),
        ("CannotAllocate", "error", "out of memory"),
        ("LosesHalfItsMemory", "wrong", "did not read what the memory should hold"),
        ("MeasuresZero", "error", "cannot be measured"),
    ];
    let ids = faults.map(|(fault, ..)| fault.to_lowercase());
    let mut worker = Command::new(program("faulty-worker"));
    let listed = Value::from_iter(ids.iter().zip(faults).map(|(id, (fault, ..))| (id, fault)));
    worker.env("FAULTS", Data::empty("check").write("faults.json", listed.to_string()));
    let (status, findings) =
        check(worker, &Vec::from_iter(ids.iter().flat_map(|id| ["--device", id])));
    assert_eq!((status, findings.len()), (Some(1), faults.len()));
    for (finding, (_, verdict, cause)) in findings.iter().zip(faults) {
        assert_eq!(finding["verdict"], verdict, "{finding}");
        assert_contains(finding["cause"].as_str().unwrap_or_default(), cause);
    }
}

#[test]
fn a_card_whose_driver_has_no_libraries_is_an_error_and_no_crash() {
    // A root without Vulkan's loader or CUDA, and a bus with two cards that have kernel drivers.
    let script = format!(
        r#"mkdir -p root/{{usr/lib,proc}}; ln -s usr/lib root/lib; cp {program} root/
        cp --parents $(ldd root/rigboot-pog | grep -o '/[^ ]*') root/
        for card in 1:0x10de:nvidia 2:0x1002:amdgpu; do
            IFS=: read -r bus vendor driver <<<"$card"; at=root/sys/bus/pci/devices/0000:0$bus:00.0
            mkdir -p $at; echo $vendor >$at/vendor; echo 0x67df >$at/device; echo 0x030000 >$at/class; ln -s $driver $at/driver
        done
        ! unshare --mount-proc --root root /rigboot-pog check --duration 1s"#,
        program = program("rigboot-pog").display()
    );
    let report = Data::empty("no-driver").shell(&script);
    for wanted in [
        "0000:01:00.0: NVIDIA's driver library, libcuda, is not",
        "0000:02:00.0: the Vulkan loader",
        "cpu (no GPU)",
    ] {
        assert_contains(&report, wanted);
    }
}

#[test]
fn identify_prints_the_nearest_model_and_refuses_a_figure_that_is_none() {
    let identify = |fp16| {
        output_of(on_host().args(["identify", "--fp16", fp16, "--fp32", "49", "--avram", "68.72"]))
    };
    assert_eq!(identify("600").unwrap(), "NVIDIA H200\n");
    for figure in ["NaN", "0", "-1", "inf"] {
        assert_contains(&identify(figure).unwrap_err().to_string(), "above zero");
    }
}

#[test]
fn the_reference_protocols_modes_satisfy_its_verifier_until_a_row_is_altered() {
    let directory = mesa_root().join("reference");
    let write = |name: &str, bytes: &[u8]| {
        rigboot_delivery::files::replace(directory.join(name), 0o644, bytes).unwrap()
    };
    write("seeds.txt", b"352\r\n0 18446744073709551615 7\r\n");
    write("challenge_indices.txt", b"0 351,3;5,99\n");
    for mode in ["gpu_info", "benchmark", "compute", "proof"] {
        let output = under_lavapipe()
            .args(["--mode", mode, "--device", SOFTWARE_VULKAN, "--directory", "/reference"])
            .output()
            .unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        write(&format!("{mode}.out"), &output.stdout);
    }
    let verify =
        || output_of(on_host().arg("verify-reference").arg(&directory).args(["--seconds", "1"]));
    assert_contains(&verify().unwrap_err().to_string(), "not 352");
    write("benchmark.out", b"1 0.01 1568 60 768 60");
    assert_contains(&verify().unwrap(), "passed, unverified");
    let mut responses = fs::read(directory.join("responses_gpu_0.npy")).unwrap();
    let row = fs::read(directory.join("C_gpu_0.npy")).unwrap().split_off(128 + 351 * 1408);
    let at = responses.windows(1408).position(|bytes| bytes == row).unwrap();
    responses[at] ^= 1;
    write("responses_gpu_0.npy", &responses);
    assert!(verify().is_err());
}
