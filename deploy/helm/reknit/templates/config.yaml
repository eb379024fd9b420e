{{- $nodes := int .Values.nodes }}
{{- $least := int (.Values.minNodes | default $nodes) }}
{{- if or (lt $least 1) (gt $least $nodes) }}
{{- fail "give nodes as 1 or more, and minNodes from 1 to nodes" }}
{{- end }}
{{- if and (eq $nodes 1) (or .Values.spares .Values.reboot) }}
{{- fail "spares and reboot need nodes of 2 or more" }}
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
