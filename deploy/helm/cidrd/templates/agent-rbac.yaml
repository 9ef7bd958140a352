{{- $name := print .Release.Name "-agent" }}
{{- include "cidrd.account" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  {{- if contains "nodes" (include "cidrd.controllers" .) }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  {{- end }}
  {{- if contains "pods" (include "cidrd.controllers" .) }}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [kubevirt.io], resources: [virtualmachines, virtualmachineinstances], verbs: [get]}
  {{- end }}
  {{- if include "cidrd.servesClaims" . }}
  - {apiGroups: [cidrd.io], resources: [addresspools], verbs: [get, list, watch, patch]}
  - {apiGroups: [cidrd.io], resources: [addresspools/status], verbs: [patch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if contains "resources" (include "cidrd.controllers" .) }}
  - {apiGroups: [cidrd.io], resources: [addressclaims], verbs: [get, list, watch, patch]}
  - {apiGroups: [cidrd.io], resources: [addressclaims/status], verbs: [patch]}
  {{- end }}
  {{- if contains "cluster-api" (include "cidrd.controllers" .) }}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [list, watch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims], verbs: [get, list, watch, patch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims/status], verbs: [patch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddresses], verbs: [get, list, watch, create, patch, delete]}
  # Some API servers ask for these before they accept blockOwnerDeletion.
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims/finalizers], verbs: [update]}
  - {apiGroups: [cidrd.io], resources: [addresspools/finalizers], verbs: [update]}
  {{- end }}
  # Its UID is the cluster's ID.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  {{- with .Values.agent }}
  {{- if or .cloudAllocator .awsNodeAddresses (eq "gce" .ipv4Source .ipv6Source) }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- end }}
{{- /* A Node's events go in the default namespace. */}}
{{- $roles := dict "events" "default" }}
{{- if gt (int .Values.etcd.replicas) 1 }}{{ $_ := set $roles "lease" .Release.Namespace }}{{ end }}
{{- if .Values.cni.auto }}{{ $_ := set $roles "advertise" .Release.Namespace }}{{ end }}
{{- range $role, $namespace := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ quote $namespace }}
rules:
  {{- if eq $role "events" }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- else if eq $role "advertise" }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $.Release.Name }}-hosts], verbs: [create, patch]}
  {{- if include "cidrd.makesCertificate" $ }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $.Release.Name }}-ca], verbs: [get, update]}
  {{- end }}
  {{- else }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ quote $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
