{{/* All of the agent's container that its settings depend on. */}}
{{- define "reknit.agent" -}}
{{ include "reknit.container" (list . list) }}
args:
  - agent
  - --config=/etc/reknit/job.yaml
  - --socket=/run/reknit/agent.sock
  - --state-dir=/run/reknit/state
  - "--http=[$(POD_IP)]:{{ .Values.agent.port }}"
  - --kubernetes
  - --no-runner
  - --once
  {{- if not .Values.existingSecret }}
  - --kubernetes-secret={{ .Release.Name }}
  {{- end }}
  {{- if .Values.reboot }}
  - --reboot-kubernetes
  {{- end }}
env:
  {{- include "reknit.retries" . | nindent 2 }}
  {{- range $name, $field := dict "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" "POD_IP" "status.podIP" "NODE_NAME" "spec.nodeName" }}
  - {name: {{ $name }}, valueFrom: {fieldRef: {fieldPath: {{ $field }}}}}
  {{- end }}
  {{- with .Values.existingSecret }}
  - {name: REKNIT_SECRET, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: secret}}}
  {{- end }}
  # An image for CUDA may ask for every GPU of the machine, also those of other tenants.
  {{- if not (contains "NVIDIA_VISIBLE_DEVICES" (toJson .Values.agent.env)) }}
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  {{- end }}
  {{- range .Values.agent.env }}
  - {{ toJson . }}
  {{- end }}
resources: {{ toJson .Values.agent.resources }}
volumeMounts:
  - {name: shared, mountPath: /run/reknit}
  - {name: config, mountPath: /etc/reknit, readOnly: true}
  - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- range .Values.agent.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
