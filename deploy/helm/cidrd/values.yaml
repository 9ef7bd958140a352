# The pods' ranges, one per family: "10.32.0.0/12", or ["10.32.0.0/12", "fd00:10::/48"] for dual-stack.
clusterCIDR: ""
# Or an operator's pool, which the agent never changes.
pool: ""
# The services' ranges. Those of ServiceCIDR objects are avoided anyway.
serviceCIDR: ""
clusterName: kubernetes

image:
  repository: localhost/cidrd
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Neither cluster DNS nor a Service IP works before the pod network does.
apiServer:
  # A name, or an address of either family. The pod's own host, if empty.
  host: ""
  port: 6443

# Where the ports for other hosts listen: 0.0.0.0 for IPv4 only, or "[::]" for both families.
# If empty, it is "[::]" where the pods' first or only family is IPv6, and otherwise 0.0.0.0.
bindAddress: ""

server:
  # Off to use a central server, which agent.server names.
  enabled: true
  # Keeps the pod on one Node, and so with its data. Otherwise it runs on any control-plane Node.
  nodeName: ""
  # Replaces the choice of control-plane Nodes.
  nodeSelector: {}
  hostPath: /var/lib/cidrd
  # A PersistentVolumeClaim, in place of the host path.
  existingClaim: ""
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# The web page and JSON, on the server's port.
web:
  enabled: true
  # The names of proxies in front of it.
  hosts: []

agent:
  # Off only while a backup is imported.
  enabled: true
  # Of nodes, pods, resources and cluster-api.
  # If empty: pods with cni.auto, and nodes unless that is set with no clusterCIDR, pool or source.
  controllers: []
  # How long the plugin's grants outlive their pod, Node or workload: from 1s to 24h.
  reclaimAfter: 5m
  # With server.enabled=false: https://HOST:PORT, with commas between replicas.
  server: ""
  # A name in its certificate, if that is not its host.
  serverName: ""
  # A Secret with ca.crt, if no public authority has signed it.
  caSecret: ""
  # A Secret with the key token, in place of the agent's ServiceAccount token.
  tokenSecret: ""
  # pool or gce
  ipv4Source: ""
  # pool, host-prefix, gce or aws
  ipv6Source: ""
  # Chooses the sources by each Node's providerID.
  cloudAllocator: false
  awsNodeAddresses: false
  nodeMaskSizeIPv4: null
  nodeMaskSizeIPv6: null
  extraArgs: []
  # For a cloud's credentials, where the host's own are not used.
  env: []
  resources:
    requests: {cpu: 20m, memory: 48Mi}

# Publishes each host's IPv6 prefixes, for agent.ipv6Source=host-prefix. It needs apiServer.host.
publisher:
  enabled: false
  extraArgs: []
  resources:
    requests: {cpu: 5m, memory: 16Mi}

cni:
  # Copies cidrd-cni to every Node.
  enabled: false
  # Also connects it to the server, with TLS and a credential for each Node, and frees what leaks.
  auto: false
  # The pools that hosts may take addresses from. A final * matches any ending.
  pools: []
  # In place of the certificate that the server's pod makes: a Secret with tls.crt, tls.key and ca.crt, for remote.serverName.
  tlsSecret: ""
  # Or cert-manager's Issuer/NAME or ClusterIssuer/NAME. It must supply ca.crt.
  certManagerIssuer: ""
  binDir: /opt/cni/bin
  # For `cidrd-cni daemon`.
  extraArgs: []
  resources:
    requests: {cpu: 1m, memory: 8Mi}

# Serves other hosts, with TLS and authentication.
remote:
  enabled: false
  port: 7431
  # A Secret with tls.crt and tls.key. Client certificates and replicas also need ca.crt.
  tlsSecret: cidrd-tls
  # A Secret with access.yaml.
  accessSecret: cidrd-access
  clientCertificates: false
  # A name in the certificate, by which replicas and the hosts of cni.auto know the server.
  serverName: cidrd

# Keeps the data in etcd, in place of a host's disk.
etcd:
  endpoints: []
  # More than one needs remote.enabled or cni.auto, for the calls between them.
  replicas: 1
  prefix: /cidrd/
  # A Secret with etcd's ca.crt.
  caSecret: ""
  # A Secret with a client's tls.crt and tls.key.
  certSecret: ""
  user: ""
  # A Secret with that user's password.
  passwordSecret: ""

backup:
  enabled: false
  every: 1h
  keep: 24
  hostPath: /var/lib/cidrd-backups
  # A PersistentVolumeClaim, in place of the host path.
  existingClaim: ""
  resources:
    requests: {cpu: 1m, memory: 16Mi}

monitoring:
  # Opens the metrics ports, which the probes also use, to other hosts.
  enabled: false
  serverPort: 7432
  agentPort: 7433
  # Also offer kube-controller-manager's node_ipam_controller_* series.
  controllerManagerMetrics: false
  # A PodMonitor and a PrometheusRule, which need the Prometheus Operator's CRDs.
  prometheusOperator: false
  # What Prometheus selects those by.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
