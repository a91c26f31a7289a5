# Made from chart/templates/controller-sites.yaml by `make manifests`. Edit that.
# Lets the controller keep each site's roster and leaders, and lets nodes read them. See "Sites" in docs/controller.md.
# Apply it after controller.yaml. The controller notices within 30 seconds, with no restart.
# If you set --namespace, change it in the two Roles and the two RoleBindings, but not in the subject.

# RBAC cannot limit writes to names with a prefix, or say what may be written into a Role. This policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: outpost-controller-sites
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE, DELETE] }
      - { apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], resources: [roles], operations: [UPDATE] }
  matchConditions:
    - name: from-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:outpost-controller'
  validations:
    - expression: >-
        request.resource.resource != 'configmaps' || [object, oldObject].all(o, o == null || (
          (o.metadata.name.startsWith('outpost-site-') || o.metadata.name.startsWith('leader-hub-')) &&
          has(o.metadata.labels) && 'app.kubernetes.io/managed-by' in o.metadata.labels &&
          o.metadata.labels['app.kubernetes.io/managed-by'] == 'outpost-controller'))
      message: outpost-controller may write only its own ConfigMaps, named outpost-site-* or leader-hub-*
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'roles' || !has(object.rules) || object.rules == null || object.rules.all(rule,
          rule.apiGroups == [''] && rule.resources == ['configmaps'] && rule.verbs == ['list', 'watch'] &&
          has(rule.resourceNames) && size(rule.resourceNames) > 0 &&
          rule.resourceNames.all(name, name.startsWith('outpost-site-') || name.startsWith('leader-hub-')))
      message: outpost-controller may grant only list and watch on ConfigMaps named outpost-site-* or leader-hub-*
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: outpost-controller-sites
spec:
  policyName: outpost-controller-sites
  validationActions: [Deny]
---
# The controller writes the rules. There are none here, so that applying this file again leaves them as they are.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-sites
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-sites
  namespace: kube-system
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-sites }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: outpost-controller-sites
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    resourceNames: [outpost-sites]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: outpost-controller-sites
  namespace: kube-system
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: outpost-controller-sites }
subjects:
  - { kind: ServiceAccount, name: outpost-controller, namespace: kube-system }
