apiVersion: v2
name: reknit
description: A PyTorch job that trains through failures, as an Indexed Job with reknit's agent as a sidecar
version: 0.1.0
appVersion: 0.1.0
# A Job's successPolicy is on by default from there.
kubeVersion: ">=1.31.0-0"
