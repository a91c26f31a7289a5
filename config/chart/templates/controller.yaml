{{- if .Values.controller.enabled }}
# Keeps pods from being evicted while their node is only offline. See docs/controller.md.
# Its image is the one that `make image` builds.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outpost-controller
  namespace: {{ .Values.namespace }}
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
  - { kind: ServiceAccount, name: outpost-controller, namespace: {{ .Values.namespace }} }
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
  - { kind: ServiceAccount, name: outpost-controller, namespace: {{ .Values.namespace }} }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outpost-controller
  namespace: {{ .Values.namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: { app.kubernetes.io/name: outpost-controller }
  template:
    metadata:
      labels: { app.kubernetes.io/name: outpost-controller }
    spec:
      serviceAccountName: outpost-controller
      priorityClassName: system-cluster-critical
      {{- include "outpost.pullSecrets" . }}
      # It has to work while edge nodes are offline, and its token should not be stored on one.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- $edge := "openyurt.io/is-edge-worker" }}
              {{- /* One label that differs is enough for the installer to leave a node out. */}}
              {{- range $key, $value := include "outpost.nodeSelector" . | fromYaml | default (dict $edge "true") }}
              - matchExpressions:
                  - { key: {{ $edge }}, operator: NotIn, values: ["true"] }
                  {{- if ne $key $edge }}
                  - { key: {{ quote $key }}, operator: NotIn, values: [{{ quote $value }}] }
                  {{- end }}
              {{- end }}
      nodeSelector: {{- toYaml .Values.controller.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.controller.tolerations | nindent 8 }}
      containers:
        - name: controller
          image: {{ include "outpost.image" . }}
          args:
            - controller
            - --bind-address=0.0.0.0
            {{- if ne .Values.namespace "kube-system" }}
            - --namespace={{ .Values.namespace }}
            {{- end }}
            {{- if .Values.daemonSetStrategies }}
            - --daemonset-strategies
            {{- end }}
            {{- if .Values.controller.approveServingCerts }}
            - --approve-serving-certs
            {{- with get (.Values.hub.settings | default dict) "dummy-if-ip" }}
            - --hub-addresses={{ . }}
            {{- end }}
            {{- end }}
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: admin, containerPort: 10271 }
          livenessProbe:
            httpGet: { path: /v1/healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v1/readyz, port: admin }
            timeoutSeconds: 5
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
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
  namespace: {{ .Values.namespace }}
  labels: { app.kubernetes.io/name: outpost-controller }
  annotations: { prometheus.io/scrape: "true", prometheus.io/port: "10271" }
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: outpost-controller }
  ports:
    - { name: metrics, port: 10271, targetPort: admin }
{{- if .Values.controller.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: outpost-controller
  namespace: {{ .Values.namespace }}
  labels: {{ toJson .Values.controller.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: outpost-controller }
  endpoints:
    - { port: metrics, honorLabels: true }
{{- end }}
{{- end }}
