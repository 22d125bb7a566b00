//! The kernel arguments in `coinboot.ipxe`.

use rigboot_formats::kernel_args::split_arguments;
use rigboot_formats::text::TextFile;

use crate::ImportReport;

/// These are Coinboot's own arguments, which Rigboot's replace. One that ends in `=` takes any
/// value.
const REPLACED: [&str; 7] = [
    "coinboot-server=",
    "initrd=",
    "netconsole=",
    "BOOTIF=",
    "ignore_loglevel",
    "console=tty0",
    "zram",
];
/// The head limits `kernel_args` to this length.
const MAX_BYTES: usize = 480;

pub fn read(script: &TextFile, report: &mut ImportReport) -> Vec<String> {
    let joined = script.text.replace("\\\n", " ");
    let lines = joined.lines().map(str::split_whitespace).filter_map(|mut words| {
        words.next().filter(|command| ["kernel", "imgargs", "imgselect"].contains(command))?;
        // The command's options and the kernel's path come before the arguments.
        Some(words.skip_while(|word| word.starts_with("--")).skip(1))
    });
    let mut kept: Vec<String> = Vec::new();
    let mut words = lines.flat_map(|words| {
        words.take_while(|word| !["||", "&&", ";"].contains(word) && !word.starts_with('#'))
    });
    while let Some(mut word) = words.next().map(String::from) {
        // The kernel keeps a quoted value together.
        while word.matches('"').count() == 1
            && let Some(more) = words.next()
        {
            word = format!("{word} {more}");
        }
        let replaced = |own: &&str| word == *own || (own.ends_with('=') && word.starts_with(own));
        let source = script.path.display();
        if REPLACED.iter().any(replaced) || kept.contains(&word) {
            continue;
        } else if word.starts_with("break=") {
            report.left(source, format!("{word}: see rigboot.break, whose steps differ"));
        } else if word.starts_with("rigboot.") || split_arguments(&word).is_err() {
            report.left(source, format!("{word}: kernel_args cannot hold this"));
        } else if kept.join(" ").len() + word.len() >= MAX_BYTES {
            report.left(source, format!("{word}: kernel_args is limited to {MAX_BYTES} bytes"));
        } else {
            kept.push(word);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_are_taken_for_coinboots_own() {
        let text = "#!ipxe\r\n# kernel old x\r\nkernel ${base}/vmlinuz coinboot-server=http://${s} zram \\\r\n zram.num_devices=2 proxy=http://x acpi_osi=\"Windows 2020\" a=${mac} || shell";
        let mut report = ImportReport::default();
        let kept = read(
            &TextFile::decode("coinboot.ipxe".as_ref(), text.as_bytes()).unwrap(),
            &mut report,
        );
        assert_eq!(kept, ["zram.num_devices=2", "proxy=http://x", "acpi_osi=\"Windows 2020\""]);
        assert_eq!(report.into_items()[0].detail, "a=${mac}: kernel_args cannot hold this");
    }
}
