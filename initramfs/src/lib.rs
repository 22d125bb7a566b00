//! The two-stage init. One program is `/init` in the initramfs, `init2` in the root, the
//! `modprobe` that the kernel calls during stage 1, what applies settings to a running node, the
//! relay that serves other nodes, and the standby for the head's DNS.

mod console;
mod console_password;
mod driver_packs;
mod environment;
mod head;
mod identity;
mod interfaces;
mod loop_device;
mod machine;
mod managed_files;
mod modules;
mod names;
mod network;
mod network_settings;
mod plugins;
mod progress;
mod registration;
mod relay;
mod reporter;
mod root;
mod settings;
mod stage1;
mod stage2;

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use names::{hosts, standby};
use reporter::Reporter;
use rigboot_formats::node_paths;

pub fn main() -> ExitCode {
    let arguments =
        Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
    match arguments.as_slice() {
        [program, ..] if std::process::id() == 1 => run_as_init(program == node_paths::STAGE2),
        [program, .., request] if program.ends_with("/modprobe") => modules::answer_kernel(request),
        [_, only] if only == node_paths::APPLY_ARGUMENT => exit_code(settings::apply_anew()),
        [_, mode] if mode == standby::MODE => exit_code(standby::serve()),
        [_, mode] if mode == hosts::FOLLOW_ADDRESS => exit_code(hosts::follow_address()),
        [_, mode, program, rest @ ..] if mode == root::IN_IMAGE => {
            root::exec_in_image(program, rest)
        }
        [_, mode] if mode == relay::WHILE_BOOTING => relay::main(false),
        [_, mode] if mode == relay::ONCE_BOOTED => relay::main(true),
        _ => {
            eprintln!("this is a node's init; `rigboot image build` puts it into images");
            ExitCode::from(2)
        }
    }
}

fn exit_code(outcome: Result<()>) -> ExitCode {
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}

/// The kernel panics when PID 1 ends, and the cause scrolls away. So every failure, a panic
/// included, ends in waiting and saying why.
fn run_as_init(second_stage: bool) -> ! {
    let reporter = Reporter::resume();
    // The stage may block this thread, while reports and lease renewals go on in the worker thread.
    let runtime = catch_unwind(|| {
        if !second_stage {
            stage1::mount_kernel_file_systems()?;
        }
        Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
    })
    .unwrap_or_else(|_| Err(anyhow!("the init panicked")));
    let outcome: Result<Infallible> = match &runtime {
        Ok(runtime) => catch_unwind(AssertUnwindSafe(|| {
            runtime.block_on(async {
                if second_stage {
                    stage2::run(&reporter).await
                } else {
                    stage1::run(&reporter).await
                }
            })
        }))
        .unwrap_or_else(|_| Err(anyhow!("the init panicked; the console shows where"))),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    let Err(error) = outcome;
    reporter.failed(format!("{error:#}"));
    loop {
        std::thread::sleep(Duration::from_secs(60));
        console::alert(&format!("the boot has stopped: {error:#}"));
    }
}
