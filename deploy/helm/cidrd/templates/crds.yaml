{{- /* Not in crds/, which Helm never upgrades. Each has the annotation that makes `helm uninstall` keep it. */}}
{{- if include "cidrd.servesClaims" . }}
{{ .Files.Get "files/crds/addresspools.yaml" }}
{{- end }}
{{- if contains "resources" (include "cidrd.controllers" .) }}
{{ .Files.Get "files/crds/addressclaims.yaml" }}
{{- range $role, $verbs := dict "edit" "create, update, patch, delete, deletecollection" "view" "get, list, watch" }}
---
# Whoever has the role {{ $role }} in a namespace has it for its claims too, but not for their status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $role }}-claims
  labels:
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [cidrd.io], resources: [addressclaims], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
