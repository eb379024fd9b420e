{{- $nodes := int .Values.nodes }}
{{- $least := int (.Values.minNodes | default $nodes) }}
{{- if or (lt $least 1) (gt $least $nodes) }}
{{- fail "give nodes as 1 or more, and minNodes from 1 to nodes" }}
{{- end }}
{{- if and (eq $nodes 1) (or .Values.spares .Values.reboot) }}
{{- fail "spares and reboot need nodes of 2 or more" }}
{{- end }}
{{- $own := dict "nnodes" (printf "%d:%d" $least $nodes) "rdzv_id" (.Values.config.rdzv_id | default .Release.Name) "shutdown_timeout" (int .Values.saveSeconds) }}
{{- if .Values.store.etcdEndpoints }}
{{- $own = merge $own (dict "rdzv_backend" "etcd" "rdzv_endpoint" (join "," .Values.store.etcdEndpoints)) }}
{{- else }}
{{- $own = merge $own (dict "rdzv_backend" "c10d" "rdzv_endpoint" (printf "%s-store:29400" .Release.Name)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
data:
  job.yaml: |
    {{- merge $own (deepCopy .Values.config) | toYaml | nindent 4 }}
{{- if not .Values.existingSecret }}
---
{{- $kept := dig "data" "secret" "" (lookup "v1" "Secret" .Release.Namespace .Release.Name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
data:
  secret: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
