# It gives each pod a name in DNS, and Prometheus its targets.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "reknit.selector" . | nindent 4 }}
    app.kubernetes.io/component: node
  ports:
    - {name: http, port: {{ .Values.agent.port }}}
{{- if ne (toString .Values.networkPolicy) "false" }}
---
# The ports of NCCL, Gloo and PyTorch's store ask for no secret.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "reknit.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "reknit.selector" . | nindent 14 }}
    - ports:
        - {port: {{ .Values.agent.port }}}
{{- end }}
