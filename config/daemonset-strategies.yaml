# Made from chart/templates/daemonset-strategies.yaml by `make manifests`. Edit that.
# Only for `outpost controller --daemonset-strategies`. See docs/upgrades.md.
# Hubs with --ota-upgrades need no rule: a node may already delete its own pods, and write their status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outpost-controller-daemonsets
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list]
  # AdvancedRollingUpdate deletes old pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # OTA sets the conditions PodNeedUpgrade and PodImageReady, and pulls images with a Job.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outpost-controller-daemonsets
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outpost-controller-daemonsets }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
---
# A node's Lease shows that it has fallen silent sooner than its Ready condition does.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-controller-daemonsets
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-controller-daemonsets
  namespace: kube-node-lease
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-controller-daemonsets }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
