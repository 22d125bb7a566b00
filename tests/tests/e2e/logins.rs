//! `rigboot login`, with a real SSH server in a Debian tree.

use rigboot_lab::Process;
use rigboot_tests::{Checks, Site, assert_contains, failure_of, wait_for_text, wait_until};

const NODE: &str = "[[node]]\nmac = '02:00:00:00:00:01'\nname = 'rig1'\n";

#[test]
fn an_entry_lets_a_user_in_and_its_removal_ends_her_session_and_keeps_her_files() {
    let site = Site::start_with_filler("logins", NODE);
    let login = site.start_login();
    let [first, second] = ["ml1", "ml2"].map(|name| site.data.user_entry(name));
    let groups = "groups = ['vision', 'video']\n";
    site.configure(&format!("{NODE}{first}{groups}{second}"));
    ["ml1", "ml2"].into_iter().for_each(|user| site.wait_for_login(user));

    let mut checks = Checks::default();
    checks.run("she has her IDs, her groups and a private home", || {
        let said = site.logged_in("ml1", "id -u; id -Gn | xargs -n1 | sort; stat -c '%U %a %n' ~");
        assert_eq!(said, "70001\nml1\nrigboot-users\nvideo\nvision\nml1 700 /home/ml1\n");
    });
    checks.run("another user cannot read her files", || {
        site.logged_in("ml1", "echo mine >notes");
        assert_contains(&site.failure_logged_in("ml2", "cat ~ml1/notes"), "Permission denied");
    });
    checks.run("only the key of her own entry logs in", || {
        let other_key = site.data.shell("cat ml2.key.pub");
        site.logged_in("ml1", &format!("mkdir .ssh; echo '{other_key}' >.ssh/authorized_keys"));
        for (user, holder) in [("ml1", "ml2"), ("root", "ml1"), ("ml", "ml1")] {
            let refusal = failure_of(&mut site.login(user, holder, "true"));
            assert_contains(&refusal, "Permission denied (publickey)");
        }
    });
    checks.run("she lists the nodes, and cannot change them or read the head's keys", || {
        assert_contains(&site.logged_in("ml1", "rigboot node list"), "rig1");
        let refusal = site.failure_logged_in("ml1", "rigboot node approve rig1");
        assert_contains(&refusal, "only an admin may do this");
        let refusal = site.failure_logged_in("ml1", "cat $RIGBOOT_DATA/state/keys/signing.key");
        assert_contains(&refusal, "Permission denied");
    });
    checks.run("a UID that owns another's home gives no account", || {
        // The next UID is 70,005, since each of the two groups has taken one.
        site.data.shell("install -d -o 70005 homes/from-before-a-restore");
        site.configure(&format!("{NODE}{first}{second}{}", site.data.user_entry("ml3")));
        wait_for_text("ml3 gets no account", || login.log());
        assert_contains(&site.failure_logged_in("ml3", "true"), "Permission denied (publickey)");
    });
    checks.run("her removal ends her session and keeps her files", || {
        let mut command = site.login("ml1", "ml1", "echo here; sleep infinity");
        let mut session = Process::start(&mut command, &site.data.path("session.log")).unwrap();
        wait_for_text("here", || session.log());
        site.configure(&format!("{NODE}{second}"));
        wait_until("her session has ended", || session.require_running().is_err());
        assert_contains(&site.failure_logged_in("ml1", "true"), "Permission denied (publickey)");
        assert_eq!(site.data.shell("cat homes/ml1/notes; stat -c %u homes/ml1"), "mine\n70001\n");
    });
}
