# Prometheus alert rules for a fleet, from the controller's metrics alone. See docs/fleet.md.
# Every replica of the controller exports every node, so each rule takes the maximum over the replicas.
groups:
  - name: outpost-fleet
    rules:
      - alert: OutpostFleetUnseen
        expr: absent(outpost_fleet_nodes)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "No controller reports the fleet, so no other alert about it can fire."
          description: "While the controller is down, new pods get no autonomy. See its log, and that port 10271 is scraped."
      - alert: OutpostNodeEvicting
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="evicting"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pods on {{ $labels.node }} will be evicted within an hour."
          description: "Bring the node back, or raise its annotation node.openyurt.io/autonomy-duration."
      - alert: OutpostNodeOffline
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="offline"})
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The cluster does not hear from {{ $labels.node }}."
          description: "Its uplink is down, or it has no power. outpost fleet shows the time left before an eviction."
      - alert: OutpostNodeRebootBlocked
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="reboot-blocked"})
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} would not work after an offline reboot."
          description: "outpost fleet gives the reasons, and outpost doctor on the node gives the fixes."
      - alert: OutpostNodeDiskFailing
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="disk-failing"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The cache of {{ $labels.node }} is not being saved."
          description: "The disk is full, read-only or stalled, so an offline reboot is at risk."
      - alert: OutpostNodeDiskDamaged
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="disk-damaged"})
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} found damage in its cache."
          description: "Run outpost cache verify on the node, and suspect the disk. This stays until the hub restarts."
      - alert: OutpostNodeCertificateExpiring
        expr: max by (node, pool) (outpost_fleet_node_problem{problem=~"certificate-expiring|certificate-expired"})
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The client certificate of {{ $labels.node }} expires within a week, or has expired."
          description: "Look for a pending request in kubectl get csr. A node that is offline cannot renew it."
      - alert: OutpostNodeNotReporting
        expr: >-
          max by (node, pool) (outpost_fleet_node_problem{problem=~"report-missing|report-unreadable"})
          unless on (node) outpost_fleet_node_link_up == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.node }} is online, but has no usable report from a hub."
          description: "Install the hub there, with annotate-node switched on."
      - alert: OutpostNodeNotAutonomous
        expr: max by (node, pool) (outpost_fleet_node_problem{problem="no-autonomy"})
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "The pods of {{ $labels.node }} would be evicted minutes into an outage."
          description: "Label and annotate the node as docs/controller.md says."
