{{- if .Values.cni.enabled }}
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
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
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
