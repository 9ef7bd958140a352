{{/* The user and group of every container that can do without root. */}}
{{- define "cidrd.id" }}65532{{ end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "cidrd.labels" -}}
app.kubernetes.io/name: cidrd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A string with commas or a list, as a string with commas. */}}
{{- define "cidrd.ranges" }}{{ if . }}{{ join "," . | nospace }}{{ end }}{{ end }}

{{/* A cluster's first family is also that of its Nodes' own addresses, at which other hosts call. */}}
{{- define "cidrd.bindAddress" }}
{{- with .Values }}
{{- $startsWithIPv6 := include "cidrd.ranges" .clusterCIDR | splitList "," | first | contains ":" }}
{{- $hasOnlyIPv6 := and .agent.ipv6Source (not (or .clusterCIDR .pool .agent.cloudAllocator)) }}
{{- if .bindAddress }}{{ .bindAddress }}
{{- else if and (or $startsWithIPv6 $hasOnlyIPv6) (not .agent.ipv4Source) }}[::]
{{- else }}0.0.0.0
{{- end }}
{{- end }}
{{- end }}

{{- define "cidrd.metricsAddress" }}{{ ternary (include "cidrd.bindAddress" .) "127.0.0.1" .Values.monitoring.enabled }}{{ end }}

{{/* A pod that starts before the pod network does. */}}
{{- define "cidrd.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
# The pod network waits for this pod, and has taints of its own until it is up.
tolerations:
  - operator: Exists
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ USER CAPABILITY...). */}}
{{- define "cidrd.container" -}}
{{- $root := first . }}
{{- $user := int (index . 1) -}}
image: {{ printf "%s:%s" $root.Values.image.repository (default $root.Chart.AppVersion $root.Values.image.tag) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  runAsUser: {{ $user }}
  runAsGroup: {{ include "cidrd.id" . }}
  runAsNonRoot: {{ ne $user 0 }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]{{ with slice . 2 }}, add: [{{ join ", " . }}]{{ end }}}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "cidrd.apiServerEnv" -}}
- name: KUBERNETES_SERVICE_HOST
  {{- if .Values.apiServer.host }}
  value: {{ trimAll "[]" .Values.apiServer.host | quote }}
  {{- else }}
  valueFrom: {fieldRef: {fieldPath: status.hostIP}}
  {{- end }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ quote .Values.apiServer.port }}
{{- end }}

{{/* Takes a port. */}}
{{- define "cidrd.probes" -}}
livenessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /livez}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /readyz}
  timeoutSeconds: 5
  periodSeconds: 5
{{- end }}

{{/* Takes values with existingClaim and hostPath. */}}
{{- define "cidrd.storage" -}}
{{- if .existingClaim -}}
persistentVolumeClaim: {claimName: {{ quote .existingClaim }}}
{{- else -}}
hostPath: {path: {{ quote .hostPath }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}

{{/* Takes (list $ NAME). Binds the role of that name to the account of that name. */}}
{{- define "cidrd.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ last . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . }}}
subjects:
  - {kind: ServiceAccount, name: {{ last . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}
