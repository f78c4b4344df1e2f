# muster submit examples/kubeflow/mpijob.yaml --on-host --upload examples/kubeflow
# Every node needs Open MPI, and a `python` that has mpi4py and NumPy.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: line-mpi
spec:
  slotsPerWorker: 2
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: launcher
              image: mpioperator/openmpi
              command: [mpirun, python, fit_mpi.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: mpioperator/openmpi
