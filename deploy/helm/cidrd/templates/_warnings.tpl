{{/* Each value that is set and has no effect, one a line. They are not refused, since releases have accepted them. */}}
{{- define "cidrd.warnings" }}
{{- with .Values }}
{{- /* A template cannot read values.yaml, so the defaults that are not empty are repeated here. */}}
{{- $defaults := dict
  "cni.binDir" "/opt/cni/bin"
  "agent.reclaimAfter" "5m"
  "server.resources" (dict "requests" (dict "cpu" "20m" "memory" "64Mi"))
  "monitoring.serverPort" 7432
  "server.hostPath" "/var/lib/cidrd"
  "remote.port" 7431
  "remote.tlsSecret" "cidrd-tls"
  "remote.accessSecret" "cidrd-access"
  "remote.serverName" "cidrd"
  "etcd.prefix" "/cidrd/"
  "backup.every" "1h"
  "backup.keep" 24
  "backup.hostPath" "/var/lib/cidrd-backups"
  "publisher.resources" (dict "requests" (dict "cpu" "5m" "memory" "16Mi"))
  "cni.resources" (dict "requests" (dict "cpu" "1m" "memory" "8Mi"))
  "backup.resources" (dict "requests" (dict "cpu" "1m" "memory" "16Mi"))
}}
{{- $hasServer := include "cidrd.hasServer" $ }}
{{- $controllers := include "cidrd.controllers" $ }}
{{- /* Each rule: whether it applies, why, and the values that then do nothing. */}}
{{- $rules := list
  (list .server.nodeName "with server.nodeName" "server.nodeSelector")
  (list .server.existingClaim "with server.existingClaim" "server.hostPath")
  (list .etcd.endpoints "with etcd.endpoints" "server.hostPath server.existingClaim")
  (list (not .etcd.endpoints) "without etcd.endpoints" "etcd.prefix etcd.caSecret etcd.certSecret etcd.user etcd.passwordSecret")
  (list (not .publisher.enabled) "without publisher.enabled" "publisher.extraArgs publisher.resources")
  (list (not (or .cni.enabled .cni.auto)) "without cni.enabled" "cni.binDir cni.resources")
  (list (not .cni.auto) "without cni.auto" "cni.extraArgs")
  (list (not (contains "pods" $controllers)) "without the pods controller" "agent.reclaimAfter")
  (list (not $hasServer) "with server.enabled=false" "server.hostPath server.existingClaim server.extraArgs server.resources monitoring.serverPort")
  (list (not $hasServer) "with server.enabled=false, as the central server's access file says which pools hosts may use" "cni.pools")
  (list (not (include "cidrd.isRemote" $)) "without remote.enabled" "remote.port")
  (list (not .remote.enabled) "without remote.enabled" "remote.tlsSecret remote.accessSecret remote.clientCertificates")
  (list (and (eq (int .etcd.replicas) 1) (not (and .cni.auto $hasServer))) "with one replica" "remote.serverName")
  (list (not .backup.enabled) "without backup.enabled" "backup.every backup.keep backup.hostPath backup.existingClaim backup.resources")
  (list .backup.existingClaim "with backup.existingClaim" "backup.hostPath")
  (list (not .monitoring.prometheusOperator) "without monitoring.prometheusOperator" "monitoring.labels")
}}
{{- range $rule := $rules }}
{{- range $name := ternary (splitList " " (last $rule)) list (not (empty (first $rule))) }}
{{- $value := get (get $.Values (first (splitList "." $name))) (last (splitList "." $name)) }}
{{- if and $value (ne (toJson $value) (toJson (get $defaults $name))) }}
WARNING: {{ $name }} has no effect {{ index $rule 1 }}.
{{- end }}
{{- end }}
{{- end }}
{{- /* --reuse-values carries over 0.0.0.0, which was once the default. */}}
{{- if and (eq .bindAddress "[::]") (not (or (include "cidrd.isRemote" $) .monitoring.enabled)) }}
WARNING: bindAddress has no effect without remote.enabled or monitoring.enabled.
{{- end }}
{{- /* The source can also be chosen in agent.extraArgs or agent.env. */}}
{{- $readsPrefixes := or .agent.cloudAllocator (regexMatch "host-prefix|CloudAllocator" (toJson .agent)) }}
{{- if and .publisher.enabled (not $readsPrefixes) }}
WARNING: publisher.enabled has no effect without agent.ipv6Source=host-prefix or agent.cloudAllocator.
{{- end }}
{{- if not .agent.enabled }}
WARNING: agent.enabled is false, so new Nodes get no range. clusterCIDR, pool, serviceCIDR, clusterName and the agent's other values have no effect.
{{- end }}
{{- end }}
{{- end }}
