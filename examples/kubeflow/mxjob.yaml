# muster submit examples/kubeflow/mxjob.yaml --on-host --upload examples/kubeflow
# On a host, `python` is found on the PATH of the agent, or on one that you set under `env`.
apiVersion: kubeflow.org/v1
kind: MXJob
metadata:
  name: line-mxnet
spec:
  jobMode: MXTrain
  runPolicy:
    backoffLimit: 2
  mxReplicaSpecs:
    Scheduler: &role
      replicas: 1
      restartPolicy: ExitCode
      template:
        spec:
          containers:
            - name: mxnet
              image: mxnet/python:1.9.1_cpu_py3
              command: [python, fit_mxnet.py]
    Server: *role
    Worker:
      <<: *role
      replicas: 2
