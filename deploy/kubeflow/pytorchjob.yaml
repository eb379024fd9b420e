# For Kubeflow's Training Operator. It gives each pod torchrun's settings as PET_* variables, which
# `reknit run` reads. Here the agent is inside `reknit run`, and the master's pod hosts the store.
#
#   kubectl create secret generic gpt --from-literal secret=$(openssl rand -hex 32)
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: gpt
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master: &pods
      replicas: 1
      # Kubernetes starts the container again, and the node takes its seats back.
      restartPolicy: OnFailure
      template:
        spec:
          # The last save must fit in here.
          terminationGracePeriodSeconds: 600
          containers:
            - name: pytorch
              image: reknit:0.1.0
              command: [reknit, run, --state-dir=/var/lib/reknit, /opt/reknit/examples/train_gpt.py]
              env:
                - name: REKNIT_SECRET
                  valueFrom: {secretKeyRef: {name: gpt, key: secret}}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: state, mountPath: /var/lib/reknit}
          volumes:
            - {name: state, emptyDir: {}}
    Worker:
      <<: *pods
      replicas: 3
