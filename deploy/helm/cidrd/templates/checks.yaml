{{- with .Values }}
{{- if not (or .clusterCIDR .pool .agent.ipv4Source .agent.ipv6Source .agent.cloudAllocator) }}
{{- fail "set clusterCIDR to the pods' range, as in --set clusterCIDR=10.32.0.0/12" }}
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
{{- if and (gt (int .etcd.replicas) 1) (or (not .remote.enabled) .server.nodeName) }}
{{- fail "replicas run on different Nodes and call each other, so set remote.enabled, and no server.nodeName" }}
{{- end }}
{{- if and (or .remote.enabled .pool) (not (or .server.nodeName .server.existingClaim .etcd.endpoints)) }}
{{- fail "only Nodes' grants and clusterCIDR can be rebuilt when the pod moves; with remote.enabled or pool, set server.nodeName, server.existingClaim or etcd.endpoints" }}
{{- end }}
{{- if ne (empty .etcd.user) (empty .etcd.passwordSecret) }}
{{- fail "etcd.user and etcd.passwordSecret go together" }}
{{- end }}
{{- $ports := list .monitoring.serverPort }}
{{- if .agent.enabled }}{{ $ports = append $ports .monitoring.agentPort }}{{ end }}
{{- if .remote.enabled }}{{ $ports = append $ports .remote.port }}{{ end }}
{{- if ne (len $ports) (len (uniq (toStrings $ports))) }}
{{- fail "monitoring.serverPort, monitoring.agentPort and remote.port are on one host, so they must differ" }}
{{- end }}
{{- if and .monitoring.prometheusOperator (not .monitoring.enabled) }}
{{- fail "monitoring.prometheusOperator needs monitoring.enabled, which opens the ports" }}
{{- end }}
{{- end }}
