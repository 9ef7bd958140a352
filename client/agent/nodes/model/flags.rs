//! The flags that say which blocks Nodes get.

use std::net::Ipv6Addr;

use cidrd::{Cidr, DEFAULT_SPACE};
use clap::{ArgAction, Args, ValueEnum, builder::BoolishValueParser};

/// Which blocks Nodes get.
#[derive(Debug, Args)]
#[command(next_help_heading = "Address plan")]
pub struct PlanFlags {
    /// The pods' ranges, one per family, in the order that Nodes get them; kept in the pool CLUSTER_NAME-pods
    #[arg(long, env = "CIDRD_CLUSTER_CIDR", value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = range)]
    pub cluster_cidr: Vec<Cidr>,
    /// Use an operator's pool instead, and never change it
    #[arg(long, env = "CIDRD_POOL", value_name = "NAME", conflicts_with = "cluster_cidr")]
    pub pool: Option<String>,
    /// The services' ranges, which no Node gets
    #[arg(long, env = "CIDRD_SERVICE_CLUSTER_IP_RANGE", value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = range)]
    pub service_cluster_ip_range: Vec<Cidr>,
    /// A Node's block size in a single-stack cluster [default: 24 or 64]
    #[arg(long, env = "CIDRD_NODE_CIDR_MASK_SIZE", value_name = "N")]
    pub node_cidr_mask_size: Option<u8>,
    /// A Node's IPv4 block size [default: 24, or that of --pool]
    #[arg(long, env = "CIDRD_NODE_CIDR_MASK_SIZE_IPV4", value_name = "N")]
    pub node_cidr_mask_size_ipv4: Option<u8>,
    /// A Node's IPv6 block size [default: 64, or that of --pool, or by the host's prefix]
    #[arg(long, env = "CIDRD_NODE_CIDR_MASK_SIZE_IPV6", value_name = "N")]
    pub node_cidr_mask_size_ipv6: Option<u8>,
    /// Accepted from kube-controller-manager's flags; it must be true
    #[arg(long, env = "CIDRD_ALLOCATE_NODE_CIDRS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    pub allocate_node_cidrs: bool,
    /// Where blocks come from, unless a source flag says
    #[arg(long, env = "CIDRD_CIDR_ALLOCATOR_TYPE", default_value = "RangeAllocator", value_name = "TYPE")]
    pub cidr_allocator_type: AllocatorType,
    /// Where IPv4 blocks come from [default: pool]
    #[arg(long, env = "CIDRD_IPV4_SOURCE", value_name = "SOURCE")]
    pub ipv4_source: Option<Ipv4Source>,
    /// Where IPv6 blocks come from [default: pool]
    #[arg(long, env = "CIDRD_IPV6_SOURCE", value_name = "SOURCE")]
    pub ipv6_source: Option<Ipv6Source>,
    /// Let a Node's labels choose among the auto_select pools, before the cluster's own
    #[arg(long, env = "CIDRD_SELECT_POOLS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub select_pools: bool,
    /// Let a Node's annotations pin it to a pool, a size or a block
    #[arg(long, env = "CIDRD_ALLOW_PINNING", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub allow_pinning: bool,
    /// The only ranges in which a Node may claim a host prefix [default: any]
    #[arg(long, env = "CIDRD_HOST_PREFIX_ALLOW", value_name = "CIDR[,CIDR]", value_delimiter = ',')]
    pub host_prefix_allow: Vec<Cidr>,
    /// Gateways to keep out of blocks from a host's prefix; one such as ::1 counts from the start of each prefix
    #[arg(long, env = "CIDRD_HOST_PREFIX_GATEWAY", value_name = "ADDRESS[,ADDRESS]", value_delimiter = ',')]
    pub host_prefix_gateway: Vec<Ipv6Addr>,
    /// Give a Node that has published that it has no prefix a block of the cluster's IPv6 range
    #[arg(long, env = "CIDRD_HOST_PREFIX_FALLBACK", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub host_prefix_fallback: bool,
    /// Names the cluster's pool and owners; unique among the clusters of a space
    #[arg(long, env = "CIDRD_CLUSTER_NAME", default_value = "kubernetes", value_name = "NAME", value_parser = cidrd::program::cluster_name)]
    pub cluster_name: String,
    /// For a rebuilt cluster: the ID of the one that it replaces [default: the UID of kube-system]
    #[arg(long, env = "CIDRD_CLUSTER_ID", value_name = "ID")]
    pub cluster_id: Option<String>,
    /// The routing domain that the cluster is in
    #[arg(long, env = "CIDRD_SPACE", default_value = DEFAULT_SPACE, value_name = "NAME")]
    pub space: String,
    #[command(flatten)]
    pub cloud: CloudFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum AllocatorType {
    RangeAllocator,
    /// By each Node's providerID: GCE, AWS, or else the host's prefix
    CloudAllocator,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Ipv4Source {
    Pool,
    Gce,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Ipv6Source {
    Pool,
    HostPrefix,
    Gce,
    Aws,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Clouds")]
pub struct CloudFlags {
    /// Compute Engine's API
    #[arg(long, env = "CIDRD_GCE_ENDPOINT", default_value = "https://compute.googleapis.com", value_name = "URL")]
    pub gce_endpoint: http::Uri,
    /// EC2's API [default: as the AWS SDK's settings say]
    #[arg(long, env = "CIDRD_AWS_ENDPOINT", value_name = "URL")]
    pub aws_endpoint: Option<http::Uri>,
    /// Write status.addresses of AWS Nodes; only for clusters in which nothing else does
    #[arg(long, env = "CIDRD_AWS_NODE_ADDRESSES", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    pub aws_node_addresses: bool,
    /// The families of those addresses, in order
    #[arg(
        long,
        env = "CIDRD_NODE_IP_FAMILIES",
        default_value = "ipv4,ipv6",
        value_name = "FAMILY[,FAMILY]",
        value_delimiter = ','
    )]
    pub node_ip_families: Vec<cidrd::Family>,
}

/// kube-controller-manager takes a range with host bits to mean the block around it.
fn range(text: &str) -> Result<Cidr, cidrd::AddressError> {
    Cidr::parse_interface(text).map(|(_, block)| block)
}
