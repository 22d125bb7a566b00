//! Tests how a rank learns its number and the coordinator's address.

use anyhow::Result;
use rigboot_weights::launch::{KEY_VARIABLE, Launch, RankOptions};
use rigboot_weights::rank::Side::{self, Receiver, Sender};

use crate::assert_refused;

const TORCHRUN: &str = "RANK=2 WORLD_SIZE=3 MASTER_ADDR=trainer MASTER_PORT=29500";
const SLURM: &str =
    "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_NODELIST=rig[007-009],x SLURM_JOB_ID=9042";

fn resolve(launch: Launch, side: Side, variables: &str) -> Result<RankOptions> {
    let all = format!("{variables} {KEY_VARIABLE}=0123456789abcdef");
    let value = |name: &str| {
        all.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    Launch { timeout: 60.0, ..launch }.resolve_with(side, &value)
}

fn place(launch: Launch, side: Side, variables: &str) -> Result<String> {
    let options = resolve(launch, side, variables)?;
    Ok(format!("{} of {} at {}", options.rank, options.ranks, options.at))
}

fn at(address: &str) -> Launch {
    Launch { at: Some(address.into()), ..Launch::default() }
}

#[test]
fn arguments_come_before_torchrun_and_torchrun_before_slurm() {
    let joint = || Launch { senders: Some(4), ..Launch::default() };
    for (launch, side, variables, wanted) in [
        (at("10.0.0.1"), Sender, "", "sender 0 of 1 at 10.0.0.1:8476"),
        (at("::1"), Sender, "SLURM_PROCID=3", "sender 0 of 1 at [::1]:8476"),
        (at("[::1]:9"), Receiver, SLURM, "receiver 5 of 6 at [::1]:9"),
        (Launch { rank: Some(1), ..at("a:9") }, Sender, TORCHRUN, "sender 1 of 3 at a:9"),
        (
            Launch::default(),
            Sender,
            &format!("{SLURM} {TORCHRUN}"),
            "sender 2 of 3 at trainer:29501",
        ),
        (joint(), Receiver, SLURM, "receiver 1 of 2 at rig007:20042"),
    ] {
        assert_eq!(place(launch, side, variables).unwrap(), wanted);
    }
    for (launch, variables, wanted) in [
        (joint(), SLURM, "rank 5 cannot be a sender, since the first 4 send"),
        (joint(), TORCHRUN, "4 of 3 ranks cannot be the senders"),
        (Launch::default(), "", "give the address of sender 0"),
        (at("a:b"), "", "write HOST or HOST:PORT"),
        (at("a"), "RANK=x WORLD_SIZE=2", "RANK is \"x\", and should be a number"),
        (at("a"), "RANK=2 WORLD_SIZE=2", "there is no rank 2 among 2"),
        (at("a"), "RIGBOOT_WEIGHTS_KEY=", "the job needs a key"),
        (at("a"), "RIGBOOT_WEIGHTS_KEY=short", "at least 16 characters"),
    ] {
        assert_refused(place(launch, Sender, variables), wanted);
    }
}

#[test]
fn the_local_rank_comes_from_the_launcher_that_numbered_the_rank() {
    let task = format!("{SLURM} SLURM_LOCALID=1");
    for (launch, variables, wanted) in [
        (at("a"), format!("{task} {TORCHRUN} LOCAL_RANK=7"), 7),
        (at("a"), task.clone(), 1),
        (at("a"), format!("{task} {TORCHRUN}"), 2),
        (Launch { rank: Some(3), ..at("a") }, task, 3),
        (Launch { senders: Some(4), ..at("a") }, SLURM.into(), 5),
        (at("a"), format!("{TORCHRUN} LOCAL_RANK=-1"), 2),
        (at("a"), String::new(), 0),
    ] {
        assert_eq!(
            resolve(launch, Receiver, &variables).unwrap().local_rank,
            wanted,
            "{variables}"
        );
    }
}
