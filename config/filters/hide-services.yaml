# Keeps Services labelled `site.example/reach: cloud` out of this node's routing rules and DNS.
# Copy it into the settings file, or try it first:
#   kubectl get services -A -o json | outpost filter - --diff --agent kube-proxy --config hide-services.yaml
filter-rules:
  - name: hide-cloud-services
    summary: Hides Services that are labelled as reachable only in the cloud.
    resource: services
    agents: [kube-proxy, cilium-agent, coredns]
    labelSelector: site.example/reach=cloud
    hide: true
