{{- $nodes := int .Values.nodes }}
{{- $least := int (.Values.minNodes | default $nodes) }}
{{- if or (lt $least 1) (gt $least $nodes) }}
{{- fail "give nodes as 1 or more, and minNodes from 1 to nodes" }}
{{- end }}
{{- if and (eq $nodes 1) (or .Values.spares .Values.reboot) }}
{{- fail "spares and reboot need nodes of 2 or more" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- fail "the release's name is also a Service's, so begin it with a letter, and use no dot" }}
{{- end }}
{{- $instead := dict "nnodes" "nodes and minNodes" "shutdown_timeout" "saveSeconds" "rdzv_backend" "store" "rdzv_endpoint" "store" }}
{{- range $key := keys .Values.config }}
{{- $plain := replace "-" "_" $key }}
{{- if hasKey $instead $plain }}
{{- fail (printf "the chart sets config.%s itself; give %s instead" $key (get $instead $plain)) }}
{{- else if not (has $plain ($.Files.Lines "config-keys.txt")) }}
{{- fail (printf "config.%s is no key of reknit's; the chart's config-keys.txt lists them" $key) }}
{{- else if and (ne $key $plain) (or (hasKey $.Values.config $plain) (eq $plain "rdzv_id")) }}
{{- fail (printf "write config.%s as config.%s" $key $plain) }}
{{- end }}
{{- end }}
{{- $store := include "reknit.store" . }}
{{- $own := dict "nnodes" (printf "%d:%d" $least $nodes) "rdzv_id" (include "reknit.id" .) "shutdown_timeout" (int .Values.saveSeconds) }}
{{- if eq $store "etcd" }}
{{- $own = merge $own (dict "rdzv_backend" "etcd" "rdzv_endpoint" (join "," .Values.store.etcdEndpoints)) }}
{{- else if eq $store "statefulSet" }}
{{- $own = merge $own (dict "rdzv_backend" "c10d" "rdzv_endpoint" (printf "%s-store:29400" .Release.Name)) }}
{{- else }}
{{- $own = merge $own (dict "rdzv_backend" "kubernetes") }}
{{- end }}
# A Secret, since the URL of a webhook or a probe often holds a token.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-config
  labels: {{- include "reknit.labels" . | nindent 4 }}
data:
  job.yaml: {{ merge $own (deepCopy .Values.config) | toYaml | b64enc | quote }}
{{- if not .Values.existingSecret }}
---
# The first agent fills it in.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
{{- with dig "data" "secret" "" (lookup "v1" "Secret" .Release.Namespace .Release.Name) }}
data:
  secret: {{ quote . }}
{{- end }}
{{- end }}
