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

{{- /* The hub takes `annotateNode` for `annotate-node`, but Helm would keep both, and the templates look for the second. */}}
{{- define "outpost.checkSettings" }}
{{- range $key, $value := .Values.hub.settings }}
{{- if regexMatch "[A-Z_]" $key }}{{ fail (printf "write hub.settings.%s as %s" $key (kebabcase $key)) }}{{ end }}
{{- if and $value (eq (replace "-" "" $key) "jointoken") }}
{{- fail "hub.settings.join-token would be readable in the installer's pods; put the token in a file on the node, and set bootstrap-file" }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The text of the hub's settings file. */}}
{{- define "outpost.settings" -}}
{{- include "outpost.checkSettings" . }}
{{- $settings := deepCopy (.Values.hub.settings | default dict) }}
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
