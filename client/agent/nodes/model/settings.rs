//! The address plan: its flags, checked against each other, and what follows from them for a Node.

use std::{collections::BTreeMap, net::Ipv6Addr};

use anyhow::{bail, ensure};
use cidrd::{Cidr, Family, PoolSpec};

use super::{
    flags::{AllocatorType, CloudFlags, Ipv4Source, Ipv6Source, PlanFlags},
    node::Node,
    source::Source,
};

#[derive(Debug, Clone)]
pub struct Settings {
    pub cluster_name: String,
    pub cluster_id: Option<String>,
    pub space: String,
    /// `--pool`, or the pool that holds `cluster_ranges`.
    pub pool: Option<String>,
    pub cluster_ranges: Vec<Cidr>,
    pub service_ranges: Vec<Cidr>,
    /// The block sizes that flags give.
    pub mask_sizes: BTreeMap<Family, u8>,
    /// The sources that flags give.
    pub sources: BTreeMap<Family, Source>,
    /// Whether a Node's provider ID chooses the source of a family that `sources` lacks.
    pub by_provider: bool,
    pub cloud: CloudFlags,
    pub select_pools: bool,
    pub allow_pinning: bool,
    pub host_prefix_allow: Vec<Cidr>,
    pub host_prefix_gateways: Vec<Ipv6Addr>,
    pub host_prefix_fallback: bool,
}

impl Settings {
    /// Settings that are complete enough to serve Nodes.
    pub fn new(flags: &PlanFlags) -> anyhow::Result<Self> {
        let settings = Self::for_audit(flags)?;
        ensure!(flags.allocate_node_cidrs, "--allocate-node-cidrs=false leaves the agent nothing to do");
        let addresses = settings.cloud.aws_node_addresses.then_some(Source::Aws);
        settings
            .sources
            .values()
            .copied()
            .chain(addresses)
            .try_for_each(Source::check_built)
            .map_err(anyhow::Error::msg)?;
        let families = &settings.cloud.node_ip_families;
        ensure!(
            matches!(families[..], [_] | [_, _]) && families.first() != families.get(1),
            "--node-ip-families names a family twice"
        );
        let has_pools = settings.pool.is_some() || settings.select_pools;
        let needs_pools = (settings.sources.is_empty() && !settings.by_provider)
            || settings.sources.values().any(|&source| source == Source::Pool);
        ensure!(has_pools || !needs_pools, "give --cluster-cidr, or --pool to use a pool that the server has");
        let is_managed = !settings.cluster_ranges.is_empty();
        let lacks =
            |family| !has_pools || (is_managed && !settings.select_pools && settings.cluster_range(family).is_none());
        for (&family, _) in settings.sources.iter().filter(|&(_, &source)| source == Source::Pool) {
            ensure!(!lacks(family), "{family} is to come from the pool, but --cluster-cidr has no {family} range");
        }
        ensure!(
            !(settings.host_prefix_fallback && lacks(Family::Ipv6)),
            "--host-prefix-fallback needs an IPv6 range to fall back to, in --cluster-cidr or --pool"
        );
        Ok(settings)
    }

    /// Settings for `audit`. They agree with each other, but need not say where blocks come from.
    pub fn for_audit(flags: &PlanFlags) -> anyhow::Result<Self> {
        one_per_family("--cluster-cidr", &flags.cluster_cidr)?;
        one_per_family("--service-cluster-ip-range", &flags.service_cluster_ip_range)?;
        let name = &flags.cluster_name;
        let ipv4 = flags.ipv4_source.map(|source| match source {
            Ipv4Source::Pool => (Family::Ipv4, Source::Pool),
            Ipv4Source::Gce => (Family::Ipv4, Source::Gce),
        });
        let ipv6 = flags.ipv6_source.map(|source| match source {
            Ipv6Source::Pool => (Family::Ipv6, Source::Pool),
            Ipv6Source::Gce => (Family::Ipv6, Source::Gce),
            Ipv6Source::Aws => (Family::Ipv6, Source::Aws),
            Ipv6Source::HostPrefix => (Family::Ipv6, Source::HostPrefix),
        });
        let managed_pool = (!flags.cluster_cidr.is_empty()).then(|| format!("{name}-pods"));
        let given = |text: &Option<String>| cidrd::wire::given(text.as_deref()?);
        let mut settings = Self {
            cluster_name: name.to_owned(),
            cluster_id: given(&flags.cluster_id),
            space: cidrd::wire::decode_space(&flags.space),
            pool: managed_pool.or(given(&flags.pool)),
            cluster_ranges: flags.cluster_cidr.clone(),
            service_ranges: flags.service_cluster_ip_range.clone(),
            mask_sizes: BTreeMap::new(),
            sources: ipv4.into_iter().chain(ipv6).collect(),
            by_provider: flags.cidr_allocator_type == AllocatorType::CloudAllocator,
            cloud: flags.cloud.clone(),
            select_pools: flags.select_pools,
            allow_pinning: flags.allow_pinning,
            host_prefix_allow: flags.host_prefix_allow.clone(),
            host_prefix_gateways: flags.host_prefix_gateway.clone(),
            host_prefix_fallback: flags.host_prefix_fallback,
        };
        settings.mask_sizes = settings.checked_mask_sizes(flags)?;
        for range in &settings.cluster_ranges {
            let size = settings.managed_mask_size(range.family());
            ensure!(
                range.prefix_length() <= size,
                "--cluster-cidr {range} is smaller than one Node's /{size}; widen it, or set {}",
                mask_flag(range.family())
            );
        }
        Ok(settings)
    }

