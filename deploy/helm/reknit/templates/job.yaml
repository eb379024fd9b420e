{{- $pods := add .Values.nodes .Values.spares }}
{{- /* Kubernetes takes no more indexes than this. */}}
{{- $replacements := min (mul 100 $pods) (sub 100000 $pods) }}
{{- $addsShm := not (contains `"mountPath":"/dev/shm"` (toJson .Values.trainer.volumeMounts)) }}
{{- with .Values.podSecurityContext }}
{{- if and .runAsNonRoot (eq (toString .runAsUser) "0") }}
{{- fail "with podSecurityContext.runAsUser 0, also set runAsNonRoot to false" }}
{{- end }}
{{- end }}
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
      - action: FailJob
        onExitCodes: {containerName: settings, operator: In, values: [2]}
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
        # A sidecar with bad settings would only be started again and again. A pod that replaces
        # another is left to that, since the job may train on and an upgrade can mend them.
        - name: settings
          command:
            - sh
            - -c
            - '[ "$JOB_COMPLETION_INDEX" -ge {{ $pods }} ] || [ "$POD_RETRIES" -gt 0 ] || exec reknit "$@" --validate'
            - sh
          {{- include "reknit.agent" . | nindent 10 }}
        - name: agent
          restartPolicy: Always
          command: [reknit]
          {{- include "reknit.agent" . | nindent 10 }}
          ports:
            - {name: http, containerPort: {{ .Values.agent.port }}}
          # The trainer starts once this has passed, so it must not ask for a job.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5}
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
            {{- include "reknit.retries" . | nindent 12 }}
            {{- range .Values.trainer.env }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ include "reknit.trainerResources" . }}
          volumeMounts:
            - {name: shared, mountPath: /run/reknit}
            - {name: config, mountPath: /etc/reknit, readOnly: true}
            {{- if $addsShm }}
            # For NCCL and for loader processes. reknit's own memory is not there.
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- range .Values.trainer.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: shared, emptyDir: {}}
        {{- if $addsShm }}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
        - {name: config, secret: {secretName: {{ .Release.Name }}-config}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
