//! The GPU back ends of `rigboot-pog`, under Mesa's software Vulkan or on a real GPU.

use std::fs;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};

use rigboot_formats::Hex;
use rigboot_formats::command::output_of;
use rigboot_pog_miner::device::SOFTWARE_VULKAN;
use rigboot_proofs::messages::{Answer, Assignment, FromWorker, Setup, ToWorker, VERSION, Work};
use rigboot_proofs::pog::task::Size;
use rigboot_tests::pog::{check, on_host};
use rigboot_tests::simulated_gpu::{Fault, SimulatedGpu};
use rigboot_tests::{TIMEOUT, assert_contains, failure_of, outputs_of, program, target_path};
use rigboot_worker::busy::never_busy;
use rigboot_worker::pool::DevicePool;
use rigboot_worker::responder::Responder;
use serde_json::json;

/// This unpacks Debian's backport of Mesa, whose lavapipe has cooperative matrices.
const MAKE_MESA_ROOT: &str = r#"[ -e "$0/ready" ] || { rm -rf "$0" && mmdebstrap --quiet --mode=root --variant=extract \
    --setup-hook='sed -i "/ trixie main/{p;s/ trixie / trixie-backports /}" "$1/etc/apt/sources.list"' \
    --aptopt='APT::Default-Release "trixie-backports"' --include=base-files,mesa-vulkan-drivers trixie "$0" && touch "$0/ready"; }"#;

fn mesa_root() -> &'static PathBuf {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| {
        let root = target_path("test-mesa");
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
    let mut pool = DevicePool::new(
        Box::new(launcher),
        never_busy,
        Arc::new(move |message| {
            // A message after the last answer finds no receiver, and is of no interest.
            let _ = outbox.send(message);
        }),
    );
    let mut ask = |message: &ToWorker| {
        pool.handle(message).unwrap();
        inbox.recv_timeout(TIMEOUT).unwrap()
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
    let mut cpu = Responder::new(id, SimulatedGpu::with(Fault::None).unwrap());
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
fn the_reference_protocols_modes_satisfy_its_verifier_until_a_row_is_altered() {
    let directory = mesa_root().join("reference");
    let write = |name: &str, bytes: &[u8]| {
        rigboot_delivery::files::replace(directory.join(name), 0o644, bytes).unwrap()
    };
    write("seeds.txt", b"352\r\n0 18446744073709551615 7\r\n");
    write("challenge_indices.txt", b"0 351,3;5,99\n");
    for mode in ["gpu_info", "benchmark", "compute", "proof"] {
        let arguments = ["--mode", mode, "--device", SOFTWARE_VULKAN, "--directory", "/reference"];
        let outputs = outputs_of(under_lavapipe().args(arguments));
        assert!(outputs.code == Some(0) && outputs.stderr.is_empty(), "{outputs:?}");
        write(&format!("{mode}.out"), outputs.stdout.as_bytes());
    }
    let mut verify = on_host();
    verify.arg("verify-reference").arg(&directory).args(["--seconds", "1"]);
    assert_contains(&failure_of(&mut verify), "not 352");
    write("benchmark.out", b"1 0.01 1568 60 768 60");
    assert_contains(&output_of(&mut verify).unwrap(), "passed, unverified");
    let mut responses = fs::read(directory.join("responses_gpu_0.npy")).unwrap();
    let row = fs::read(directory.join("C_gpu_0.npy")).unwrap().split_off(128 + 351 * 1408);
    let at = responses.windows(1408).position(|bytes| bytes == row).unwrap();
    responses[at] ^= 1;
    write("responses_gpu_0.npy", &responses);
    assert_eq!(outputs_of(&mut verify).code, Some(1));
}
