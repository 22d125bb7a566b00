//! The embedded CUDA code, which `scripts/build-kernels` makes.

macro_rules! built {
    ($($architecture:literal)*) => {
        [$(($architecture, include_bytes!(concat!("../../kernels/built/sm_", $architecture, ".cubin")) as &[u8])),*]
    };
}

const MACHINE_CODE: [(i32, &[u8]); 9] = built!(50 60 61 70 75 80 90 100 120);
/// The file ends with the NUL that the driver requires.
const PTX: &[u8] = include_bytes!("../../kernels/built/compute_80.ptx");

/// Returns the code for a compute capability, such as 86, and the capability that the code was
/// compiled for. Machine code runs on the later members of its family.
pub fn for_capability(capability: i32) -> Option<(i32, &'static [u8])> {
    let runs = |(built, _): &(i32, &[u8])| built / 10 == capability / 10 && *built <= capability;
    MACHINE_CODE.into_iter().rfind(runs).or((capability >= 80).then_some((80, PTX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_gets_code_that_it_can_run() {
        let chosen = |capability| {
            for_capability(capability).map(|(built, code)| (built, code.starts_with(b"\x7fELF")))
        };
        assert_eq!(
            [37, 52, 72, 89, 103, 121, 130].map(chosen),
            [
                None,
                Some((50, true)),
                Some((70, true)),
                Some((80, true)),
                Some((100, true)),
                Some((120, true)),
                Some((80, false))
            ]
        );
        assert_eq!(PTX.last(), Some(&0));
    }
}
