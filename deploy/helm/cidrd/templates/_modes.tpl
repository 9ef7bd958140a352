{{/* What several values decide together. Each prints nothing for "no". With --reuse-values, newer values are absent. */}}

{{- define "cidrd.hasServer" }}{{ if ne (toString .Values.server.enabled) "false" }}yes{{ end }}{{ end }}

{{/* Whether the server listens for other hosts. */}}
{{- define "cidrd.isRemote" }}{{ if and (include "cidrd.hasServer" .) (or .Values.remote.enabled .Values.cni.auto) }}yes{{ end }}{{ end }}

{{/* The Secret with the server's certificate, unless the pod makes its own. */}}
{{- define "cidrd.tlsSecret" }}
{{- with .Values }}
{{- if .remote.enabled }}{{ .remote.tlsSecret }}
{{- else if and .cni.auto .cni.certManagerIssuer }}{{ $.Release.Name }}-tls
{{- else if .cni.auto }}{{ default "" .cni.tlsSecret }}
{{- end }}
{{- end }}
{{- end }}

{{- define "cidrd.makesCertificate" }}{{ if and (include "cidrd.isRemote" .) (not (include "cidrd.tlsSecret" .)) }}yes{{ end }}{{ end }}

{{- define "cidrd.hasNodePlan" }}
{{- with .Values }}{{ if or .clusterCIDR .pool .agent.ipv4Source .agent.ipv6Source .agent.cloudAllocator }}yes{{ end }}{{ end }}
{{- end }}

{{/* With commas between them. */}}
{{- define "cidrd.controllers" }}
{{- with .Values }}
{{- if .agent.controllers }}{{ join "," .agent.controllers }}
{{- else if not .cni.auto }}nodes
{{- else if include "cidrd.hasNodePlan" $ }}nodes,pods
{{- else }}pods
{{- end }}
{{- end }}
{{- end }}

{{/* Whether the agent keeps AddressPools. */}}
{{- define "cidrd.servesClaims" }}{{ if regexMatch "resources|cluster-api" (include "cidrd.controllers" .) }}yes{{ end }}{{ end }}

{{/* The name that callers expect in the server's certificate. If empty, it is the host in agent.server. */}}
{{- define "cidrd.serverName" }}
{{- ternary .Values.remote.serverName (default "" .Values.agent.serverName) (eq (include "cidrd.hasServer" .) "yes") }}
{{- end }}

{{/* A token that only the cidrd server accepts. It lasts a day, so that an outage of the API server locks nobody out. */}}
{{- define "cidrd.tokenVolume" -}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token, audience: cidrd, expirationSeconds: 86400}
{{- end }}
