# muster submit examples/kubeflow/tfjob.yaml --on-host --upload examples/kubeflow
# On a host, `python` is found on the PATH of the agent, or on one that you set under `env`.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: line-tensorflow
spec:
  successPolicy: AllWorkers
  tfReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: tensorflow
              image: tensorflow/tensorflow
              command: [python, fit_tensorflow.py]
