# muster submit examples/kubeflow/jaxjob.yaml --on-host --upload examples/kubeflow
# On a host, `python` is found on the PATH of the agent, or on one that you set under `env`.
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata:
  name: line-jax
spec:
  jaxReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: jax
              image: nvcr.io/nvidia/jax:25.10-py3
              command: [python, fit_jax.py]
              env:
                - {name: JAX_PLATFORMS, value: cpu}
                - {name: JAX_COORDINATOR_BIND_ADDRESS, value: $(JAX_COORDINATOR_ADDRESS)}
