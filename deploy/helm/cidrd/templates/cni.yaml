{{- if or .Values.cni.enabled .Values.cni.auto }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-cni
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "cidrd.labels" (list . "cni") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cidrd.labels" (list . "cni") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cidrd.labels" (list . "cni") | nindent 8 }}
    spec:
      {{- include "cidrd.pod" . | nindent 6 }}
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      {{- if .Values.cni.auto }}
      serviceAccountName: {{ .Release.Name }}-cni
      containers:
        # Without the capability, root could write only to a folder that it owns.
        - name: daemon
          {{- include "cidrd.container" (list . 0 "DAC_OVERRIDE") | nindent 10 }}
          command: [cidrd-cni, daemon]
          args:
            - --install=/host/bin
            - --node-name=$(NODE_NAME)
            - {{ print "--cluster-name=" .Values.clusterName | quote }}
            - --cluster-dir=/etc/cidrd/cluster
            - --token-file=/etc/cidrd/token/token
            {{- with include "cidrd.serverName" . }}
            - {{ print "--server-name=" . | quote }}
            {{- end }}
            {{- if or .Values.pool .Values.clusterCIDR }}
            - {{ print "--node-pool=" (default (print .Values.clusterName "-pods") .Values.pool) | quote }}
            {{- end }}
            {{- range .Values.cni.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources: {{- toYaml .Values.cni.resources | nindent 12 }}
          # The host's folders are where the plugin has them, since its records name their paths.
          volumeMounts:
            - {name: bin, mountPath: /host/bin}
            - {name: state, mountPath: /var/lib/cni}
            - {name: run, mountPath: /run/cidrd-cni}
            - {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /var/run/netns, readOnly: true, mountPropagation: HostToContainer}
            - {name: cluster, mountPath: /etc/cidrd/cluster, readOnly: true}
            - {name: token, mountPath: /etc/cidrd/token, readOnly: true}
      volumes:
        {{- range $name, $path := dict "bin" .Values.cni.binDir "state" "/var/lib/cni" "run" "/run/cidrd-cni" "netns" "/run/netns" }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        # The server's pod writes it.
        - name: cluster
          configMap: {name: {{ .Release.Name }}-hosts}
        {{- include "cidrd.tokenVolume" . | nindent 8 }}
      {{- else }}
      automountServiceAccountToken: false
      # The container only waits, and has no handler for SIGTERM.
      terminationGracePeriodSeconds: 1
      containers:
        # Without the capability, root could write only to a folder that it owns.
        - name: install
          {{- include "cidrd.container" (list . 0 "DAC_OVERRIDE") | nindent 10 }}
          command: [cidrd-cni, install, /host/bin, --and-wait]
          resources: {{- toYaml .Values.cni.resources | nindent 12 }}
          volumeMounts:
            - {name: bin, mountPath: /host/bin}
      volumes:
        - name: bin
          hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}
      {{- end }}
{{- end }}
