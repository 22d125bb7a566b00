use proptest::prelude::*;

use super::*;

#[test]
fn exports_of_all_kinds_read_like_the_clean_file() {
    let titled = "Hall 2, März;;;\r\n\r\nNo.;Host Name;IP-Adresse;MAC Address\r\n1; RIG1 ;10.0.0.5;02-00-00-00-00-0A\r\n;;;\r\n";
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [
        "mac,name,address\n02:00:00:00:00:0a,rig1,10.0.0.5\n".into(),
        titled.into(),
        Vec::from_iter(titled.chars().map(|letter| letter as u8)),
        utf16(&format!("\u{feff}{}", titled.replace(';', "\t"))),
        "sep=|\n\"MAC\"|name|ip\n=\"02000000000a\"|'rig1|10.0.0.5\n# spare\nMAC|name|ip".into(),
        "Our rigs\nrig1,0200.0000.000a,10.0.0.5\rrig1,2:0:0:0:0:a,10.0.0.5".into(),
        "| Name | MAC | IP |\n|---|---|---|\n| rig1 | 02:00:00:00:00:0a | 10.0.0.5/24 |".into(),
        "Host name  MAC address        BMC IP      IP\nrig1       02:00:00:00:00:0a  10.0.0.201  10.0.0.5".into(),
        "# mac, name, ip\n02:00:00:00:00:0a, rig1, 10.0.0.5".into(),
    ] {
        assert_eq!(nodes(&bytes), [":0a rig1 10.0.0.5"], "{}", String::from_utf8_lossy(&bytes));
    }
    assert_eq!(parse(titled).unwrap().ignored_columns, ["No."]);
}

#[test]
fn contents_never_count_against_a_heading() {
    let inventory =
        parse("Hostname,Primary MAC address,BMC IP\ngpu1,020000000001,10.0.0.201").unwrap();
    assert_eq!(summary(&inventory), [":01 gpu1"]);
    let taken =
        [(Key::Mac, "column 2 \"Primary MAC address\""), (Key::Name, "column 1 \"Hostname\"")];
    assert_eq!(inventory.sources, taken.map(|(key, text)| (key, text.into())));
    assert_eq!(inventory.ignored_columns, ["BMC IP"]);
    assert_eq!(nodes("Service tag,NIC MAC\n7QK2LM3,020000000003"), [":03"]);
    assert_eq!(nodes("Name,Device,MAC\nrig1,R640,020000000003"), [":03 rig1"]);

    for (text, words) in [
        ("Kennung,Karte\n7QK2LM3,020000000003", "as in --column mac=2"),
        ("Kennung Karte\n7QK2LM3 020000000003", "as in --column mac=2"),
        ("BMC MAC\n0e0000000003", "line 1 may hold headings"),
        ("# mac bmc-ip\n020000000003 10.0.0.201", "line 1 may hold headings"),
        ("Name,BMC MAC,BMC IP\ngpu1,0e0000000003,10.0.0.201", "none says that a column has"),
        ("Name,IP,NIC1\ngpu1,10.0.0.5,020000000003", "add --column mac=3"),
        ("MAC,Name,MAC\n020000000003,gpu1,0e0000000003", "--column mac=1 or --column mac=3"),
        ("MAC,Name,MAC.1\n020000000003,gpu1,0e0000000003", "--column mac=1 or --column mac=3"),
        (
            "IPMI addresses\n\nName,MAC\ngpu1,0e0000000003",
            "no heading says that they are the nodes'",
        ),
        (
            "Hall 2 iDRAC list\nName,MAC\ngpu1,0e0000000003",
            "no heading says that they are the nodes'",
        ),
        ("MAC,IP 1,IP 2\n020000000003,10.0.0.5,10.0.0.6", "--column address=2 or"),
        ("MAC,IP,Admin IP\n020000000003,10.0.0.5,10.0.0.6", "--column address=2 or"),
        ("", "no column holds"),
    ] {
        assert_refused(text, words);
    }
}

