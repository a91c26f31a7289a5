# The hub's settings. Every flag of `outpost serve --help` is a key here; these are the ones most often set.
# After an edit, run `outpost install`: it checks the file, restarts the hub, and goes back if that fails.

# The API server, its CA and the node's credentials. `outpost install` takes kubelet's.
# kubeconfig: /etc/kubernetes/kubelet.conf

# Other API servers than the kubeconfig's, and how to choose among them: round-robin or priority.
# server-addr: [https://10.0.0.10:6443, https://10.0.0.11:6443]
# lb-mode: round-robin

# Needed only where the credentials are not a certificate for system:node:NAME.
# node-name: edge-1

# All state: keys in pki/, the cache in cache/.
# root-dir: /var/lib/outpost
# kubelet-root-dir: /var/lib/kubelet

# Whose reads are answered offline, besides kubelet's, kube-proxy's, CoreDNS's and the other defaults.
# An agent is a User-Agent up to its first slash; "*" means all.
# cache-agents: [checkout]
# cache-service-accounts: [shop/checkout]
# cache-max-size: 256Mi

# Lets Calico or Canal give pods a network after an offline reboot. Restart calico-node afterwards.
# network-plugin: calico

# A key of your own for the cache, in place of the hub's, which a TPM seals where there is one.
# This path is that of a systemd credential named cache-key.
# cache-key-file: /run/credentials/outpost.service/cache-key

# `outpost filters` lists the filters and their states.
# disabled-resource-filters: [serviceenv]

# Where kubelet, pods and monitoring reach the hub. Running pods keep the address that they started with.
# proxy-port: 10261
# dummy-if-ip: 169.254.2.1
# proxy-secure-port: 10268
# forward-port: 10270
# bind-address: 127.0.0.1
# serve-port: 10267

# Publishes the version, and whether pods would start after an offline reboot, in the annotation outpost/verdict.
# annotate-node: false
