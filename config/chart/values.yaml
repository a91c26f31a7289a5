# docs/chart.md explains a rollout. The objects have fixed names, so a cluster has one release.

# From `make image`. The installer and the controller both run it.
image:
  repository: localhost/kube-outpost
  # Without one, the chart's appVersion.
  tag: ""
  # Names of Secrets in the namespace below.
  pullSecrets: []

# Where the objects go, whatever namespace Helm keeps the release in. It must exist, and admit privileged pods.
namespace: kube-system

# true removes the hub, with its settings and keys, from the selected nodes. Run `helm uninstall` only after that.
uninstall: false

# The strategies OTA and AdvancedRollingUpdate for DaemonSets. The controller may then delete pods and create Jobs.
# The hub's own upgrades use the second, so that they pass over nodes that are offline.
daemonSetStrategies: false

# Lets a node release the upgrades that wait under the strategy OTA. Needs daemonSetStrategies.
otaUpgrades: false

hub:
  # The nodes that get the hub. More labels narrow the choice; set this one to null to drop it.
  nodeSelector:
    openyurt.io/is-edge-worker: "true"
  # Any key of docs/settings.md but join-token. They replace /etc/outpost/outpost.yaml on each node. Paths must be absolute.
  settings:
    annotate-node: true

installer:
  # Restarts, in place and one at a time, the pods that would bypass the hub. It ignores PodDisruptionBudgets.
  restartPods: true
  # How many nodes upgrade at once: a number, or a percentage.
  maxUnavailable: 1
  # The longest wait for the hub, kubelet or a pod, after which the node rolls back.
  timeout: 2m
  tolerations:
    - operator: Exists

controller:
  enabled: true
  replicas: 1
  # It also avoids the hub's nodes and those labelled as edge nodes. See "Where it runs" in docs/controller.md.
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - { key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule }
  resources:
    requests: { cpu: 20m, memory: 128Mi }
    limits: { memory: 512Mi }
  # Keeps each site's roster and leaders. Needs Kubernetes 1.30.
  sites: false
  # Read "Serving certificates" in docs/controller.md first.
  approveServingCerts: false
  extraArgs: []
  # For the Prometheus operator. Other scrapers find the Service outpost-controller by its annotations.
  serviceMonitor:
    enabled: false
    labels: {}

# Namespaces that deny egress by default. Each gets a NetworkPolicy that admits the hub. In any other namespace, that
# would make the hub the one thing that pods can reach.
networkPolicyNamespaces: []