    /// Whether the agent keeps its pool in line with `--cluster-cidr`.
    pub fn manages_pool(&self) -> bool {
        !self.cluster_ranges.is_empty()
    }

    pub fn cluster_range(&self, family: Family) -> Option<Cidr> {
        self.cluster_ranges.iter().copied().find(|range| range.family() == family)
    }

    pub fn managed_mask_size(&self, family: Family) -> u8 {
        self.mask_sizes.get(&family).copied().unwrap_or_else(|| PoolSpec::default().prefix_length(family))
    }

    pub fn owner_prefix(&self) -> String {
        format!("node/{}/", self.cluster_name)
    }

    pub fn source_of(&self, node: &Node, family: Family) -> Source {
        let by_provider = match (node.provider_id.split_once("://"), family) {
            _ if !self.by_provider => Source::Pool,
            (Some(("gce", _)), _) => Source::Gce,
            (_, Family::Ipv4) => Source::Pool,
            (Some(("aws", _)), Family::Ipv6) => Source::Aws,
            (_, Family::Ipv6) => Source::HostPrefix,
        };
        self.sources.get(&family).copied().unwrap_or(by_provider)
    }

    /// The families that a Node gets, in order, given those of the pools that it may draw from.
    pub fn families(&self, node: &Node, of_pools: impl Iterator<Item = Family>) -> Vec<Family> {
        let of = |ranges: &[Cidr]| ranges.iter().map(|range| range.family()).collect::<Vec<_>>();
        let (of_cluster, of_services) = (of(&self.cluster_ranges), of(&self.service_ranges));
        let mut families: Vec<_> =
            of_cluster.iter().copied().chain(of_pools).chain(self.sources.keys().copied()).collect();
        if self.by_provider {
            // As each cloud's own allocator decides: GCE's by the services' families, while AWS's is for IPv6.
            match self.source_of(node, Family::Ipv6) {
                Source::Gce => families.extend(&of_services),
                Source::Aws => families.push(Family::Ipv6),
                _ => {}
            }
            let alone = if self.source_of(node, Family::Ipv4) == Source::Gce { Family::Ipv4 } else { Family::Ipv6 };
            families.extend(families.is_empty().then_some(alone));
        }
        families.sort();
        families.dedup();
        // The first family must be the cluster's primary one, which the services' ranges also show.
        let order = if of_cluster.len() == 2 || of_services.is_empty() { of_cluster } else { of_services };
        families.sort_by_key(|family| order.first() != Some(family));
        families
    }

    fn checked_mask_sizes(&self, flags: &PlanFlags) -> anyhow::Result<BTreeMap<Family, u8>> {
        // To kube-controller-manager, 0 means not given.
        let given = |size: Option<u8>| size.filter(|&size| size != 0);
        let by_family =
            [(Family::Ipv4, flags.node_cidr_mask_size_ipv4), (Family::Ipv6, flags.node_cidr_mask_size_ipv6)];
        let mut sizes: BTreeMap<_, _> =
            by_family.into_iter().filter_map(|(family, size)| Some((family, given(size)?))).collect();
        let in_use = |family: &Family| self.cluster_range(*family).is_some() || self.sources.contains_key(family);
        let families: Vec<_> = Family::ALL.iter().copied().filter(in_use).collect();
        if let Some(size) = given(flags.node_cidr_mask_size) {
            ensure!(sizes.is_empty(), "--node-cidr-mask-size cannot be given with --node-cidr-mask-size-ipv4 or -ipv6");
            let [family] = families[..] else {
                bail!(
                    "--node-cidr-mask-size needs a single-stack --cluster-cidr; use --node-cidr-mask-size-ipv4 and -ipv6"
                );
            };
            sizes.insert(family, size);
        }
        for (&family, &size) in &sizes {
            ensure!(size <= family.width(), "a Node's {family} block cannot be a /{size}; use 1 to {}", family.width());
            ensure!(
                !self.manages_pool() || self.by_provider || families.contains(&family),
                "{} is given, but --cluster-cidr has no {family} range",
                mask_flag(family)
            );
        }
        Ok(sizes)
    }
}

pub fn mask_flag(family: Family) -> String {
    format!("--node-cidr-mask-size-{}", family.as_str().to_lowercase())
}

fn one_per_family(flag: &str, ranges: &[Cidr]) -> anyhow::Result<()> {
    match ranges {
        [first, second] if first.family() == second.family() => {
            bail!("{flag} has two {} ranges, {first} and {second}; give one per family", first.family())
        }
        [_, _, _, ..] => bail!("{flag} has {} ranges; give at most two, one per family", ranges.len()),
        _ => Ok(()),
    }
}

#[cfg(test)]
impl Settings {
    /// From a line of flags, whatever the environment says.
    pub fn parse(line: &str) -> Self {
        use clap::{Args, FromArgMatches};
        let command = PlanFlags::augment_args(clap::Command::new("test").no_binary_name(true));
        let matches = command.mut_args(|arg| arg.env(None)).try_get_matches_from(line.split(' ')).unwrap();
        Self::new(&PlanFlags::from_arg_matches(&matches).unwrap()).unwrap()
    }
}
