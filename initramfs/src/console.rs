//! Messages go through the kernel's log, which reaches every console and later the journal.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use rigboot_formats::kernel_args::{BreakPoint, KernelArgs};
use rigboot_formats::text::printable;

pub fn say(message: &str) {
    log(5, message);
}

/// Logs a message that shows even when the kernel runs with `quiet`.
pub fn alert(message: &str) {
    log(3, message);
}

fn log(level: u8, message: &str) {
    let line = format!("rigboot: {}\n", printable(message, 800));
    // The kernel limits the rate for each open file, so each line opens its own.
    let log = std::fs::OpenOptions::new().write(true).open("/dev/kmsg");
    if log.and_then(|mut log| log.write_all(format!("<{level}>{line}").as_bytes())).is_err() {
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

pub fn shell_if_asked(arguments: &KernelArgs, step: BreakPoint) {
    if !arguments.breaks.contains(&step) {
        return;
    }
    alert(&format!("shell before step {}; `exit` goes on with the boot", step.name()));
    let start = if Path::new("/usr/bin/bash").exists() {
        Command::new("setsid").args(["--ctty", "bash", "-i"]).status()
    } else {
        let script = "busybox --install -s /usr/bin; exec setsid cttyhack sh -i";
        Command::new("busybox").args(["sh", "-c", script]).status()
    };
    if let Err(error) = start {
        alert(&format!("the shell does not start: {error}"));
    }
}

/// A USB keyboard appears in steps, each needing a driver: controller, device, input.
pub fn wait_for_keyboard(modules: &mut crate::modules::ModuleLoader<'_>) {
    for _ in 0..6 {
        modules.probe();
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
}
