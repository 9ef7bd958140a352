{{/* Takes (list $ NAME ARGUMENT...). The container that tells the hosts how to reach the server. */}}
{{- define "cidrd.advertise" -}}
{{- $more := slice . 2 }}
{{- $name := index . 1 }}
{{- with first . -}}
- name: {{ $name }}
  {{- include "cidrd.container" (list . (include "cidrd.id" .)) | nindent 2 }}
  command: [cidrd-agent, advertise]
  args:
    - --namespace={{ .Release.Namespace }}
    - --config-map={{ .Release.Name }}-hosts
    - --stateful-set={{ .Release.Name }}
    - --pod-name=$(POD_NAME)
    {{- if include "cidrd.hasServer" . }}
    - --host-ip=$(HOST_IP)
    - --port={{ .Values.remote.port }}
    {{- else }}
    - {{ print "--server=" .Values.agent.server | quote }}
    {{- end }}
    {{- if include "cidrd.makesCertificate" . }}
    - --ca-secret={{ .Release.Name }}-ca
    - --tls-dir=/etc/cidrd/tls
    - {{ print "--server-name=" .Values.remote.serverName | quote }}
    {{- else if or (include "cidrd.hasServer" .) .Values.agent.caSecret }}
    - --ca-file=/etc/cidrd/tls/ca.crt
    {{- end }}
    {{- range $more }}
    - {{ . }}
    {{- end }}
  env:
    {{- include "cidrd.apiServerEnv" . | nindent 4 }}
    - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  resources:
    requests: {cpu: 1m, memory: 16Mi}
  {{- if or (include "cidrd.hasServer" .) .Values.agent.caSecret }}
  volumeMounts:
    - {name: tls, mountPath: /etc/cidrd/tls}
  {{- end }}
{{- end }}
{{- end }}
