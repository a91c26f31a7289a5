{{- define "outpost.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "outpost.pullSecrets" }}
{{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
{{- end }}
{{- end }}

{{- /* Without the labels that are set to null, which not every version of Helm drops. */}}
{{- define "outpost.nodeSelector" }}
{{- $labels := dict }}
{{- range $key, $value := .Values.hub.nodeSelector }}
{{- if kindIs "string" $value }}{{ $_ := set $labels $key $value }}{{ end }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{- /* The text of the hub's settings file. */}}
{{- define "outpost.settings" -}}
{{- $settings := deepCopy .Values.hub.settings }}
{{- if ne .Values.namespace "kube-system" }}{{ $_ := set $settings "namespace" .Values.namespace }}{{ end }}
{{- if .Values.otaUpgrades }}
{{- if not .Values.daemonSetStrategies }}{{ fail "otaUpgrades needs daemonSetStrategies" }}{{ end }}
{{- $_ := set $settings "ota-upgrades" true }}
{{- end -}}
# From the chart's value hub.settings. The next rollout replaces this file.
{{- with $settings }}
{{ toYaml . }}
{{- end }}
{{- end }}
