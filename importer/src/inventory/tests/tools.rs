//! The exports of the inventory tools, with the headings and keys that their sources give them.

use super::*;

pub const NETBOX_INTERFACES: &str = "\
Name,Device,Label,Enabled,Type,Management Only,MAC Address,IP Addresses,Description
eno1,gpu1.example.org,,True,SFP28 (25GE),False,02:00:00:00:00:0A,10.9.0.11/24,storage
eno2,gpu1.example.org,,True,SFP28 (25GE),False,02:00:00:00:00:01,\"fd00::11/64,10.0.0.11/24\",
Port 5,gpu1.example.org,,True,1000BASE-T (1GE),True,0E:00:00:00:00:01,10.0.0.201/24,
ib0,gpu1.example.org,,True,HDR (50 Gbps),False,02:00:00:00:00:0B,,
bond0,gpu2,,True,Link Aggregation Group (LAG),False,,10.0.0.12/24,
eno1,gpu2,,True,SFP28 (25GE),False,02:00:00:00:00:02,,
eno2,gpu2,,True,SFP28 (25GE),False,02:00:00:00:00:03,,
eno3,gpu2,,False,SFP28 (25GE),False,02:00:00:00:00:0C,,
iDRAC,gpu2,,True,1000BASE-T (1GE),False,0E:00:00:00:00:02,10.0.0.202/24,
Vlan1,Core switch #1,,True,Virtual,False,,\"10.0.0.1/24,10.0.0.2/24\",
";

#[test]
fn netboxs_interfaces_become_one_node_for_each_device() {
    let inventory = parse(NETBOX_INTERFACES).unwrap();
    assert_eq!(summary(&inventory), [":01 gpu1 10.0.0.11", ":02 :03 gpu2 10.0.0.12"]);
    let reasons = ["further NIC", "BMC", "InfiniBand", "disabled", "no MAC"];
    assert_eq!(
        reasons.map(|words| noted(&inventory, words)),
        [&[2][..], &[4, 10], &[5], &[9], &[11]]
    );
    assert_eq!(nodes("Device,Name,MAC Address\ngpu1,eth0,02:00:00:00:00:01"), [":01 gpu1"]);
    assert_eq!(nodes("MAC Address,Parent,Interface\n02:00:00:00:00:01,gpu1,eth0"), [":01 gpu1"]);
    let two_addresses = NETBOX_INTERFACES.replace("10.9.0.11", "10.0.0.99");
    assert_faults(two_addresses, &[(2, "may boot with 10.0.0.11 or with 10.0.0.99")]);
}

#[test]
fn a_list_without_macs_adds_to_the_nodes_that_have_its_names() {
    let netbox = "Name,Status,Site,Role,Type,IP Address,IPv4 Address,OOB IP\n\
        listed,Active,Hall,Server,R640,fd00::5/64,10.0.0.5/24,10.0.0.201/24\n\
        PDU (A),Active,Hall,PDU,AP8959,10.8.0.1/24,10.8.0.1/24,\n";
    let xcat = "#node,ip,hostnames,otherinterfaces,comments,disable\n\
        \"listed\",\"10.0.0.5\",,\"listed-bmc:10.0.0.201\",,\n\"other\",\"10.0.0.6\",,,,\n";
    for text in [netbox, xcat] {
        let inventory = parse(text).unwrap();
        assert_eq!(summary(&inventory), [":99 listed 10.0.0.5"]);
        assert_eq!(noted(&inventory, "no MAC"), [3]);
    }
}

pub const WAREWULF: &str = "\
WW_INTERNAL: 45
nodeprofiles:
  default:
    primary network: cluster
    network devices:
      cluster: &ethernet {type: ethernet, netmask: 255.255.255.0}
nodes:
  n1.hall:
    profiles: [default]
    ipmi:
      ipaddr: 10.0.0.201
    network devices:
      backup:
        hwaddr: 02:00:00:00:00:0a
        ipaddr: 10.0.0.111
      cluster:
        <<: *ethernet
        hwaddr: 02:00:00:00:00:01
        ipaddr: 10.0.0.11
      fabric:
        type: InfiniBand
        ipaddr: 10.5.0.11
  007:
    network devices:
      default: {hwaddr: 020000000002}
      bmc: {hwaddr: '0e:00:00:00:00:02', ipaddr: 10.0.0.202}
  undiscovered:
    discoverable: true
