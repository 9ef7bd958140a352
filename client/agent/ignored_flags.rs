//! Finds the flags that were given and can have no effect, so that the user is told.
//!
//! They are not errors, since one set of flags often serves several clusters, or both the agent and `audit`.

use cidrd::Family;
use clap::{ArgMatches, parser::ValueSource};

use crate::{
    flags::{Command, Controller, ControllerFlags, Flags},
    kube::flags::KubeFlags,
    nodes::{
        flags::RunFlags,
        model::flags::{AllocatorType, Ipv4Source, Ipv6Source, PlanFlags},
    },
};

/// Some flags, whether they are ignored, and why.
type Rule = (&'static [&'static str], bool, &'static str);

const CREDENTIALS: &[&str] = &["ca-file", "server-name", "cert-file", "key-file", "token-file"];
const LEASE: &[&str] = &[
    "leader-elect-lease-duration",
    "leader-elect-renew-deadline",
    "leader-elect-retry-period",
    "leader-elect-resource-name",
    "leader-elect-resource-namespace",
];

/// One message for each such flag.
pub fn find(flags: &Flags, matches: &ArgMatches) -> Vec<String> {
    let rules = match &flags.command {
        None => {
            [of_controllers(&flags.controllers), of_run(&flags.run), of_plan(&flags.run.plan), of_kube(&flags.run.kube)]
                .concat()
        }
        Some(Command::Advertise(advertise)) => [
            vec![(&CREDENTIALS[2..], true, "because advertise never calls the cidrd server")],
            of_kube(&advertise.kube),
        ]
        .concat(),
        Some(Command::Publish(publish)) => {
            [vec![(CREDENTIALS, true, "because publish never calls the cidrd server")], of_kube(&publish.kube)].concat()
        }
        Some(Command::FromWhereabouts(moving)) => {
            let rules: Vec<Rule> = vec![
                (&["whereabouts-namespace"], !moving.back, "without --back"),
                (&["drop-static-addresses"], moving.back, "with --back"),
            ];
            [rules, of_kube(&moving.kube)].concat()
        }
        Some(Command::FromInCluster(adopt)) => {
            [vec![(&["settle"][..], !adopt.apply, "without --apply")], of_kube(&adopt.kube)].concat()
        }
        Some(Command::Crds(_)) => vec![(CREDENTIALS, true, "because crds never calls the cidrd server")],
        Some(Command::Audit(audit)) => {
            [of_audit(audit.server.is_some()), of_plan(&audit.plan), of_kube(&audit.kube)].concat()
        }
    };
    let matches = matches.subcommand().map_or(matches, |(_, matches)| matches);
    let is_given = |flag: &str| {
        let id = flag.replace('-', "_");
        let is_off = matches!(matches.try_get_one::<bool>(&id), Ok(Some(false)));
        !is_off && matches.value_source(&id).is_some_and(|source| source != ValueSource::DefaultValue)
    };
    let ignored = rules.into_iter().flat_map(|(flags, is_ignored, why)| {
        flags.iter().filter(move |flag| is_given(flag) && is_ignored).map(move |flag| (flag, why))
    });
    let mut ignored = Vec::from_iter(ignored);
    ignored.sort_by_key(|&(flag, _)| flag);
    ignored.dedup_by_key(|&mut (flag, _)| flag);
    ignored.into_iter().map(|(flag, why)| format!("--{flag} has no effect {why}")).collect()
}

fn of_controllers(flags: &ControllerFlags) -> Vec<Rule> {
    let for_nodes = &[
        "cluster-cidr",
        "pool",
        "service-cluster-ip-range",
        "node-cidr-mask-size",
        "node-cidr-mask-size-ipv4",
        "node-cidr-mask-size-ipv6",
        "cidr-allocator-type",
        "ipv4-source",
        "ipv6-source",
        "select-pools",
        "allow-pinning",
        "aws-node-addresses",
        "controller-manager-metrics",
    ];
    let has_only_pods = !flags.has(Controller::Nodes) && !flags.serves_claims();
    vec![
        (&["space", "sweep-interval"], has_only_pods, "with only pods in --controllers"),
        (&["namespace"], !flags.has(Controller::ClusterApi), "without cluster-api in --controllers"),
        (&["reclaim-after"], !flags.has(Controller::Pods), "without pods in --controllers"),
        (for_nodes, !flags.has(Controller::Nodes), "without nodes in --controllers"),
    ]
}

fn of_run(flags: &RunFlags) -> Vec<Rule> {
    vec![
        (&["controller-manager-metrics"], flags.metrics_listen.is_none(), "without --metrics-listen"),
        (&["controller-manager-metrics"], flags.plan.cluster_cidr.is_empty(), "without --cluster-cidr"),
        (LEASE, !flags.election.leader_elect, "with --leader-elect=false"),
    ]
}

fn of_kube(flags: &KubeFlags) -> Vec<Rule> {
    vec![(&["kube-api-burst"], flags.kube_api_qps < 0.0, "without a positive --kube-api-qps")]
}

fn of_audit(has_server: bool) -> Vec<Rule> {
    let for_the_server = &["pool", "select-pools", "allow-pinning", "cluster-name", "cluster-id", "space"];
    let for_the_cloud = &["gce-endpoint", "aws-endpoint", "aws-node-addresses", "node-ip-families"];
    vec![
        (CREDENTIALS, !has_server, "without --server"),
        (for_the_server, !has_server, "without --server"),
        (for_the_cloud, true, "because audit never calls a cloud"),
        (&["host-prefix-gateway"], true, "because audit chooses no block"),
        (&["host-prefix-fallback"], !has_server, "without --server"),
    ]
}

