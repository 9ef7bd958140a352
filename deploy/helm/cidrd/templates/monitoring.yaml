{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "cidrd.labels" (list . "server") | nindent 6 }}
  podMetricsEndpoints:
    - port: server-metrics
    - port: agent-metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  cidrd.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
