{{- if .Values.publisher.enabled }}
{{- $name := print .Release.Name "-publisher" }}
{{- include "cidrd.account" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
---
# RBAC cannot narrow a patch to one Node and one field.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-publisher
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
      message: the publisher may change only the Node that it runs on
    - expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?generateName == oldObject.metadata.?generateName
        && dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
        && variables.before.all(key, key == "cidrd.io/host-prefixes" || key in variables.after)
        && variables.after.all(key, key == "cidrd.io/host-prefixes" || variables.before[?key] == variables.after[?key])
      message: the publisher may change only the annotation cidrd.io/host-prefixes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "cidrd.labels" (list . "publisher") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cidrd.labels" (list . "publisher") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cidrd.labels" (list . "publisher") | nindent 8 }}
    spec:
      {{- include "cidrd.pod" . | nindent 6 }}
      priorityClassName: system-node-critical
      serviceAccountName: {{ $name }}
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: publisher
          {{- include "cidrd.container" (list . (include "cidrd.id" .)) | nindent 10 }}
          command: [cidrd-agent, publish]
          args: {{ toJson .Values.publisher.extraArgs }}
          env:
            {{- include "cidrd.apiServerEnv" . | nindent 12 }}
            - {name: CIDRD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources: {{- toYaml .Values.publisher.resources | nindent 12 }}
{{- end }}