#[test]
fn a_bmc_is_left_out_however_the_table_marks_it() {
    for text in [
        ",Host,BMC,\nName,MAC,MAC,IP\ngpu1,020000000001,0e0000000001,10.0.0.201",
        "name,mac,ip\ngpu1,020000000001,-\ngpu1-ilo,0e0000000001,10.0.0.201",
        "name,mac\ngpu1.ipmi.example.org,0e0000000001\ngpu1.example.org,020000000001",
        "name,nic,mac,ip\ngpu1,iDRAC,0e0000000001,10.0.0.201\ngpu1,eth0,020000000001,",
        "name,interface,mac\ngpu1,mgmt0,0e0000000001\ngpu1,eth0,020000000001",
        "name,port,mac\ngpu1,BMC,0e0000000001\ngpu1,1,020000000001",
        "name,network,mac\ngpu1,mgmt,0e0000000001\ngpu1,data,020000000001",
        ",Host,Management\nName,MAC,IP\ngpu1,020000000001,10.0.0.201",
        "Name,BMC,,Host\n,MAC,IP,MAC\ngpu1,0e0000000001,10.0.0.201,020000000001",
        "name,type,mac\ngpu1,BMC,0e0000000001\ngpu1,R640 with iDRAC,020000000001",
        "name,mac,Admin MAC,Mgmt IP\ngpu1,020000000001,0e0000000001,10.0.0.201",
    ] {
        assert_eq!(nodes(text), [":01 gpu1"], "{text}");
    }
    assert_eq!(nodes("name,mac\nsilo1,020000000001"), [":01 silo1"]);
    assert_eq!(nodes("Nodes and their BMCs\nname,mac\ngpu1,020000000001"), [":01 gpu1"]);
    assert_faults("mac,ip,BMC IP\n020000000001,10.0.0.201,10.0.0.201", &[(2, "its BMC's address")]);
    assert!("address=BMC IP".parse::<ColumnChoice>().is_err());
}

#[test]
fn a_cell_that_has_slipped_under_another_heading_is_a_fault() {
    let slipped = "mac,note,BMC IP,IP\n020000000001,new, untested,10.0.0.201,10.0.0.5";
    assert_faults(slipped, &[(2, "beyond the last heading")]);
    assert_faults("mac  ip  bmc-ip\n020000000001    10.0.0.201", &[(2, "2 cells for 3 headings")]);
    assert_refused("mac,note\n020000000001,\"19 inch\n02000000000O,x\n", ":2: a quotation mark");
    assert_refused("mac,note\n020000000001,\"19 inch\n020000000002,x\"", ":2: a quotation mark");
    assert_faults("020000000001,a\nmac,name\n020000000002,b", &[(1, "above the headings")]);
}

#[test]
fn a_row_that_may_be_a_comment_or_a_further_nic_is_never_passed_over_in_silence() {
    let commented = parse("name,mac\na,020000000001\n#b,020000000002").unwrap();
    assert_eq!(
        (summary(&commented), noted(&commented, "comment")),
        (vec![":01 a".into()], vec![3])
    );
    assert_faults("tag,name,mac\nA,a,020000000001\n#B2,b,020000000002", &[(3, "may be a comment")]);
    assert_eq!(nodes("no.,mac\n#1,020000000001\n#2,020000000002"), [":01", ":02"]);
    assert_faults(
        "name,nic,mac\na,eth0,020000000001\n,eth1,020000000002",
        &[(3, "the node above")],
    );
}

