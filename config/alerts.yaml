# Prometheus alert rules for the hub. They expect its admin port to be scraped under the job "outpost".
# A Prometheus in the cloud cannot scrape a node whose uplink is down: there OutpostDown fires, not OutpostOffline.
groups:
  - name: outpost
    rules:
      - alert: OutpostDown
        expr: up{job="outpost"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The hub on {{ $labels.instance }} does not answer."
          description: "If the node is reachable, kubelet is cut off from its cluster. See journalctl -u outpost."
      - alert: OutpostRestarting
        expr: resets(outpost_uptime_seconds[30m]) > 3
        labels: { severity: critical }
        annotations:
          summary: "The hub on {{ $labels.instance }} keeps restarting."
          description: "See journalctl -u outpost."
      - alert: OutpostOffline
        expr: outpost_link_up == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach an API server, and runs from its cache."
          description: "outpost status gives the reason for each server."
      - alert: OutpostLinkFlapping
        expr: increase(outpost_link_outages_total[1h]) > 10
        labels: { severity: info }
        annotations:
          summary: "The uplink of {{ $labels.instance }} failed more than ten times in an hour."
          description: "Watches ride this out, but writes fail each time."
      - alert: OutpostCredentialsUnusable
        expr: outpost_credentials_usable == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no working credentials, so its requests are treated as offline."
          description: "outpost status says what is needed."
      - alert: OutpostClientCertificateExpiring
        expr: outpost_client_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The client certificate of {{ $labels.instance }} expires within a week."
          description: "Look for a pending request in kubectl get csr. Lower the threshold if yours live under 70 days."
      - alert: OutpostServingCertificateExpiring
        expr: outpost_serving_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The serving certificate of {{ $labels.instance }} expires within a week."
          description: "Approve its request in kubectl get csr, or replace the file that --tls-cert-file names."
      - alert: OutpostServingCertificateProblem
        expr: outpost_serving_certificate_ok == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} lacks its cluster-signed serving certificate, or cannot renew it."
          description: "Without it, only pods that have loaded the local CA can use the hub. outpost status says why."
      - alert: OutpostCacheNotSaving
        expr: outpost_cache_saving == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The cache of {{ $labels.instance }} is not being saved, so an offline reboot is at risk."
          description: "The disk is full, read-only or stalled. Online traffic is unaffected."
      - alert: OutpostCacheDamaged
        expr: increase(outpost_cache_damage_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} found damage in its cache."
          description: "Run outpost cache verify, and suspect the disk."
      - alert: OutpostCacheEvicting
        expr: increase(outpost_cache_evictions_total[1h]) > 0 and outpost_cache_bytes > 0.8 * outpost_cache_max_bytes
        labels: { severity: warning }
        annotations:
          summary: "The cache of {{ $labels.instance }} is full and is giving up views."
          description: "Raise --cache-max-size, or cache fewer agents."
      - alert: OutpostCacheBehind
        expr: outpost_cache_views_behind > 0 and outpost_link_up == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Views on {{ $labels.instance }} have fallen behind, and would answer nothing offline."
          description: "outpost cache ls names them."
      - alert: OutpostEventsDropped
        expr: increase(outpost_outbox_dropped_total[1h]) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} lost Events that were written offline: {{ $labels.reason }}."
          description: "The outbox is bounded, and delivers only what the API server accepts."
      - alert: OutpostFilterFailing
        expr: increase(outpost_filter_objects_total{result="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The filter {{ $labels.filter }} fails on {{ $labels.instance }}, and leaves objects as they were."
          description: "The log names an object and the error."
      - alert: OutpostFilterInputMissing
        expr: outpost_filter_input_missing{input!="yurt-hub-cfg"} == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Filters on {{ $labels.instance }} run without {{ $labels.input }}, which is {{ $labels.reason }}."
          description: "config/rbac.yaml grants what they need."
      - alert: OutpostCallerLimited
        expr: sum by (instance) (rate(outpost_requests_total{code="429"}[10m])) > 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "A caller on {{ $labels.instance }} keeps getting 429."
          description: "If the limit is the hub's and not the API server's, the log has the caller's address."
