use proptest::prelude::*;

use super::*;

const HEAD: &str = "name = 'a'\ncommand = ['true']\nsubtasks = 2\n";
const OUTPUT: &str = "[[output]]\nname = 'out.npy'\n";

fn parse(text: &str) -> Result<Spec> {
    Spec::parse(&TextFile::decode("job.toml".as_ref(), text.as_bytes())?)
}

#[test]
fn each_fault_gets_its_line_and_a_remedy() {
    let spot = "[verify.spot]\n";
    for (top, tables, expected) in [
        ("inputs = ['../x']\n", "", ":4: \"../x\" cannot name a job's file"),
        ("inputs = ['absent']\n", "", ":4: cannot read the input absent"),
        ("image = 'pytorch/pytorch'\n", "", ":4: \"pytorch/pytorch\" cannot name a volume"),
        ("volumes = ['a@12ab']\n", "", ":4: write all 64 digits"),
        ("volumes = ['a',\n'a']\n", "", ":5: a is listed twice"),
        ("", "[parameters]\n'a b' = 1", ":7: a parameter's name"),
        ("", "[parameters]\na = 1\nA = 2", ":7: it is set twice"),
        ("", "[parameters]\na = []", ":7: a list needs at least one value"),
        ("", "[parameters]\na = [[1]]", ":7: a parameter is a text"),
        ("", "[parameters]\na = [1, 2, 3]", ":3: the lists make 3 combinations; remove"),
        ("", &format!("[parameters]\na = {0:?}\nb = {0:?}", [1; 400]), ":8: the lists make over"),
        ("", "[[output]]\nname = '../*'", ":7: \"../*\" cannot name a job's file"),
        ("resources.nodes = 2\n", spot, ":7: this policy cannot tell which"),
        ("", "max_bytes = 5_000_000_000", ":4: max_bytes is limited"),
        ("", OUTPUT, ":6: out.npy is listed twice"),
        ("", "[verify.spott]", ":6: unknown key `spott`; did you mean `spot`?"),
        ("", "[verify.spot]\nwhen = 1.5", ":7: write \"every\""),
        ("", "[verify.simple]\nlog = '('", ":7: this is no regular expression"),
        ("", "[verify.command]\nrun = 'sh x'", ":7: write a command as a list"),
        ("", "[verify.redundant]\ncopies = 1", ":7: the number must lie between 2 and 9"),
        ("", "[verify.sequential]\nsteps = 2\ndump = 'x'", ":6: name the dumps"),
        ("", "[compare]\nby = 'psnr'\nmin_db = 40", ":6: nothing is recomputed"),
        ("", &format!("{spot}[compare]\nby = 'PSNR'"), ":7: set `min_db`"),
        ("", &format!("{spot}[compare]\nabsolute = nan"), ":8: this must be 0 or more"),
        ("", &format!("compare = false\n{spot}"), ":7: every output has compare = false"),
        (
            "",
            "[verify.redundant]\n[compare]\nby = 'tolerance'\ncalibrate = true",
            ":6: calibrating takes",
        ),
        (
            "",
            &format!("{spot}[compare]\nby = 'psnr'\ncalibrate = true"),
            ":7: this method finds no",
        ),
        (
            "",
            "[verify.sequential]\nsteps = 2\ndump = '{step}'\n[compare]\nby = 'tolerance'\ncalibrate = true",
            ":9: this method finds no",
        ),
        ("", "[merge]\ncommand = ['x']\noutputs = ['report.json']", ":6: the merge needs the name"),
    ] {
        let error = parse(&format!("{HEAD}{top}{OUTPUT}{tables}")).err().unwrap().to_string();
        assert!(error.starts_with(&format!("job.toml{expected}")), "{error}");
    }
}

#[test]
fn a_sweep_has_each_combination_in_turn() {
    let lists = "[parameters]\nrate = [0.5, '$(x)']\nbatch = [1, 2]\nfixed = true";
    let values = |head: &str| {
        let spec = parse(&format!("{head}{OUTPUT}{lists}")).unwrap();
        assert_eq!(spec.environment()["PARAMETER_FIXED"], "true");
        let of = |subtask| Vec::from_iter(spec.swept_values(subtask).into_values()).join("/");
        Vec::from_iter(spec.subtasks.range().map(of)).join(" ")
    };
    let all = "1/0.5 1/$(x) 2/0.5 2/$(x)";
    assert_eq!(values(&HEAD.replace("subtasks = 2\n", "")), all);
    assert_eq!(values(&HEAD.replace('2', "'3-10'")), format!("{all} {all}"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_range_is_taken_as_written_or_refused(first in 0..300_000_u32, last in 0..300_000_u32) {
        let text = HEAD.replace('2', &format!("' {first} - {last}'"));
        let range = parse(&format!("{text}{OUTPUT}")).ok().map(|spec| spec.subtasks.range());
        prop_assert_eq!(range, (first <= last && last - first < 100_000).then_some(first..=last));
    }

    #[test]
    fn a_name_matches_itself_as_a_pattern_and_so_does_all_below_it(name in "[ab.*?/(\\[+\\\\^$-]{0,8}") {
        if let Ok(pattern) = name.parse::<rigboot_spool::file_names::FilePattern>() {
            let name = pattern.text();
            let below = format!("{name}/x");
            prop_assert!(pattern.matches(name.as_str()) && pattern.matches(&below));
        }
    }

    #[test]
    fn no_accepted_name_leaves_its_directory(name in "[a./\\\\ -]{0,8}") {
        if name.parse::<FileName>().is_ok() {
            let is_plain = |part| matches!(part, std::path::Component::Normal(_));
            prop_assert!(Path::new(&name).components().all(is_plain) && !name.starts_with('-'));
        }
    }
}