#[test]
fn without_headings_no_row_changes_the_meaning_of_another() {
    assert_eq!(
        nodes(
            "02:00:00:00:00:01,gpu1\n02:00:00:00:00:02,gpu2,10.0.0.12\n02:00:00:00:00:03,,10.0.0.13"
        ),
        [":01 gpu1", ":02 gpu2 10.0.0.12", ":03 10.0.0.13"]
    );
    for (first_row, words) in [
        ("02:00:00:00:0O:04,gpu4,10.0.0.14", "not a MAC"),
        ("02:00:00:00:0O:04,gpu4", "not a MAC"),
        ("02:00:00:00:04", "not a MAC"),
        ("5.254E+11,gpu4", "into the number"),
        (",gpu4,10.0.0.14", "no MAC"),
        ("gpu4", "no MAC"),
        ("020000000004,gpu4,10.0.0.1O", "not an IPv4 address"),
        ("020000000004,gpu4,rack1", "may be the node's name"),
        ("020000000004,0e0000000004", "may be the node's mac"),
        ("020000000004,gpu4,10.0.0.14,10.0.0.201", "may be the node's address"),
        ("020000000004,10.0.0.14,12h", "dhcp-host="),
    ] {
        assert_faults(format!("{first_row}\n020000000005,gpu5,10.0.0.15"), &[(1, words)]);
    }
    assert_refused("TBD,gpu4\n020000000005,gpu5", "if it is a node, give it a MAC");
    assert_faults("020000000004,gpu4,\n020000000005,,spare", &[(2, "another column")]);
    assert_eq!(noted(&parse("Our rigs\n020000000005,gpu5").unwrap(), "title"), [1]);
}

#[test]
fn columns_can_be_named_by_heading_or_number_or_left_out() {
    let read = |text: &str, columns: &[&str]| summary(&parse_with(text, columns).unwrap());
    let text = "Hall 2\nKennung,Karte 1,Karte 2,IP\nr1,020000000001,020000000002,10.0.0.5";
    assert_eq!(read(text, &["mac=karte 2", "mac=2", "name=Kennung"]), [":02 :01 r1 10.0.0.5"]);
    assert_eq!(read(text, &["mac=2", "address="]), [":01"]);
    assert_eq!(
        read("7,020000000001,r1,x\n8,020000000002,r2,y", &["mac=2", "name=3"]),
        [":01 r1", ":02 r2"]
    );
    assert_eq!(read(dhcp_servers::DNSMASQ, &["address="])[0], ":01 gpu1");
    for (column, words) in [("mac=Karte", "no column is headed"), ("mac=9", "no column 9")] {
        assert!(parse_with(text, &[column]).unwrap_err().to_string().contains(words));
    }
    let gap = parse_with("TBD,r1\n020000000002,r2", &["mac=1", "name=2"]).unwrap();
    assert_eq!(noted(&gap, "headings"), [1]);
}

#[test]
fn a_node_gets_all_of_its_macs_and_boots_from_the_first() {
    let columns = "name,NIC2 MAC,PXE MAC\na,020000000002,020000000001\nb,n/a,020000000003";
    assert_eq!(nodes(columns), [":01 :02 a", ":03 b"]);
    assert_eq!(nodes("name,mac\na,\"02:00:00:00:00:01\n02:00:00:00:00:02\""), [":01 :02 a"]);
    assert_eq!(nodes("name,nic,mac\na,eth0,020000000001\na,eth1,020000000002"), [":01 :02 a"]);
    assert_eq!(nodes("name,nic,mac\na,X710,020000000001\na,X710,020000000002"), [":01 a", ":02 a"]);
}

#[test]
fn a_name_loses_its_domain_and_its_underscores_with_a_note() {
    let text = "mac,hostname\n020000000001,gpu1.hall2.example.org.\n020000000002,GPU_node 2\n020000000003,Gpu3";
    let inventory = parse(text).unwrap();
    assert_eq!(summary(&inventory), [":01 gpu1", ":02 gpu-node-2", ":03 gpu3"]);
    assert_eq!(noted(&inventory, "renamed"), [2, 3]);
    for name in ["10.0.0.5", "rig.1", "rig_(old)", "St. Peter"] {
        assert_faults(
            format!("mac,name\n020000000001,{name}"),
            &[(2, &format!("{name:?} is not"))],
        );
    }
}

