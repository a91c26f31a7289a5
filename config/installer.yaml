# Made from chart/templates/installer.yaml by `make manifests`. Edit that.
# Installs the hub on each selected node, as a systemd service that needs no pod. See docs/chart.md.
# The account has no permissions, and its pods get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: outpost-installer
  namespace: kube-system
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: outpost-installer
  namespace: kube-system
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: outpost-installer }
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels: { app.kubernetes.io/name: outpost-installer }
    spec:
      serviceAccountName: outpost-installer
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
        openyurt.io/is-edge-worker: "true"
      tolerations:
        - operator: Exists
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
          image: localhost/kube-outpost:0.1.0
          imagePullPolicy: IfNotPresent
          args:
            - installer
            - --timeout=2m
            - --restart-pods
          env:
            - { name: OUTPOST_INSTALLER, value: "true" }
            # Not in a ConfigMap, whose changes would reach every node at once.
            - name: OUTPOST_SETTINGS
              value: |
                # From the chart's value hub.settings. The next rollout replaces this file.
                annotate-node: true
          volumeMounts:
            - { name: state, mountPath: /state }
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: { privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true }
      containers:
        - name: done
          image: localhost/kube-outpost:0.1.0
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
