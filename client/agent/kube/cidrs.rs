//! CIDRs as Kubernetes objects hold them.

use cidrd::{AddressError, Cidr};
use k8s_openapi::api::networking::v1::ServiceCIDR;

/// Reads a CIDR as Kubernetes does. Before 1.36 the API server stores CIDRs with host bits, leading zeros or
/// IPv4-mapped addresses.
pub fn parse_stored(text: &str) -> Option<Cidr> {
    match Cidr::parse_interface(text) {
        Ok((_, block)) => Some(block),
        Err(AddressError::LeadingZeros { likely, .. } | AddressError::Ipv4Mapped { likely, .. }) => {
            parse_stored(&likely)
        }
        Err(_) => None,
    }
}

pub fn service_ranges(object: &ServiceCIDR) -> Vec<Cidr> {
    let texts = object.spec.iter().flat_map(|spec| spec.cidrs.iter().flatten());
    texts.filter_map(|text| parse_stored(text)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sloppy_pod_cidrs_mean_what_they_do_to_kubernetes() {
        for stored in ["10.8.0.7/24", "010.008.0.0/024", "::ffff:10.8.0.0/120"] {
            assert_eq!(parse_stored(stored), "10.8.0.0/24".parse().ok(), "{stored}");
        }
    }
}
