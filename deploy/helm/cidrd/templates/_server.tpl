{{/* The Secrets that the server mounts, or else the agent, by their folders under /etc/cidrd. */}}
{{- define "cidrd.secrets" -}}
{{- with or (include "cidrd.tlsSecret" .) .Values.agent.caSecret }}
tls: {{ quote . }}
{{- end }}
{{- with .Values.agent.tokenSecret }}
token: {{ quote . }}
{{- end }}
{{- if .Values.remote.enabled }}
access: {{ quote .Values.remote.accessSecret }}
{{- end }}
{{- range $name, $secret := dict "etcd-ca" .Values.etcd.caSecret "etcd-cert" .Values.etcd.certSecret "etcd-password" .Values.etcd.passwordSecret }}
{{- if $secret }}
{{ $name }}: {{ quote $secret }}
{{- end }}
{{- end }}
{{- end }}

{{- define "cidrd.serverArgs" -}}
- --listen=unix:/run/cidrd/cidrd.sock
- --metrics-listen={{ include "cidrd.metricsAddress" . }}:{{ .Values.monitoring.serverPort }}
{{- if include "cidrd.isRemote" . }}
{{- $isMade := eq (include "cidrd.makesCertificate" .) "yes" }}
- --listen={{ include "cidrd.bindAddress" . }}:{{ .Values.remote.port }}
- --tls-cert-file=/etc/cidrd/tls/{{ ternary "tls.pem" "tls.crt" $isMade }}
- --tls-key-file=/etc/cidrd/tls/{{ ternary "tls.pem" "tls.key" $isMade }}
{{- end }}
{{- if .Values.cni.auto }}
- --access-file=/etc/cidrd/host-access/access.yaml
{{- if .Values.etcd.endpoints }}
- --issuer-keys-dir=/var/cache/cidrd
{{- end }}
{{- end }}
{{- if .Values.remote.enabled }}
- --access-file=/etc/cidrd/access/access.yaml
{{- if .Values.remote.clientCertificates }}
- --tls-client-ca-file=/etc/cidrd/tls/ca.crt
{{- end }}
{{- end }}
{{- /* With --reuse-values, `web` is absent. */}}
{{- if eq (toString (.Values.web).enabled) "false" }}
- --no-http
{{- end }}
{{- range (.Values.web).hosts }}
- {{ print "--http-host=" . | quote }}
{{- end }}
{{- with .Values.etcd }}
{{- if .endpoints }}
- {{ print "--etcd-endpoints=" (join "," .endpoints) | quote }}
- {{ print "--etcd-prefix=" .prefix | quote }}
{{- if .caSecret }}
- --etcd-ca-file=/etc/cidrd/etcd-ca/ca.crt
{{- end }}
{{- if .certSecret }}
- --etcd-cert-file=/etc/cidrd/etcd-cert/tls.crt
- --etcd-key-file=/etc/cidrd/etcd-cert/tls.key
{{- end }}
{{- if .user }}
- {{ print "--etcd-user=" .user | quote }}
- --etcd-password-file=/etc/cidrd/etcd-password/password
{{- end }}
{{- if include "cidrd.isRemote" $ }}
- --advertise=$(HOST_IP)
{{- end }}
{{- if gt (int .replicas) 1 }}
- --replica-ca-file=/etc/cidrd/tls/ca.crt
- {{ print "--replica-server-name=" $.Values.remote.serverName | quote }}
{{- end }}
{{- else }}
- --data-dir=/var/lib/cidrd
{{- end }}
{{- end }}
{{- range .Values.server.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