";

#[test]
fn warewulfs_nodes_are_read_from_its_settings_its_exports_and_its_lists() {
    let inventory = parse(WAREWULF).unwrap();
    assert_eq!(summary(&inventory), [":01 n1 10.0.0.11", ":02 007"]);
    assert_eq!(noted(&inventory, "no MAC"), [27]);
    for text in [
        "n1:\n  network devices:\n    default:\n      hwaddr: \"02:00:00:00:00:01\"\n      ipaddr: 10.0.0.11\n",
        "{\n\t\"n1\": {\"network devices\": {\"default\": {\"hwaddr\": \"02:00:00:00:00:01\", \"ipaddr\": \"10.0.0.11\"}}}\n}",
        "nodename,ipmiaddr,ipaddr,hwaddr\nn1,10.0.0.201,10.0.0.11,02:00:00:00:00:01",
        "NODE  NETWORK  HWADDR             IPADDR     GATEWAY   DEVICE\n\
         ----  -------  ------             ------     -------   ------\n\
         n1    mgmt     02:00:00:00:00:01  10.0.0.11  10.0.0.1  eno1\n\
         n1    ib       --                 10.5.0.11  <nil>     ib0\n\
         n2    default  --                 10.0.0.12  <nil>     --\n",
        "  NODE NAME  NAME     HWADDR             IPADDR     GATEWAY  DEVICE\n\
         n1         default  02:00:00:00:00:01  10.0.0.11  --       (eth0)\n",
    ] {
        assert_eq!(nodes(text), [":01 n1 10.0.0.11"], "{text}");
    }
    assert_faults(WAREWULF.replace("020000000002", "5254000000e2"), &[(25, "into the number")]);
    assert_refused(WAREWULF.replace("  007:", "  n1.hall:"), ":23: cannot read this as YAML");
}

pub const XCAT_STANZAS: &str = "\
# <xCAT data object stanza file>

default-node:
    switch=sw1

cn1:
    objtype=node
    bmc=10.0.0.201
    groups=all,compute
    ip=10.0.0.11
    mac=02:00:00:00:00:0a!*NOIP*|02:00:00:00:00:01|0e:00:00:00:00:01!cn1-bmc|02:00:00:00:00:0b!cn1-eth3
    nicips.ib0=10.5.0.11
    usercomment=note: a=b

cn2:
    objtype=node
    MAC = 020000000002
    switch=sw2

node-8247-22l-10112ca:
    objtype=node
    hwtype=bmc
    mac=0e:00:00:00:00:03
    nodetype=mp

sw1:
    objtype=node
    nodetype=switch
    mac=02:00:00:00:00:0c

compute:
    objtype=group
    ip=|cn(\\d+)|10.0.0.($1+10)|
";

#[test]
fn xcats_nodes_are_read_from_stanzas_lists_and_tables() {
    let inventory = parse(XCAT_STANZAS).unwrap();
    assert_eq!(summary(&inventory), [":01 :0a cn1 10.0.0.11 sw1", ":02 cn2 sw2"]);
    assert_eq!([noted(&inventory, "BMC"), noted(&inventory, "equipment")], [[20], [26]]);
    for text in [
        "Object name: cn1\n    bmc=10.0.0.201\n    mac=02:00:00:00:00:01|02:00:00:00:00:02\n",
        "cn1: bmc=10.0.0.201\ncn1: mac=02:00:00:00:00:01|02:00:00:00:00:02\n",
        "#node,interface,mac,comments,disable\n\"cn1\",\"eth0\",\"02:00:00:00:00:01!cn1|02:00:00:00:00:02!*NOIP*\",,\n\
         \"cn2\",,\"02:00:00:00:00:03\",,\"1\"\n\"cn3\",\"eth0\",,,\n",
    ] {
        assert_eq!(nodes(text), [":01 :02 cn1"], "{text}");
    }
    assert_faults(XCAT_STANZAS.replace("switch=sw1", "ip=10.0.0.9"), &[(4, "its own value")]);
    assert_faults(XCAT_STANZAS.replace("cn2:", "cn2"), &[(15, "neither"), (17, "twice")]);
    assert_faults("#node,ip\n\"compute\",\"|cn(\\d+)|10.0.0.($1)|\"", &[(2, "lsdef -z")]);
}

