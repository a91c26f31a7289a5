# Made from chart/templates/controller-certificates.yaml by `make manifests`. Edit that.
# Only for `outpost controller --approve-serving-certs`. Read "Serving certificates" in docs/controller.md first.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outpost-controller-certificates
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving]
    verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outpost-controller-certificates
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outpost-controller-certificates }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-controller-certificates
  namespace: default
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [kubernetes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-controller-certificates
  namespace: default
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-controller-certificates }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
