{{- define "cidrd.agentArgs" -}}
{{- if include "cidrd.hasServer" . -}}
- --server=unix:/run/cidrd/cidrd.sock
{{- else -}}
- {{ print "--server=" .Values.agent.server | quote }}
- --token-file=/etc/cidrd/token/token
{{- end }}
{{- $controllers := include "cidrd.controllers" . }}
- --metrics-listen={{ include "cidrd.metricsAddress" . }}:{{ .Values.monitoring.agentPort }}
- --leader-elect={{ gt (int .Values.etcd.replicas) 1 }}
{{- if gt (int .Values.etcd.replicas) 1 }}
- --leader-elect-resource-name={{ .Release.Name }}-agent
- --leader-elect-resource-namespace={{ .Release.Namespace }}
{{- end }}
{{- $flags := dict
  "controllers" (ternary "" $controllers (eq $controllers "nodes"))
  "reclaim-after" (ternary .Values.agent.reclaimAfter "" (contains "pods" $controllers))
  "ca-file" (ternary "" "/etc/cidrd/tls/ca.crt" (empty .Values.agent.caSecret))
  "server-name" .Values.agent.serverName
  "cluster-name" .Values.clusterName
  "cluster-cidr" (include "cidrd.ranges" .Values.clusterCIDR)
  "service-cluster-ip-range" (include "cidrd.ranges" .Values.serviceCIDR)
  "pool" .Values.pool
  "node-cidr-mask-size-ipv4" .Values.agent.nodeMaskSizeIPv4
  "node-cidr-mask-size-ipv6" .Values.agent.nodeMaskSizeIPv6
  "ipv4-source" .Values.agent.ipv4Source
  "ipv6-source" .Values.agent.ipv6Source
  "cidr-allocator-type" (ternary "CloudAllocator" "" .Values.agent.cloudAllocator)
  "aws-node-addresses" .Values.agent.awsNodeAddresses
  "controller-manager-metrics" .Values.monitoring.controllerManagerMetrics
}}
{{- range $flag, $value := $flags }}
{{- if $value }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- end }}
{{- end }}
{{- range .Values.agent.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
