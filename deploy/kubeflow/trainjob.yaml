# For Kubeflow Trainer v2. It gives each pod torchrun's settings as PET_* variables, which
# `reknit run` reads. Here the agent is inside `reknit run`, and the first pod hosts the store.
#
#   kubectl create secret generic reknit --from-literal secret=$(openssl rand -hex 32)
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: reknit
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              # For all pods together. Beyond it, the JobSet fails.
              backoffLimit: 100
              template:
                spec:
                  # Kubernetes starts the container again, and the node takes its seats back.
                  restartPolicy: OnFailure
                  # The last save must fit in here.
                  terminationGracePeriodSeconds: 600
                  containers:
                    - name: node
                      image: reknit:0.1.0
                      env:
                        - {name: REKNIT_STATE_DIR, value: /var/lib/reknit}
                        - name: REKNIT_SECRET
                          valueFrom: {secretKeyRef: {name: reknit, key: secret}}
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts:
                        - {name: state, mountPath: /var/lib/reknit}
                  volumes:
                    - {name: state, emptyDir: {}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: gpt
spec:
  runtimeRef: {name: reknit, kind: TrainingRuntime}
  trainer:
    numNodes: 4
    numProcPerNode: 2
    command: [reknit, run, /opt/reknit/examples/train_gpt.py]
