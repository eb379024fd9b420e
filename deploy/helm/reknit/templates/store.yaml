{{- $store := include "reknit.store" . }}
{{- if eq $store "kubernetes" }}
{{- $id := include "reknit.id" . }}
{{- if not (and (regexMatch "^[a-z0-9]+((-+|[.])[a-z0-9]+)*$" $id) (le (len $id) 240)) }}
{{- fail "config.rdzv_id names two ConfigMaps, so use lower-case letters and digits, with - or . between them" }}
{{- end }}
{{- range list "ledger" "doubt" }}
---
# The agents write the job's record here. The chart names none of it, so an upgrade leaves it alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $id }}-{{ . }}
  labels: {{- include "reknit.labels" $ | nindent 4 }}
{{- end }}
{{- else if eq $store "statefulSet" }}
# The store is no part of the Job, so that it outlives any of its pods.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-store
  labels: {{- include "reknit.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "reknit.selector" . | nindent 4 }}
    app.kubernetes.io/component: store
  ports:
    - {name: store, port: 29400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-store
  labels: {{- include "reknit.selector" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-store
  replicas: 1
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector:
    matchLabels:
      {{- include "reknit.selector" . | nindent 6 }}
      app.kubernetes.io/component: store
  template:
    metadata:
      labels:
        {{- include "reknit.selector" . | nindent 8 }}
        app.kubernetes.io/component: store
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      # So that the loss of one machine is not both a fault and the loss of the store.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "reknit.selector" . | nindent 20 }}
                    app.kubernetes.io/component: node
      containers:
        - name: store
          {{- include "reknit.container" (list . list) | nindent 10 }}
          # The journal is named for this address, so it must be the same in every pod.
          command: [reknit, store, --listen, "0.0.0.0:29400", --state-dir, /var/lib/reknit]
          env:
            - name: REKNIT_SECRET
              valueFrom: {secretKeyRef: {name: {{ include "reknit.secret" . }}, key: secret}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: store, containerPort: 29400}
          readinessProbe: {tcpSocket: {port: store}, periodSeconds: 2}
          resources: {{ toJson .Values.store.resources }}
          volumeMounts:
            - {name: journal, mountPath: /var/lib/reknit}
  volumeClaimTemplates:
    - metadata: {name: journal}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.store.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources: {requests: {storage: {{ .Values.store.size | quote }}}}
{{- end }}
