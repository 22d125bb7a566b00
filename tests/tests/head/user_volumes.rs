//! Listed users' volumes, through the service that `rigboot login` runs.

use fantoccini::key::Key;
use rigboot_formats::command::output_of;
use rigboot_tests::volume_builds::{
    LAYOUT, UserVolumes, create, created_by, has_draft, run_in_mounted, squashfs_of,
};
use rigboot_tests::{Checks, assert_contains, failure_of, outputs_of, wait_until};
use serde_json::json;

use crate::browser::Browser;

#[test]
fn a_user_creates_and_removes_her_own_volumes_and_nobody_elses() {
    let lab = UserVolumes::start("user-volumes");
    let data = &lab.site.data;
    let created = |user, words: &str| {
        created_by(&mut lab.as_user(user, &format!("rigboot --json volume create {words}")))
    };
    let refusal = |user, script: &str| failure_of(&mut lab.as_user(user, script));
    let run = |user, script: &str| output_of(&mut lab.as_user(user, script)).unwrap();
    for user in ["ml1", "ml2", "boss"] {
        run(user, "mkdir -p set/dev; echo $HOME >set/dev/notes; ln set/dev/notes set/again");
    }
    let private = created("ml1", "mine --from set");

    let mut checks = Checks::default();
    checks.run("only she can read her volume, mounted or stored", || {
        assert_eq!(
            (&private["owner"]["name"], &private["owner_only"]),
            (&json!("ml1"), &json!(true))
        );
        let said = run_in_mounted(
            data,
            &private,
            "setpriv --reuid=41001 --regid=100 --clear-groups cat dev/notes again
            setpriv --reuid=41002 --regid=100 --clear-groups cat dev/notes 2>&1 || true",
        );
        assert_eq!(said, "/mnt/homes/ml1\n/mnt/homes/ml1\ncat: dev/notes: Permission denied\n");
        let read = "head -c 4 /mnt/artifacts/volumes/mine/*.squashfs";
        assert_eq!(run("ml1", read), "hsqs");
        assert_contains(&refusal("ml2", read), "Permission denied");
        assert_contains(
            &refusal("ml1", "chmod u+w /mnt/artifacts/volumes/mine/*.squashfs"),
            "not permitted",
        );
    });
    checks.run("everybody sees whose it is", || {
        assert_contains(&run("ml2", "rigboot volume list | xargs"), "- ml1 its owner");
        assert_contains(&run("ml2", "rigboot volume show mine | xargs"), "owner ml1 for its owner");
    });
    checks.run("the same files are not sent again", || {
        let again =
            outputs_of(&mut lab.as_user("ml1", "rigboot volume create mine --from set")).both();
        assert!(again.contains("unchanged") && !again.contains("compressing"), "{again}");
        assert_contains(&again, "private to ml1");
    });
    checks.run("with --shared, others can read it", || {
        let shared = created("ml1", "mine --from set --shared");
        run_in_mounted(
            data,
            &shared,
            "setpriv --reuid=41002 --regid=100 --clear-groups cat dev/notes",
        );
        assert_contains(
            &refusal("ml1", "rigboot volume create mine --from set; false"),
            "add --shared",
        );
    });
    checks.run("nobody else can replace or remove it, nor the operator's", || {
        data.write("files/f", "the operator's");
        create(data, "common --from files");
        for (name, owner) in [("mine", "ml1"), ("common", "the operator")] {
            for words in
                ["create % --from set --shared", "create % --from set --refresh", "remove %"]
            {
                let script = format!("rigboot volume {}", words.replace('%', name));
                assert_contains(&refusal("ml2", &script), &format!("belongs to {owner}, and only"));
            }
        }
    });
    checks.run("an admin can, and a volume keeps its owner", || {
        assert_eq!(created("boss", "mine --from set")["owner"]["name"], "ml1");
        assert_contains(
            &refusal("boss", "rigboot volume create common --from set"),
            "add --shared",
        );
        assert!(created("boss", "common --from set --shared")["owner"].is_null());
        run("boss", "rigboot volume remove common");
    });
    checks.run("the build reads with her rights, and runs nothing as root", || {
        assert_contains(
            &refusal("ml2", "rigboot volume create x --from ../ml1/set"),
            "Permission denied",
        );
        for flag in ["--pip", "--dockerfile"] {
            let said = refusal("ml2", &format!("rigboot volume create x {flag} set/again"));
            assert_contains(&said, "name it with --image");
        }
    });
    checks.run("an image loses its setuid bits, capabilities and owners", || {
        data.shell(&format!(
            "{LAYOUT} mkdir tree; cp /bin/true tree/su; chmod 6755 tree/su; mknod tree/disk b 8 0
            tar -C tree --format=posix --pax-option=SCHILY.xattr.trusted.x:=1 -cf layer.tar su disk
            layout image amd64 layer.tar; chmod -R a+rX image"
        ));
        let image = created("ml2", "app --image /mnt/image --shared");
        assert_eq!((&image["kind"], &image["cuda"]), (&json!("image"), &json!("12.4")));
        let said = run_in_mounted(data, &image, "stat -c '%a %u' su tmp; ls disk 2>&1 || true");
        assert_contains(&said, "755 41002\n1777 41002\nls: cannot access");
        let superblock = data.shell(&format!("unsquashfs -s {:?}", squashfs_of(data, &image)));
        assert_contains(&superblock, "Number of xattr ids 0");
    });
    checks.run("she cannot fill the disk, and her old versions make room", || {
        let fill = |megabytes| {
            format!(
                "head -c {megabytes}M /dev/urandom >set/big; rigboot volume create big-${{HOME##*/}} --from set"
            )
        };
        assert_contains(&refusal("ml2", &fill(20)), "the volumes of one user may take 16.8 MB");
        wait_until("the draft is gone", || !has_draft(data));
        (0..4).for_each(|_| drop(run("ml2", &fill(6))));
        data.shell("head -c 45M /dev/zero >artifacts/volumes/other.bin");
        assert_contains(&refusal("ml1", &fill(6)), "must stay free");
        data.shell("rm artifacts/volumes/other.bin");
    });
    checks.run("the dashboard shows the owners", || {
        let browser = Browser::open(&lab.site.network, &data.0);
        browser.go_to("http://127.0.0.1:8473/#/volumes");
        browser.wait_for_text("Log in");
        browser.type_text(&data.new_token(&["viewer"]));
        browser.press(Key::Enter);
        ["ml2", "its owner"].into_iter().for_each(|text| browser.wait_for_text(text));
        browser.screenshot(&data.path("volumes.png"));
    });
    checks.run("her removal frees the disk", || {
        assert_contains(
            &run("ml2", "rigboot volume remove big-ml2"),
            "removed volume big-ml2, and freed 12.6 MB",
        );
    });
    checks.run("the audit log names her", || {
        let wanted = [
            "user ml1: volume create mine: 200",
            "user ml1: volume create mine --shared: 200",
            "user ml2: volume remove mine: 403",
            "user ml2: volume remove big-ml2: 200",
        ];
        wait_until("the records are in the log", || {
            let log = data.json(&["audit", "-n", "100"]);
            let line = |own: &serde_json::Value| {
                format!("{}: {}: {}", own["actor"], own["request"], own["status"]).replace('"', "")
            };
            let lines = Vec::from_iter(log.as_array().unwrap().iter().map(line));
            wanted.iter().all(|wanted| lines.contains(&wanted.to_string()))
        });
    });
}
