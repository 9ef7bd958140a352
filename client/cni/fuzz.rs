use crate::{
    address::Address,
    config::{self, Config, Dns, json},
    networks, request, result, result_cache,
};

const SAMPLES: [&[u8]; 4] = [
    br#"{"cniVersion": "1.1.0", "name": "net", "type": "bridge", "isGateway": true,
        "ipam": {"type": "cidrd-cni", "server": "http://127.0.0.1:1", "pool": "p", "mode": "node-block", "timeout": "5s",
                 "ranges": [[{"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.9", "rangeEnd": "10.0.0.99", "gateway": "10.0.0.1"}]],
                 "routes": [{"dst": "0.0.0.0/0", "gw": "10.0.0.1", "mtu": 1400}], "dns": {"nameservers": ["10.0.0.2"]}},
        "runtimeConfig": {"ips": ["10.0.0.10/24"], "ipRanges": [[{"subnet": "fd00::/64"}]]}, "args": {"cni": {"ips": ["fd00::5"]}},
        "prevResult": {"ips": [{"address": "10.0.0.10/24", "interface": 0}]},
        "cni.dev/valid-attachments": [{"containerID": "a", "ifname": "eth0"}]}"#,
    br#"{"name": "n", "plugins": [{"IPAM": {"type": "cidrd-cni", "server": "unix:/a", "pool": "p", "gateway": null}}]}"#,
    br#"{"containerId": "a", "ifName": "eth0", "networkName": "n", "netns": "/a", "cniArgs": [["K8S_POD_NAME", "p"]],
        "result": {"ip4": {"ip": "10.0.0.2/24"}, "ips": [{"address": "fd00::2/64"}]}}"#,
    b"# comment\nnameserver 10.0.0.1\ndomain a\nsearch a b\noptions ndots:5\n",
];

/// The input is read as each thing that a runtime hands over: a configuration, a cached result and a resolv.conf.
#[test]
fn fuzz_cni_input() {
    crate::fuzzer::run(&SAMPLES, |input| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, input).unwrap();
        result_cache::read(file.path()).ok();
        let dns = Dns::from_resolv_conf(file.path()).unwrap_or_default();
        let Ok(whole) = json::parse(input) else { return };
        config::network_and_data_dir(&whole);
        let in_list = || networks::our_plugin(&whole).and_then(Config::new);
        let Ok(config) = Config::new(whole.clone()).or_else(|_| in_list()) else { return };
        let address = "10.0.0.10".parse().unwrap();
        config.valid_attachments().ok();
        request::with_fixed_addresses(&config, Default::default(), &[]).ok();
        result::check(&config, &[address]).ok();
        result::of(&config, &[Address { address, subnet_length: 24, gateway: None }], &dns);

        // No range may reach outside the host's block.
        let mut blocks = config.ranges.subnets();
        blocks.extend(["10.0.0.0/24", "fd00::/64"].map(|block| block.parse::<cidrd::Cidr>().unwrap()));
        for set in config.ranges.resolve(&blocks).into_iter().flatten() {
            let is_inside = |bits| set.block.contains(crate::address::from_bits(set.block.family(), bits).into());
            assert!(set.ranges.iter().all(|range| is_inside(*range.bits.start()) && is_inside(*range.bits.end())));
        }
    });
}
