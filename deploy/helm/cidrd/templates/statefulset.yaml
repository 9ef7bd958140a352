{{- $id := include "cidrd.id" . }}
{{- $secrets := include "cidrd.secrets" . | fromYaml }}
{{- $stores := dict }}
{{- $hasServer := include "cidrd.hasServer" . }}
{{- if and $hasServer (not .Values.etcd.endpoints) }}{{ $_ := set $stores "data" .Values.server }}{{ end }}
{{- if .Values.backup.enabled }}{{ $_ := set $stores "backups" .Values.backup }}{{ end }}
{{- /* `helm template` prints no notes. */}}
{{- include "cidrd.warnings" . | replace "\n" "\n# " }}
# Unlike a Deployment, a StatefulSet never starts a pod while its predecessor may still run.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "cidrd.labels" (list . "server") | nindent 4 }}
spec:
  replicas: {{ .Values.etcd.replicas }}
  serviceName: {{ .Release.Name }}
  # Otherwise a pod that never became ready would block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "cidrd.labels" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cidrd.labels" (list . "server") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: {{ if $hasServer }}server{{ else }}agent{{ end }}
    spec:
      {{- include "cidrd.pod" . | nindent 6 }}
      priorityClassName: system-cluster-critical
      serviceAccountName: {{ .Release.Name }}-agent
      securityContext: {fsGroup: {{ $id }}}
      {{- if and .Values.server.nodeSelector (not .Values.server.nodeName) }}
      nodeSelector: {{- toYaml .Values.server.nodeSelector | nindent 8 }}
      {{- else }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- if .Values.server.nodeName }}
              - matchFields: [{key: metadata.name, operator: In, values: [{{ quote .Values.server.nodeName }}]}]
              {{- else }}
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
              {{- end }}
      {{- end }}
      initContainers:
        {{- range $name, $store := $stores }}
        {{- if not $store.existingClaim }}
        # fsGroup does not apply to a hostPath. The capabilities are for a folder that root does not own.
        - name: prepare-{{ $name }}
          {{- include "cidrd.container" (list $ 0 "CHOWN" "FOWNER") | nindent 10 }}
          command: [cidrd, --data-dir=/folder, --prepare-for-group={{ $id }}]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          volumeMounts:
            - {name: {{ $name }}, mountPath: /folder}
        {{- end }}
        {{- end }}
        {{- if include "cidrd.makesCertificate" . }}
        {{- include "cidrd.advertise" (list . "certificate" "--once") | nindent 8 }}
        {{- end }}
      containers:
        {{- if $hasServer }}
        - name: server
          {{- include "cidrd.container" (list . $id) | nindent 10 }}
          command: [cidrd]
          args: {{- include "cidrd.serverArgs" . | nindent 12 }}
          env:
            # For `kubectl exec ... cidrctl`.
            - {name: CIDRD_SERVER, value: "unix:/run/cidrd/cidrd.sock"}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            {{- if .Values.cni.auto }}
            # For the keys that sign the hosts' tokens.
            {{- include "cidrd.apiServerEnv" . | nindent 12 }}
            {{- end }}
          ports:
            - {name: server-metrics, containerPort: {{ .Values.monitoring.serverPort }}}
            {{- if include "cidrd.isRemote" . }}
            - {name: grpc, containerPort: {{ .Values.remote.port }}}
            {{- end }}
          {{- include "cidrd.probes" .Values.monitoring.serverPort | nindent 10 }}
          resources: {{- toYaml .Values.server.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/cidrd}
            {{- if $stores.data }}
            - {name: data, mountPath: /var/lib/cidrd}
            {{- end }}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/cidrd/{{ $name }}, readOnly: true}
            {{- end }}
            {{- if include "cidrd.makesCertificate" . }}
            - {name: tls, mountPath: /etc/cidrd/tls, readOnly: true}
            {{- end }}
            {{- if .Values.cni.auto }}
            - {name: host-access, mountPath: /etc/cidrd/host-access, readOnly: true}
            {{- if .Values.etcd.endpoints }}
            - {name: issuer-keys, mountPath: /var/cache/cidrd}
            {{- end }}
            {{- end }}
        {{- end }}
        {{- if .Values.agent.enabled }}
        - name: agent
          {{- include "cidrd.container" (list . $id) | nindent 10 }}
          command: [cidrd-agent]
          args: {{- include "cidrd.agentArgs" . | nindent 12 }}
          env:
            {{- include "cidrd.apiServerEnv" . | nindent 12 }}
            {{- with .Values.agent.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: agent-metrics, containerPort: {{ .Values.monitoring.agentPort }}}
          {{- include "cidrd.probes" .Values.monitoring.agentPort | nindent 10 }}
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          volumeMounts:
            {{- if $hasServer }}
            - {name: socket, mountPath: /run/cidrd}
            {{- else }}
            - {name: token, mountPath: /etc/cidrd/token, readOnly: true}
            {{- if .Values.agent.caSecret }}
            - {name: tls, mountPath: /etc/cidrd/tls, readOnly: true}
            {{- end }}
            {{- end }}
        {{- end }}
        {{- if .Values.cni.auto }}
        {{- include "cidrd.advertise" (list . "advertise") | nindent 8 }}
        {{- end }}
        {{- if .Values.backup.enabled }}
        - name: backup
          {{- include "cidrd.container" (list . $id) | nindent 10 }}
          command: [cidrctl, export, /backups, --every={{ .Values.backup.every }}, --keep={{ .Values.backup.keep }}]
          env:
            - {name: CIDRD_SERVER, value: "unix:/run/cidrd/cidrd.sock"}
          resources: {{- toYaml .Values.backup.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/cidrd}
            - {name: backups, mountPath: /backups}
        {{- end }}
      volumes:
        {{- if $hasServer }}
        - name: socket
          emptyDir: {medium: Memory}
        {{- else if not .Values.agent.tokenSecret }}
        {{- include "cidrd.tokenVolume" . | nindent 8 }}
        {{- end }}
        {{- if include "cidrd.makesCertificate" . }}
        - name: tls
          emptyDir: {medium: Memory}
        {{- end }}
        {{- if and .Values.cni.auto $hasServer }}
        - name: host-access
          configMap: {name: {{ .Release.Name }}-host-access}
        {{- if .Values.etcd.endpoints }}
        - name: issuer-keys
          emptyDir: {}
        {{- end }}
        {{- end }}
        {{- range $name, $store := $stores }}
        - name: {{ $name }}
          {{ include "cidrd.storage" $store }}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
