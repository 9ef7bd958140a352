# Written by deploy/render from the chart. Set --cluster-cidr below before you apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cidrd-agent
  namespace: "kube-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cidrd-agent
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
  # Its UID is the cluster's ID.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cidrd-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cidrd-agent}
subjects:
  - {kind: ServiceAccount, name: cidrd-agent, namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cidrd-agent-events
  namespace: "default"
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cidrd-agent-events
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cidrd-agent-events}
subjects:
  - {kind: ServiceAccount, name: cidrd-agent, namespace: "kube-system"}
---
# Unlike a Deployment, a StatefulSet never starts a pod while its predecessor may still run.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cidrd
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: cidrd
    app.kubernetes.io/instance: "cidrd"
    app.kubernetes.io/component: server
spec:
  replicas: 1
  serviceName: cidrd
  # Otherwise a pod that never became ready would block the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: cidrd
      app.kubernetes.io/instance: "cidrd"
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cidrd
        app.kubernetes.io/instance: "cidrd"
        app.kubernetes.io/component: server
      annotations:
        kubectl.kubernetes.io/default-container: server
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # The pod network waits for this pod, and has taints of its own until it is up.
      tolerations:
        - operator: Exists
      priorityClassName: system-cluster-critical
      serviceAccountName: cidrd-agent
      securityContext: {fsGroup: 65532}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      initContainers:
        # fsGroup does not apply to a hostPath. The capabilities are for a folder that root does not own.
        - name: prepare-data
          image: "localhost/cidrd:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 0
            runAsGroup: 65532
            runAsNonRoot: false
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
            seccompProfile: {type: RuntimeDefault}
          command: [cidrd, --data-dir=/folder, --prepare-for-group=65532]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          volumeMounts:
            - {name: data, mountPath: /folder}
      containers:
        - name: server
          image: "localhost/cidrd:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          command: [cidrd]
          args:
            - --listen=unix:/run/cidrd/cidrd.sock
            - --metrics-listen=127.0.0.1:7432
            - --data-dir=/var/lib/cidrd
          env:
            # For `kubectl exec ... cidrctl`.
            - {name: CIDRD_SERVER, value: "unix:/run/cidrd/cidrd.sock"}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            - {name: server-metrics, containerPort: 7432}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 7432, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7432, path: /readyz}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: socket, mountPath: /run/cidrd}
            - {name: data, mountPath: /var/lib/cidrd}
        - name: agent
          image: "localhost/cidrd:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          command: [cidrd-agent]
          args:
            - --server=unix:/run/cidrd/cidrd.sock
            - --metrics-listen=127.0.0.1:7433
            - --leader-elect=false
            - "--cluster-cidr=10.32.0.0/12"
            - "--cluster-name=kubernetes"
          env:
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: KUBERNETES_SERVICE_PORT
              value: "6443"
          ports:
            - {name: agent-metrics, containerPort: 7433}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 7433, path: /livez}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7433, path: /readyz}
            timeoutSeconds: 5
            periodSeconds: 5
          resources:
            requests:
              cpu: 20m
              memory: 48Mi
          volumeMounts:
            - {name: socket, mountPath: /run/cidrd}
      volumes:
        - name: socket
          emptyDir: {medium: Memory}
        - name: data
          hostPath: {path: "/var/lib/cidrd", type: DirectoryOrCreate}
