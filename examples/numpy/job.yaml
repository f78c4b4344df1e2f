# muster submit examples/numpy/job.yaml --upload examples/numpy
name: spirals
checkpoints: true
roles:
  worker:
    replicas: 4
    command: [python, train.py]
