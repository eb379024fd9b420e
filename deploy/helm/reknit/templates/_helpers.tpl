{{- define "reknit.selector" -}}
app.kubernetes.io/name: reknit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reknit.labels" -}}
{{- merge (include "reknit.selector" . | fromYaml) (.Values.labels | default dict) | toYaml }}
{{- end }}

{{- define "reknit.id" -}}
{{ .Values.config.rdzv_id | default .Release.Name }}
{{- end }}

{{- define "reknit.secret" -}}
{{ .Values.existingSecret | default .Release.Name | quote }}
{{- end }}

{{/* A release keeps its StatefulSet unless it is told otherwise, since that holds the job's record. */}}
{{- define "reknit.store" -}}
{{- $store := .Values.store }}
{{- $has := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-store" .Release.Name) }}
{{- if eq (int .Values.nodes) 1 }}none
{{- else if $store.etcdEndpoints }}etcd
{{- else if kindIs "bool" $store.statefulSet }}{{ ternary "statefulSet" "kubernetes" $store.statefulSet }}
{{- else if or $has $store.storageClassName }}statefulSet
{{- else }}kubernetes
{{- end }}
{{- end }}

{{/* The image and the rights of a container. The argument is the root and the capabilities to add. */}}
{{- define "reknit.container" -}}
image: {{ (first .).Values.image | quote }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: {{ toJson (last . | default list) }}}
{{- end }}

{{/* A pod that requests no memory is the first to be evicted. A limit counts as a request. */}}
{{- define "reknit.trainerResources" -}}
{{- $resources := deepCopy .Values.trainer.resources }}
{{- if not (or (dig "requests" "memory" "" $resources) (dig "limits" "memory" "" $resources)) }}
{{- $memory := printf "%dGi" (max 1 (int .Values.config.nproc_per_node) (int (dig "limits" "nvidia.com/gpu" 0 $resources))) }}
{{- $resources = merge $resources (dict "requests" (dict "memory" $memory)) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{- define "reknit.retries" -}}
- name: POD_RETRIES
  valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"}}
{{- end }}
