use super::*;

pub const ETHERS: &str = "\
#
# MAC addresses of rack 2
#
02:00:00:00:00:01   10.0.0.11
2:0:0:0:0:2\tgpu2.example.org # by the door
02:00:00:00:00:03\t\tgpu3
0e:00:00:00:00:03 gpu3-ipmi
";

#[test]
fn each_line_of_ethers_has_an_address_or_a_name() {
    assert_eq!(nodes(ETHERS), [":01 10.0.0.11", ":02 gpu2", ":03 gpu3"]);
    assert_eq!(nodes("02:00:00:00:00:01\ta\n02:00:00:00:00:02\t\tb"), [":01 a", ":02 b"]);
    assert_faults(ETHERS.replace(":01  ", ":0l  "), &[(4, "not a MAC")]);
}

pub const DNSMASQ: &str = "\
dhcp-range=10.0.0.100,10.0.0.199,12h
dhcp-host=02:00:00:00:00:01,set:gpu,gpu1,10.0.0.11,infinite # first
dhcp-host = gpu_2, 02:00:00:00:00:02, 01-02:00:00:00:00:03, id:*, [fd00::2], 10.0.0.12, 45m
#dhcp-host=02:00:00:00:00:04,retired
dhcp-host=02:00:00:00:00:05,ignore
dhcp-host=02:00:00:*:*:*,set:rigs
dhcp-host=0e:00:00:00:00:01,gpu1-bmc,10.0.0.201
dhcp-host=printer,10.0.0.9
dhcp-hostsfile=/etc/more-hosts
";

#[test]
fn dnsmasqs_hosts_are_read_and_what_is_no_node_is_noted() {
    let inventory = parse(DNSMASQ).unwrap();
    assert_eq!(summary(&inventory), [":01 gpu1 10.0.0.11", ":02 :03 gpu-2 10.0.0.12"]);
    let reasons = ["ignore", "many MACs", "BMC", "no MAC", "not read"];
    assert_eq!(reasons.map(|words| noted(&inventory, words)), [[5], [6], [7], [8], [9]]);
    assert_faults(
        "dhcp-host=02:00:00:00:0O:01,a\ndhcp-host=02:00:00:00:00:02,10.0.0.1O\n02:00:00:00:00:03,c\n\
         dhcp-host=02-00-00-00-0O-04,10.0.0.14",
        &[(1, "not a MAC"), (2, "not an IPv4"), (3, "no setting"), (4, "not a MAC")],
    );
}

pub const DHCPD: &str = r#"option domain-name "a;{#\".example";
include "/etc/dhcp/more.conf";
subnet 10.0.0.0 netmask 255.255.255.0 {
  group {
    host gpu1.example.org { hardware ethernet 2:0:0:0:0:1; fixed-address 10.9.0.11, 10.0.0.11; }
    host n2-default
    {
      hardware ethernet 02:00:00:00:00:02; # the left port
      fixed-address 10.0.0.12;
      option host-name "gpu2";
      if exists user-class { filename "ipxe.efi"; }
    }
    host n2-second { hardware ethernet 02:00:00:00:00:03; option host-name "gpu2"; }
    host n2-bmc { hardware ethernet 0e:00:00:00:00:02; fixed-address 10.0.0.202; option host-name "gpu2"; }
    host gpu3 { hardware ethernet 02:00:00:00:00:04; fixed-address gpu3.example.org; }
    # host old { hardware ethernet 02:00:00:00:00:05; }
  }
  group { deny booting; host thief { hardware ethernet 02:00:00:00:00:06; } }
}
"#;

#[test]
fn iscs_host_blocks_are_read_at_any_depth() {
    let inventory = parse(DHCPD).unwrap();
    assert_eq!(summary(&inventory), [":01 gpu1 10.0.0.11", ":02 :03 gpu2 10.0.0.12", ":04 gpu3"]);
    let reasons = ["not read", "BMC", "DNS name", "ignore"];
    assert_eq!(reasons.map(|words| noted(&inventory, words)), [[2], [14], [15], [18]]);
}

#[test]
fn a_missing_semicolon_or_brace_loses_no_value_in_silence() {
    assert_faults(DHCPD.replace("02; # the", "02 # the"), &[(8, "add its `;`")]);
    assert_faults(DHCPD.replace("10.0.0.12;", "10.0.0.12"), &[(9, "add its `;`")]);
    assert_refused(DHCPD.replace("10.0.0.11; }", "10.0.0.11 }"), ":5: this statement does not end");
    assert_refused(DHCPD.replace("10.0.0.11; }", "10.0.0.11;"), "host on line 5 is not closed");
    assert_refused(DHCPD.trim_end().trim_end_matches('}'), ":3: this block is not closed");
}
