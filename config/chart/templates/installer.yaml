# Installs the hub on each selected node, as a systemd service that needs no pod. See docs/chart.md.
# The account has no permissions, and its pods get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outpost-installer
  namespace: {{ .Values.namespace }}
automountServiceAccountToken: false
---
{{- $advanced := and .Values.daemonSetStrategies .Values.controller.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: outpost-installer
  namespace: {{ .Values.namespace }}
  {{- if $advanced }}
  annotations:
    apps.openyurt.io/update-strategy: AdvancedRollingUpdate
    apps.openyurt.io/max-unavailable: {{ quote .Values.installer.maxUnavailable }}
  {{- end }}
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: outpost-installer }
  updateStrategy:
    type: {{ $advanced | ternary "OnDelete" "RollingUpdate" }}
    rollingUpdate:
      maxUnavailable: {{ .Values.installer.maxUnavailable }}
  template:
    metadata:
      labels: { app.kubernetes.io/name: outpost-installer }
    spec:
      serviceAccountName: outpost-installer
      priorityClassName: system-node-critical
      {{- include "outpost.pullSecrets" . }}
      nodeSelector: {{- merge (include "outpost.nodeSelector" . | fromYaml) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      tolerations: {{- toYaml .Values.installer.tolerations | nindent 8 }}
      # The way to the node leads through its process 1.
      hostPID: true
      # So it needs no network plugin. It opens no port.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      volumes:
        - { name: state, emptyDir: {} }
      # The pod is Ready once this has succeeded, so a node that fails stops the rollout.
      initContainers:
        - name: installer
          image: {{ include "outpost.image" . }}
          imagePullPolicy: IfNotPresent
          args:
            - installer
            - {{ printf "--timeout=%s" .Values.installer.timeout }}
            {{- if .Values.uninstall }}
            - --uninstall
            {{- else if .Values.installer.restartPods }}
            - --restart-pods
            {{- end }}
          env:
            - { name: OUTPOST_INSTALLER, value: "true" }
            # Not in a ConfigMap, whose changes would reach every node at once.
            - name: OUTPOST_SETTINGS
              {{- /* kubelet expands $(NAME), and makes one $ of two. */}}
              value: | {{- include "outpost.settings" . | replace "$" "$$" | nindent 16 }}
          volumeMounts:
            - { name: state, mountPath: /state }
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: { privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true }
      containers:
        - name: done
          image: {{ include "outpost.image" . }}
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
          env:
            - { name: OUTPOST_INSTALLER, value: "true" }
          resources:
            requests: { cpu: 1m, memory: 4Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
