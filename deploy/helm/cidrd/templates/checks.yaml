{{- with .Values }}
{{- $hasServer := include "cidrd.hasServer" $ }}
{{- $hasPlan := include "cidrd.hasNodePlan" $ }}
{{- $controllers := include "cidrd.controllers" $ }}
{{- if and (contains "nodes" $controllers) (not $hasPlan) }}
{{- fail "set clusterCIDR to the pods' range, as in --set clusterCIDR=10.32.0.0/12; for pods' addresses alone, set cni.auto, with no nodes in agent.controllers" }}
{{- end }}
{{- if and $hasPlan (not (contains "nodes" $controllers)) }}
{{- fail "agent.controllers lacks nodes, so leave out clusterCIDR, pool and the agent's sources" }}
{{- end }}
{{- if and .cni.auto (not (contains "pods" $controllers)) }}
{{- fail "cni.auto needs pods in agent.controllers, or the addresses of dead Nodes leak" }}
{{- end }}
{{- if and (not .cni.auto) (or .cni.pools .cni.tlsSecret .cni.certManagerIssuer) }}
{{- fail "cni.pools, cni.tlsSecret and cni.certManagerIssuer need cni.auto" }}
{{- end }}
{{- if and .cni.auto $hasServer (not (or .cni.pools $hasPlan)) }}
{{- fail "set cni.pools to the pools that hosts may use, as in --set 'cni.pools={storage}', or set clusterCIDR" }}
{{- end }}
{{- if gt (len (compact (list .cni.tlsSecret .cni.certManagerIssuer .remote.enabled (not $hasServer)))) 1 }}
{{- fail "set only one of cni.tlsSecret, cni.certManagerIssuer, remote.enabled and server.enabled=false, since each decides the server's certificate" }}
{{- end }}
{{- if and .cni.auto $hasServer (not (or .server.nodeName .server.existingClaim .etcd.endpoints)) }}
{{- fail "cni.auto needs durable storage, since pods' addresses cannot be rebuilt when the server's pod moves; set server.nodeName, server.existingClaim or etcd.endpoints" }}
{{- end }}
{{- if and (include "cidrd.servesClaims" $) $hasServer (not (or .server.nodeName .server.existingClaim .etcd.endpoints)) }}
{{- fail "resources and cluster-api in agent.controllers need durable storage, since retained addresses cannot be rebuilt when the server's pod moves; set server.nodeName, server.existingClaim or etcd.endpoints" }}
{{- end }}
{{- if and (include "cidrd.servesClaims" $) (semverCompare "<1.31.0-0" $.Capabilities.KubeVersion.Version) }}
{{- fail "resources and cluster-api in agent.controllers need Kubernetes 1.31, whose validation rules know addresses" }}
{{- end }}
{{- if and $hasServer (or .agent.server .agent.serverName .agent.caSecret .agent.tokenSecret) }}
{{- fail "agent.server, agent.serverName, agent.caSecret and agent.tokenSecret are for a central server, so set server.enabled=false" }}
{{- end }}
{{- if and (not $hasServer) (not (and .agent.server .agent.enabled)) }}
{{- fail "with server.enabled=false, set agent.server to the central server's https:// address, and leave agent.enabled on" }}
{{- end }}
{{- if and (not $hasServer) (or .etcd.endpoints .backup.enabled) }}
{{- fail "with server.enabled=false there is no store here, so leave out etcd.endpoints and backup.enabled" }}
{{- end }}
{{- if and (not $hasServer) (or (.web).hosts (eq (toString (.web).enabled) "false")) }}
{{- fail "with server.enabled=false the web page is the central server's, so leave out web.enabled and web.hosts" }}
{{- end }}
{{- if and .clusterCIDR .pool }}
{{- fail "set clusterCIDR or pool, not both" }}
{{- end }}
{{- if and .publisher.enabled (not .apiServer.host) }}
{{- fail "the publisher runs on workers too, so set apiServer.host to an address that every Node reaches" }}
{{- end }}
{{- if and (gt (int .etcd.replicas) 1) (not .etcd.endpoints) }}
{{- fail "a store on disk has one writer; set etcd.endpoints to run several replicas" }}
{{- end }}
{{- if and (gt (int .etcd.replicas) 1) (or (not (include "cidrd.isRemote" $)) .server.nodeName) }}
{{- fail "replicas run on different Nodes and call each other, so set remote.enabled or cni.auto, and no server.nodeName" }}
{{- end }}
{{- if and $hasServer (or .remote.enabled .pool) (not (or .server.nodeName .server.existingClaim .etcd.endpoints)) }}
{{- fail "only Nodes' grants and clusterCIDR can be rebuilt when the pod moves; with remote.enabled or pool, set server.nodeName, server.existingClaim or etcd.endpoints" }}
{{- end }}
{{- if ne (empty .etcd.user) (empty .etcd.passwordSecret) }}
{{- fail "etcd.user and etcd.passwordSecret go together" }}
{{- end }}
{{- $ports := list .monitoring.serverPort }}
{{- if .agent.enabled }}{{ $ports = append $ports .monitoring.agentPort }}{{ end }}
{{- if include "cidrd.isRemote" $ }}{{ $ports = append $ports .remote.port }}{{ end }}
{{- if ne (len $ports) (len (uniq (toStrings $ports))) }}
{{- fail "monitoring.serverPort, monitoring.agentPort and remote.port are on one host, so they must differ" }}
{{- end }}
{{- if and .monitoring.prometheusOperator (not .monitoring.enabled) }}
{{- fail "monitoring.prometheusOperator needs monitoring.enabled, which opens the ports" }}
{{- end }}
{{- end }}
