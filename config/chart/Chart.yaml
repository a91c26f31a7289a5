apiVersion: v2
name: kube-outpost
description: Keeps Kubernetes nodes working, and lets them reboot, while they cannot reach the API server.
type: application
version: 0.1.0
appVersion: 0.1.0
