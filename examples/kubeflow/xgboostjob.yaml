# muster submit examples/kubeflow/xgboostjob.yaml --on-host --upload examples/kubeflow
# On a host, `python` is found on the PATH of the agent, or on one that you set under `env`.
apiVersion: kubeflow.org/v1
kind: XGBoostJob
metadata:
  name: line-xgboost
spec:
  xgbReplicaSpecs:
    Master: &role
      replicas: 1
      template:
        spec:
          containers:
            - name: xgboost
              image: ghcr.io/kubeflow/trainer/xgboost-runtime
              command: [python, fit_xgboost.py]
    Worker: *role
