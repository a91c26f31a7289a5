# Made from chart/templates/controller.yaml by `make manifests`. Edit that.
# Keeps pods from being evicted while their node is only offline. See docs/controller.md.
# Its image is the one that `make image` builds.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outpost-controller
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outpost-controller
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outpost-controller
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outpost-controller }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
---
# Events about nodes live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-controller
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-controller
  namespace: default
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-controller }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outpost-controller
  namespace: kube-system
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: outpost-controller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: outpost-controller }
    spec:
      serviceAccountName: outpost-controller
      priorityClassName: system-cluster-critical
      # It has to work while edge nodes are offline, and its token should not be stored on one.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"] }
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
      containers:
        - name: controller
          image: localhost/kube-outpost:0.1.0
          args:
            - controller
            - --bind-address=0.0.0.0
          ports:
            - { name: admin, containerPort: 10271 }
          livenessProbe:
            httpGet: { path: /v1/healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v1/readyz, port: admin }
            timeoutSeconds: 5
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
---
# For the metrics.
apiVersion: v1
kind: Service
metadata:
  name: outpost-controller
  namespace: kube-system
  labels: { app.kubernetes.io/name: outpost-controller }
  annotations: { prometheus.io/scrape: "true", prometheus.io/port: "10271" }
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: outpost-controller }
  ports:
    - { name: metrics, port: 10271, targetPort: admin }
