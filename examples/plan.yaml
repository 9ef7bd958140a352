# A company with two data centres and an office. Load it with: cidrctl apply -f examples/plan.yaml
name: example
pools:
  - {name: company, ranges: [10.0.0.0/8, "2001:db8::/32"], ipv4_prefix_length: 16, ipv6_prefix_length: 48, description: All that we route}

  - {name: fra, parent: company, ranges: [10.16.0.0/12, "2001:db8:100::/40"], description: Frankfurt}
  - {name: fra-pods, parent: fra, ranges: [10.16.0.0/16, "2001:db8:100::/56"], cooldown: 10m, description: A block for each Node}
  - name: fra-machines
    parent: fra
    kind: addresses
    ranges: [10.17.0.0/24]
    gateways: [10.17.0.1]
    exclusions: [10.17.0.240-10.17.0.254]
    cooldown: 24h
    labels: {vlan: "110"}
  - {name: fra-load-balancers, parent: fra-machines, kind: addresses, ranges: [10.17.0.200-10.17.0.207]}
  - {name: fra-storage, parent: fra, kind: addresses, ranges: [10.17.1.0/25], labels: {vlan: "120"}}
  - {name: fra-links, parent: fra, ranges: [10.17.255.0/28], ipv4_prefix_length: 31, strategy: pack, description: Point to point}

  - {name: ams, parent: company, ranges: [10.32.0.0/12, "2001:db8:200::/40"], description: Amsterdam}
  - {name: ams-pods, parent: ams, ranges: [10.32.0.0/16, "2001:db8:200::/56"], cooldown: 10m}
  - {name: ams-machines, parent: ams, kind: addresses, ranges: [10.33.0.0/23], gateways: [10.33.0.1], labels: {vlan: "210"}}
  - {name: ams-old, parent: ams, kind: addresses, ranges: [10.33.8.0/24], draining: true, description: Moving to ams-machines}

  - {name: office, parent: company, ranges: [10.64.0.0/20]}
  - {name: office-wired, parent: office, kind: addresses, ranges: [10.64.1.0/24], gateways: [10.64.1.1], exclusions: [10.64.1.128/25]}
  - {name: lab, parent: company, ranges: [10.200.0.0/16], description: Reserve a subnet here for an experiment}

reservations:
  - {owner: fra/dns-1, blocks: [10.17.0.2], labels: {team: network}, description: Resolver}
  - {owner: fra/dns-2, blocks: [10.17.0.3], labels: {team: network}, description: Resolver}
  - {owner: fra/db-1, blocks: [10.17.0.20], labels: {team: data}, description: "PostgreSQL, primary"}
  - {owner: fra/db-2, blocks: [10.17.0.21], labels: {team: data}, description: "PostgreSQL, standby"}
  - {owner: fra/ingress, blocks: [10.17.0.200], labels: {team: platform}}
  - {owner: fra/nas, blocks: [10.17.1.10], labels: {team: data}}
  - {owner: link/fra-ams-1, blocks: [10.17.255.0/31]}
  - {owner: link/fra-ams-2, blocks: [10.17.255.2/31]}
  - {owner: link/fra-office, blocks: [10.17.255.4/31]}
  - {owner: link/fra-transit-1, blocks: [10.17.255.6/31]}
  - {owner: link/fra-transit-2, blocks: [10.17.255.8/31]}
  - {owner: link/fra-exchange, blocks: [10.17.255.10/31]}
  - {owner: link/fra-lab, blocks: [10.17.255.12/31]}
  - {owner: link/fra-backup, blocks: [10.17.255.14/31]}
  - {owner: ams/backup, blocks: [10.33.8.12], description: Tape library}
  - {owner: office/printer, blocks: [10.64.1.9], description: Second floor}
  - {owner: vpn, blocks: [10.250.0.0/16], labels: {team: network}, description: Remote access}
