apiVersion: v1
kind: Namespace
metadata:
  name: cidrd-system
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cidrd-ipam
  namespace: cidrd-system
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cidrd-ipam
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
rules:
  - {apiGroups: [cidrd.io], resources: [addresspools], verbs: [get, list, watch, patch]}
  - {apiGroups: [cidrd.io], resources: [addresspools/status], verbs: [patch]}
  - {apiGroups: [cidrd.io], resources: [addresspools/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [list, watch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims], verbs: [get, list, watch, patch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims/status], verbs: [patch]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddressclaims/finalizers], verbs: [update]}
  - {apiGroups: [ipam.cluster.x-k8s.io], resources: [ipaddresses], verbs: [get, list, watch, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cidrd-ipam
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cidrd-ipam}
subjects:
  - {kind: ServiceAccount, name: cidrd-ipam, namespace: cidrd-system}
---
apiVersion: v1
kind: Secret
metadata:
  name: cidrd-ipam
  namespace: cidrd-system
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
data:
  ca.crt: ${CIDRD_CA_B64}
  token: ${CIDRD_TOKEN_B64}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cidrd-ipam
  namespace: cidrd-system
  labels: {cluster.x-k8s.io/provider: ipam-cidrd}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {cluster.x-k8s.io/provider: ipam-cidrd}
  template:
    metadata:
      labels: {cluster.x-k8s.io/provider: ipam-cidrd}
    spec:
      serviceAccountName: cidrd-ipam
      enableServiceLinks: false
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      containers:
        - name: manager
          image: ${CIDRD_IMAGE}
          command: [cidrd-agent]
          args:
            - --controllers=cluster-api
            - --server=${CIDRD_SERVER}
            - --cluster-name=${CIDRD_CLUSTER_NAME}
            - --ca-file=/etc/cidrd/ca.crt
            - --token-file=/etc/cidrd/token
            - --leader-elect=false
            - --metrics-listen=[::]:7433
          livenessProbe:
            httpGet: {port: 7433, path: /livez}
          readinessProbe:
            httpGet: {port: 7433, path: /readyz}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /etc/cidrd, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: cidrd-ipam}
