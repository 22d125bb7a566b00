//! `rigboot-pos` beside Chia's own code.

use rigboot_tests::pos::{prove, verify};
use rigboot_tests::{Data, chia};

#[test]
fn chia_accepts_our_proofs() {
    let ours = prove("--challenges 0..200");
    assert!(ours.len() > 100);
    assert_eq!(chia::accepted(&ours), ours.len());
    assert_eq!(chia::accepted(&[(ours[0].0, ours[1].1.clone())]), 0);
}

#[test]
fn we_accept_chias_proofs() {
    let data = Data::empty("chia");
    chia::plot(&data.0);
    let theirs = chia::proofs(&data.0, 200);
    assert!(theirs.len() > 100);
    for answer in &theirs {
        assert_eq!(verify(answer, ""), (0, String::new()));
    }
}
