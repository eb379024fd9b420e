# An image with reknit, PyTorch and the script. See deploy/Dockerfile.
image: reknit:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The job starts with `minNodes` pods or more [default: all], and spares wait to take a lost one's seats.
nodes: 2
minNodes: null
spares: 0

# reknit's config file, with any of its keys. The chart sets those of the rendezvous, but you
# may give an rdzv_id in place of the release's name.
config:
  script: /opt/reknit/examples/train_gpt.py
  # Numbers need quotes, since Helm would turn 0.10 into 0.1.
  args: []
  nproc_per_node: 2

# How long a save may take when a pod is deleted. The pod's grace period is twice this, and 30 s.
saveSeconds: 120
# How often a job that has failed is started again, and how often a pod that has crashed is replaced
# after Kubernetes' back-off. A pod that is deleted, evicted or preempted does not count.
retriesPerIndex: 3

# A Secret with the key `secret`. Without one, the first agent makes one.
existingSecret: ""

# Whether the agent may answer a broken node by labelling it reknit/needs-reboot and evicting its
# own pod. That needs the right to patch nodes.
reboot: false

# By default the job's record is in two ConfigMaps.
store:
  # With endpoints, it is in etcd. Give the TLS files in `config`.
  etcdEndpoints: []
  # Or the chart runs `reknit store`, with the volume and the resources below [default: only if the
  # release already does, or a storageClassName is given].
  statefulSet: null
  storageClassName: null
  size: 1Gi
  resources:
    requests: {cpu: 50m, memory: 64Mi}

trainer:
  # As in {limits: {nvidia.com/gpu: 8, memory: 400Gi}}. With no memory given, it requests 1Gi for
  # each worker. A pod that uses more than it requests is the first to be evicted.
  resources: {}
  # As in [IPC_LOCK], for InfiniBand. Kubernetes grants them only to a container that runs as root.
  capabilities: []
  env: []
  # /dev/shm is in memory, unless you mount something there.
  volumeMounts: []

agent:
  port: 9477
  # An agent that is starved of CPU counts as a lost node, so it has a request and no limit.
  resources:
    requests: {cpu: 500m, memory: 128Mi}
  env: []
  volumeMounts: []

# For every object and pod of the Job, as in {kueue.x-k8s.io/queue-name: training}.
labels: {}
# For the Job, and for its pods.
annotations: {}
podAnnotations: {}

# Whether other pods are kept from every port but the agent's HTTP.
networkPolicy: true
# With it, a machine takes one pod of the job, and the NetworkPolicy does not apply.
hostNetwork: false
runtimeClassName: ""
volumes: []
nodeSelector: {}
tolerations: []
priorityClassName: ""
# The agent serves only its own user, so both containers must have the same.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
