{{- $settings := .Values.hub.settings | default dict }}
{{- $address := get $settings "dummy-if-ip" | default (contains ":" (get $settings "bind-address") | ternary "fd00::2:1" "169.254.2.1") }}
{{- range .Values.networkPolicyNamespaces }}
---
# Pods in a namespace that denies egress by default reach the API through the hub, so admit its address there:
#   kubectl apply --namespace NAMESPACE -f networkpolicy.yaml
# Apply it only beside such a policy. Alone, it makes the hub the one thing that these pods can reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allow-outpost
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock:
            cidr: {{ $address }}/{{ contains ":" $address | ternary 128 32 }} # dummy-if-ip
      ports:
        - protocol: TCP
          port: {{ get $settings "proxy-secure-port" | default 10268 }} # proxy-secure-port
        - protocol: TCP
          port: {{ get $settings "forward-port" | default 10270 }} # forward-port
{{- end }}
