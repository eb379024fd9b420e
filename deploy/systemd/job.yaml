# /etc/reknit/job.yaml: the same file on every node, read by both units.
script: /opt/reknit/train.py
args: [--steps, 100000]
nproc_per_node: gpu
events: events.jsonl
# A job that has succeeded is not run again under the same name.
rdzv_id: gpt

# For a job of one node, leave the rest out.
nnodes: 4
rdzv_backend: c10d
rdzv_endpoint: gpu-01:29400
secret_file: /etc/reknit/secret
