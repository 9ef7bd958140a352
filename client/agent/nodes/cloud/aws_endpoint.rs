//! The URL of EC2's API, by the AWS SDK's rules.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;

/// How a region's name starts, its domain, and its dual-stack domain.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
];

/// `--aws-endpoint` wins, then the SDK's endpoint for EC2, then its endpoint for all services, then the region's.
pub fn resolve(flag: Option<&http::Uri>, config: &SdkConfig, region: &str) -> String {
    let (fips, dual_stack) = (config.use_fips() == Some(true), config.use_dual_stack() == Some(true));
    let key = ServiceConfigKey::builder().service_id("EC2").env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
    let for_ec2 = config.service_config().zip(key.ok()).and_then(|(services, key)| services.load_config(key));
    let Some(url) = flag.map(ToString::to_string).or(for_ec2).or(config.endpoint_url().map(str::to_owned)) else {
        return of_region(region, fips, dual_stack);
    };
    if fips || dual_stack {
        tracing::warn!("the FIPS and dual-stack settings have no effect on EC2, whose endpoint is set to {url}");
    }
    url
}

fn of_region(region: &str, fips: bool, dual_stack: bool) -> String {
    let partition = PARTITIONS.into_iter().find(|(start, ..)| region.starts_with(start));
    let (_, domain, dual_stack_domain) = partition.unwrap_or(("", "amazonaws.com", "api.aws"));
    // GovCloud's ordinary endpoints are its FIPS endpoints.
    let service = if fips && (dual_stack || !region.starts_with("us-gov-")) { "ec2-fips" } else { "ec2" };
    format!("https://{service}.{region}.{}", if dual_stack { dual_stack_domain } else { domain })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_and_the_fips_and_dual_stack_settings_choose_the_host() {
        for (region, fips, dual_stack, host) in [
            ("us-east-1", false, false, "ec2.us-east-1.amazonaws.com"),
            ("us-east-1", true, false, "ec2-fips.us-east-1.amazonaws.com"),
            ("us-east-1", false, true, "ec2.us-east-1.api.aws"),
            ("us-east-1", true, true, "ec2-fips.us-east-1.api.aws"),
            ("us-gov-west-1", true, false, "ec2.us-gov-west-1.amazonaws.com"),
            ("us-gov-west-1", true, true, "ec2-fips.us-gov-west-1.api.aws"),
            ("cn-north-1", false, false, "ec2.cn-north-1.amazonaws.com.cn"),
            ("cn-north-1", false, true, "ec2.cn-north-1.api.amazonwebservices.com.cn"),
            ("us-isob-east-1", false, false, "ec2.us-isob-east-1.sc2s.sgov.gov"),
            ("eusc-de-east-1", false, false, "ec2.eusc-de-east-1.amazonaws.eu"),
        ] {
            let config = SdkConfig::builder().use_fips(fips).use_dual_stack(dual_stack).build();
            assert_eq!(resolve(None, &config, region), format!("https://{host}"));
        }
    }
}
