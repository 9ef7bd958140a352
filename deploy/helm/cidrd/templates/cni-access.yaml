{{- if .Values.cni.auto }}
{{- $name := print .Release.Name "-cni" }}
{{- include "cidrd.account" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  # To tell which StatefulSet or VM a pod belongs to, and whether a block is still the Node's.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [get]}
{{- if include "cidrd.hasServer" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-host-access
  namespace: {{ quote .Release.Namespace }}
data:
  access.yaml: |
    issuers:
      - {name: own-cluster, audience: cidrd, own_cluster: true}
    callers:
      - name: host
        role: host
        issuer: own-cluster
        subject: system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}
        cluster: {{ quote .Values.clusterName }}
        pools: {{ toJson (default list .Values.cni.pools) }}
{{- end }}
{{- if include "cidrd.makesCertificate" . }}
---
# The server's pod puts an authority in it. Made here, it would change with every render.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-ca
  namespace: {{ quote .Release.Namespace }}
{{- end }}
{{- with .Values.cni.certManagerIssuer }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $.Release.Name }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  secretName: {{ $.Release.Name }}-tls
  dnsNames: [{{ quote $.Values.remote.serverName }}]
  issuerRef: {kind: {{ first (splitList "/" .) }}, name: {{ last (splitList "/" .) | quote }}}
{{- end }}
{{- end }}
