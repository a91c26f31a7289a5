# Made from chart/templates/networkpolicy.yaml by `make manifests`. Edit that.
# Pods in a namespace that denies egress by default reach the API through the hub, so admit its address there:
#   kubectl apply --namespace NAMESPACE -f networkpolicy.yaml
# Apply it only beside such a policy. Alone, it makes the hub the one thing that these pods can reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allow-outpost
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock:
            cidr: 169.254.2.1/32 # dummy-if-ip
      ports:
        - protocol: TCP
          port: 10268 # proxy-secure-port
        - protocol: TCP
          port: 10270 # forward-port