pub const OMNIA: &str = "\
FUNCTIONAL_GROUP_NAME,GROUP_NAME,SERVICE_TAG,PARENT_SERVICE_TAG,HOSTNAME,ADMIN_MAC,ADMIN_IP,BMC_MAC,BMC_IP,IB_MAC,IB_IP
slurm_node_x86_64,grp1,7QK2LM3,,gpu1,02:00:00:00:00:01,10.0.0.11,0e:00:00:00:00:01,10.0.0.201,,10.5.0.11
slurm_node_x86_64,grp1,7QK2LM4,,gpu2,02:00:00:00:00:02,10.0.0.12,0e:00:00:00:00:02,10.0.0.202,,
";

#[test]
fn omnias_mapping_files_give_the_admin_nic_and_a_group_only_on_request() {
    assert_eq!(nodes(OMNIA), [":01 gpu1 10.0.0.11", ":02 gpu2 10.0.0.12"]);
    let with_groups = parse_with(OMNIA, &["group=FUNCTIONAL_GROUP_NAME"]).unwrap();
    assert_eq!(summary(&with_groups)[0], ":01 gpu1 10.0.0.11 slurm-node-x86-64");
    for text in [
        "SERVICE_TAG,HOSTNAME,ADMIN_MAC,ADMIN_IP,BMC_IP\n7QK2LM3,gpu1,02:00:00:00:00:01,10.0.0.11,10.0.0.201",
        "MAC,Hostname,IP,Component_role\n02:00:00:00:00:01,gpu1,10.0.0.11,compute",
    ] {
        assert_eq!(nodes(text), [":01 gpu1 10.0.0.11"]);
    }
}

pub const TINKERBELL: &str = "\
apiVersion: tinkerbell.org/v1alpha1
kind: Hardware
metadata:
  name: machine-a
spec:
  bmcRef: {kind: Machine, name: bmc-a}
  userData: |
    dhcp-host=02:00:00:00:00:0f,other
  interfaces:
  - dhcp:
      mac: 02:00:00:00:00:0a
  - dhcp:
      hostname: gpu1
      mac: 02:00:00:00:00:01
      ip: {address: 10.0.0.11, gateway: 10.0.0.1}
    netboot:
      allowPXE: true
---
apiVersion: bmc.tinkerbell.org/v1alpha1
kind: Machine
metadata:
  name: bmc-a
spec:
  connection: {host: 10.0.0.201}
---
kind: List
items:
- kind: Hardware
  metadata: {name: gpu2}
  spec:
    interfaces:
    - dhcp: {mac: '02:00:00:00:00:02'}
";

#[test]
fn tinkerbells_hardware_is_read_from_yaml_json_and_csv() {
    assert_eq!(nodes(TINKERBELL), [":01 :0a gpu1 10.0.0.11", ":02 gpu2"]);
    assert_eq!(nodes(TINKERBELL.replace("Hardware", "hardware")), nodes(TINKERBELL));
    let json = r#"{"id":"a","network":{"interfaces":[{"dhcp":{"hostname":"gpu1","mac":"02:00:00:00:00:01","ip":{"address":"10.0.0.11"}},"netboot":{"allow_pxe":true}}]}}"#;
    let csv = "hostname,bmc_ip,bmc_username,bmc_password,mac,ip_address,netmask,gateway,nameservers,labels,disk\n\
        gpu1,10.0.0.201,root,x,02:00:00:00:00:01,10.0.0.11,255.255.255.0,10.0.0.1,10.0.0.2|10.0.0.3,type=cp,/dev/sda";
    for text in [json, &format!("[{json}]"), &format!("{{\"data\": [{json}]}}"), csv] {
        assert_eq!(nodes(text), [":01 gpu1 10.0.0.11"], "{text}");
    }
    assert_faults(TINKERBELL.replace(":00:0a", ":00:0x"), &[(10, "not a MAC")]);
    assert_faults(
        TINKERBELL.replace("  mac: 02", "  MAC: 02"),
        &[(10, "no `mac`"), (12, "no `mac`")],
    );
    let other =
        Inventory::parse("a.json".as_ref(), b"[{\"mac\": \"020000000001\"}]", &options(&[]));
    assert!(other.unwrap_err().to_string().contains("neither Warewulf's nodes nor"));
}