#[test]
fn outlets_that_have_all_become_decimal_numbers_are_a_fault() {
    assert_faults("mac,outlet\n020000000001,1.0\n020000000002,2.0", &[(3, "a decimal number")]);
    assert_eq!(nodes("mac,outlet\n020000000001,1.0\n020000000002,1.1"), [":01 1.0", ":02 1.1"]);
}

#[test]
fn rigboots_own_export_fixes_no_address_and_no_group() {
    let text = "name,mac,current address,current group,release,stale,state,cpu,memory MB,\
        link Mbit/s,gpus,gpu models,problem\nrig1,02:00:00:00:00:01,10.0.0.77,hall,3,,up,'=x,4000,1000,6,a / b,";
    assert_eq!(nodes(text), [":01 rig1"]);
}

#[test]
fn a_windows_code_page_imports_whatever_its_other_cells_hold() {
    // Each line has bytes that would start a longer UTF-8 sequence just before a separator.
    let windows_1252 = b"Ger\xe4te \x96 Halle 2\r\nR\xe9f\xe9;MAC;Name;Switch;Gr\xf6\xdfe\r\n\
        caf\xe9;020000000001;rig1;sw1;5 \x80\r\n\xf0\x9f;020000000002;rig2;sw1;\xdf\r\n";
    assert_eq!(nodes(windows_1252), [":01 rig1 sw1", ":02 rig2 sw1"]);
}

#[test]
fn an_undecodable_byte_in_an_imported_cell_is_an_error_with_the_remedy() {
    for (bytes, line) in [
        (&b"mac,switch\n525400000001,S\xfcd"[..], 2),
        (b"mac,outlet\n525400000001,A\x961", 2),
        (b"mac,name\n525400000001,rig1\xa0", 2),
        (b"mac,name\n#\xdcBERLAUF!,rig1", 2),
        (b"525400000001\xa0,rig1", 1),
    ] {
        assert_faults(bytes, &[(line, "save the file as CSV UTF-8")]);
    }
    assert_eq!(nodes("mac,switch\n020000000001,Süd"), [":01 Süd"]);
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_with_the_remedy() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes = Vec::from_iter("mac,name\n525400000001,rig1\n".encode_utf16().flat_map(unit));
        assert_refused(bytes, ":1: holds a NUL byte; save the file as UTF-8 text");
    }
}

#[test]
fn every_faulty_row_is_named_by_its_line() {
    assert_faults(
        "mac,name,note\n\n5.254E+11,a\n,b\n525400000001,=cmd|x,\"two\nlines\"\n525400000002,c\n\n\
         525400000002,d\nff:ff:ff:ff:ff:ff,e\n#N/A,f\n#525400000003,g\n192.168.100.200,h",
        &[
            (3, "into the number"),
            (4, "no MAC"),
            (5, "not a valid name"),
            (9, "also on line 7"),
            (10, "typing error"),
            (11, "#N/A"),
            (13, "and not a MAC"),
        ],
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn junk_below_a_row_does_not_lose_it(junk in "[a-f0-9,;:\"'=#é \n-]{0,60}") {
        let inventory = match parse(format!("mac,name\n525400000001,rig1\n{junk}")) {
            Err(error) if error.to_string().contains("quotation mark is not closed") => return Ok(()),
            outcome => outcome.unwrap(),
        };
        let macs = vec!["525400000001".parse().unwrap()];
        prop_assert_eq!(&inventory.nodes[0], &Node { line: 2, macs, values: vec![("name", "rig1".into())] });
    }

    #[test]
    fn a_first_row_with_one_typing_error_is_a_node_or_an_error(place in 0..32_usize, typed in "[ -\"$-~]?") {
        let mut row = String::from("02:00:00:00:00:04,gpu4,10.0.0.14");
        row.replace_range(place..=place, &typed);
        if let Ok(inventory) = parse(format!("{row}\n02:00:00:00:00:05,gpu5,10.0.0.15")) {
            prop_assert!(inventory.nodes.len() == 2 || !inventory.faults.is_empty(), "{row}");
        }
    }
}
