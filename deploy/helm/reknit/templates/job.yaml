{{- $pods := add .Values.nodes .Values.spares }}
{{- /* Kubernetes takes no more indexes than this. */}}
{{- $replacements := min (mul 100 $pods) (sub 100000 $pods) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "reknit.labels" . | nindent 4 }}
  annotations: {{ toJson (.Values.annotations | default dict) }}
spec:
  # An index is no seat, and there are many more than pods. Kubernetes' back-off is counted for each
  # index and never reset, so a pod that was only taken away is followed by a new index, at once.
  completionMode: Indexed
  completions: {{ add $pods $replacements }}
  parallelism: {{ $pods }}
  maxFailedIndexes: {{ $replacements }}
  backoffLimitPerIndex: {{ .Values.retriesPerIndex }}
  # With fewer, Kubernetes would delete pods that are about to end, and their logs with them.
  successPolicy:
    rules: [{succeededCount: {{ $pods }}}]
  # A new pod may have the old one's name in the job, so it waits until that has gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: FailIndex
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The node has drained, or the job has saved.
      - action: FailIndex
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      # Bad input, or a failure of the whole job with no retry left. See --pod-retries.
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2]}
  template:
    metadata:
      labels:
        {{- include "reknit.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
      {{- $own := dict "kubectl.kubernetes.io/default-container" "trainer" "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.agent.port) }}
      annotations: {{ mergeOverwrite $own (.Values.podAnnotations | default dict) | toJson }}
    spec:
      restartPolicy: Never
      subdomain: {{ .Release.Name | quote }}
      serviceAccountName: {{ .Release.Name | quote }}
      # One `saveSeconds` to reach a step's edge, one to save, and a margin.
      terminationGracePeriodSeconds: {{ add (mul 2 .Values.saveSeconds) 30 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: reknit/needs-reboot, operator: DoesNotExist}]
      initContainers:
        - name: agent
          restartPolicy: Always
          {{- include "reknit.container" (list . list) | nindent 10 }}
          command:
            - reknit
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
          ports:
            - {name: http, containerPort: {{ .Values.agent.port }}}
          # The trainer starts once this has passed, so it must not ask for a job.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: shared, mountPath: /run/reknit}
            - {name: config, mountPath: /etc/reknit, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- range .Values.agent.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: trainer
          {{- include "reknit.container" (list . .Values.trainer.capabilities) | nindent 10 }}
          command:
            - reknit
            - run
            - --config=/etc/reknit/job.yaml
            - --agent=/run/reknit/agent.sock
            - --pod-retries=$(POD_RETRIES)/{{ .Values.retriesPerIndex }}
          env:
            - name: POD_RETRIES
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"}}
            {{- range .Values.trainer.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ include "reknit.trainerResources" . }}
          volumeMounts:
            - {name: shared, mountPath: /run/reknit}
            - {name: config, mountPath: /etc/reknit, readOnly: true}
            # For NCCL and for loader processes. reknit's own memory is not there.
            - {name: shm, mountPath: /dev/shm}
            {{- range .Values.trainer.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: shared, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: config, secret: {secretName: {{ .Release.Name }}-config}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
