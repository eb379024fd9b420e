# An image with reknit, PyTorch and the script. See deploy/Dockerfile.
image: reknit:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The job starts with `minNodes` pods or more [default: all], and spares wait to take a lost one's seats.
nodes: 2
minNodes: null
spares: 0

# reknit's config file, with any of its keys. The chart sets those of the meeting, but you
# may give an rdzv_id in place of the release's name.
config:
  script: /opt/reknit/examples/train_gpt.py
  # Numbers need quotes, since Helm would turn 0.10 into 0.1.
  args: []
  nproc_per_node: 2

# How long a save may take when a pod is deleted. The pod's grace period is twice this, and 30 s.
saveSeconds: 120
# How often each index's pod is replaced. A pod that is evicted or preempted does not count.
retriesPerIndex: 3

# A Secret with the key `secret`. Without one, the chart makes one and keeps it through upgrades.
existingSecret: ""

# Whether the agent may answer a broken node by labelling it reknit/needs-reboot and evicting its
# own pod. That needs the right to patch nodes.
reboot: false

store:
  # With endpoints, etcd is used and the chart runs no store. Give its TLS files in `config`.
  etcdEndpoints: []
  storageClassName: null
  size: 1Gi
  resources:
    requests: {cpu: 50m, memory: 64Mi}

trainer:
  # As in {limits: {nvidia.com/gpu: 8}}.
  resources: {}
  env: []
  volumeMounts: []

agent:
  port: 9477
  # An agent that is starved of CPU counts as a lost node, so it has a request and no limit.
  resources:
    requests: {cpu: 500m, memory: 128Mi}
  env: []
  volumeMounts: []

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