fn of_plan(flags: &PlanFlags) -> Vec<Rule> {
    let by_provider = flags.cidr_allocator_type == AllocatorType::CloudAllocator;
    let (ipv4, ipv6) = (flags.ipv4_source, flags.ipv6_source);
    let may_use = |source| ipv6.map_or(by_provider, |given| given == source);
    let may_use_gce = may_use(Ipv6Source::Gce) || ipv4.map_or(by_provider, |given| given == Ipv4Source::Gce);
    let may_use_aws = may_use(Ipv6Source::Aws) || flags.cloud.aws_node_addresses;
    let (cloud_ipv4, cloud_ipv6) =
        (ipv4 == Some(Ipv4Source::Gce), matches!(ipv6, Some(Ipv6Source::Gce | Ipv6Source::Aws)));
    let is_selected_only = flags.select_pools && flags.cluster_cidr.is_empty();
    let allows_ipv4 = flags.host_prefix_allow.iter().any(|range| range.family() == Family::Ipv4);
    let (cloud_decides, pools_decide) =
        ("because the cloud chooses those blocks", "with --select-pools, since each pool's own size applies");
    vec![
        (
            &["host-prefix-allow", "host-prefix-gateway", "host-prefix-fallback"],
            !may_use(Ipv6Source::HostPrefix),
            "without --ipv6-source=host-prefix",
        ),
        (&["host-prefix-allow"], allows_ipv4, "for its IPv4 ranges, since host prefixes are IPv6"),
        (&["gce-endpoint"], !may_use_gce, "unless a source is gce"),
        (&["aws-endpoint"], !may_use_aws, "without --ipv6-source=aws or --aws-node-addresses"),
        (&["node-ip-families"], !flags.cloud.aws_node_addresses, "without --aws-node-addresses"),
        (&["node-cidr-mask-size-ipv4"], cloud_ipv4, cloud_decides),
        (&["node-cidr-mask-size-ipv6"], cloud_ipv6, cloud_decides),
        (&["node-cidr-mask-size"], cloud_ipv4 || cloud_ipv6, cloud_decides),
        (&["select-pools", "allow-pinning"], cloud_ipv4 && cloud_ipv6, "because the cloud chooses every block"),
        (&["node-cidr-mask-size-ipv4"], is_selected_only, pools_decide),
        (
            &["node-cidr-mask-size", "node-cidr-mask-size-ipv6"],
            is_selected_only && !may_use(Ipv6Source::HostPrefix),
            pools_decide,
        ),
        (&["cidr-allocator-type"], by_provider && ipv4.is_some() && ipv6.is_some(), "when both sources are given"),
    ]
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches};

    use super::*;

    fn ignored(line: &str) -> String {
        let command = Flags::command().mut_args(|arg| arg.env(None));
        let matches = command.try_get_matches_from(["cidrd-agent"].into_iter().chain(line.split(' '))).unwrap();
        let messages = find(&Flags::from_arg_matches(&matches).unwrap(), &matches);
        Vec::from_iter(messages.iter().filter_map(|message| message.split(' ').next())).join(" ")
    }

    #[test]
    fn a_flag_is_reported_only_where_it_has_no_effect() {
        for (flag, ignored_with, used_with) in [
            ("--host-prefix-gateway=::1", "--pool=a", "--ipv6-source=host-prefix"),
            ("--host-prefix-fallback", "--ipv6-source=aws", "--cidr-allocator-type=CloudAllocator"),
            ("--gce-endpoint=http://localhost", "--ipv6-source=aws", "--ipv4-source=gce"),
            ("--aws-endpoint=http://localhost", "--ipv4-source=gce", "--aws-node-addresses"),
            ("--node-ip-families=ipv4,ipv6", "--ipv6-source=aws", "--aws-node-addresses"),
            ("--node-cidr-mask-size-ipv4=26", "--ipv4-source=gce", "--ipv6-source=gce"),
            ("--node-cidr-mask-size-ipv4=26", "--select-pools", "--select-pools --cluster-cidr=10.0.0.0/8"),
            ("--node-cidr-mask-size-ipv6=80", "--select-pools", "--select-pools --ipv6-source=host-prefix"),
            ("--allow-pinning", "--ipv4-source=gce --ipv6-source=gce", "--ipv4-source=gce"),
            ("--leader-elect-retry-period=1s", "--leader-elect=false", "--leader-elect"),
            ("--kube-api-burst=5", "--kube-api-qps=-1", "--kube-api-qps=5"),
            ("--controller-manager-metrics", "--pool=a", "--cluster-cidr=10.0.0.0/8 --metrics-listen=127.0.0.1:0"),
            ("--token-file=a", "publish --node-name=a", "--pool=a"),
            ("--space=a", "--controllers=pods", "--controllers=resources"),
            ("--namespace=a", "--controllers=resources", "--controllers=cluster-api"),
            ("--pool=a", "audit", "audit --server=http://localhost"),
        ] {
            assert_eq!(ignored(&format!("{ignored_with} {flag}")), flag.split('=').next().unwrap());
            assert_eq!(ignored(&format!("{used_with} {flag}")), "", "{used_with} {flag}");
        }
        assert_eq!(ignored("--pool=a --host-prefix-fallback=false"), "");
    }
}
