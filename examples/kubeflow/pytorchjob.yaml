# muster submit examples/kubeflow/pytorchjob.yaml --on-host --upload examples/kubeflow
# On a host, `python` is found on the PATH of the agent, or on one that you set under `env`.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: line-pytorch
spec:
  runPolicy:
    backoffLimit: 1
  pytorchReplicaSpecs:
    Master: &role
      replicas: 1
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch
              command: [python, fit_pytorch.py]
    Worker: *role
