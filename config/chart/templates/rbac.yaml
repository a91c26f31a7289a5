# What the hub reads beyond a node's own rights:  kubectl apply -f rbac.yaml
# The hub runs without any of it, short of the feature named above each role. `outpost doctor` says what is missing.

# One watch of EndpointSlices, shared by all of a node's readers. Nodes may read Services already.
# Add a rule for each resource that you add to pool-scope-resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outpost
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outpost
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outpost }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes" }
---
# Settings for the whole fleet, from this one ConfigMap. If you set `namespace`, change it here and in the binding.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-settings
  namespace: {{ .Values.namespace }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yurt-hub-cfg]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-settings
  namespace: {{ .Values.namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-settings }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes" }
---
# The members of a node's pool, for enable-pool-service-topology. It lets every node read every Node, so it is not bound
# until you ask:  kubectl create clusterrolebinding outpost-pools --clusterrole=outpost-pools --group=system:nodes
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outpost-pools
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
{{- if eq (toString (get (.Values.hub.settings | default dict) "enable-pool-service-topology")) "true" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outpost-pools
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outpost-pools }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes" }
{{- end }}
