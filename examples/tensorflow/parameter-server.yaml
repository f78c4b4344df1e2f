# muster submit examples/tensorflow/parameter-server.yaml --upload examples/tensorflow
# A ps or worker with no command runs a TensorFlow server, until the chief has finished.
name: tensorflow-parameter-server
framework: tensorflow
checkpoints: true
roles:
  chief:
    command: [python, coordinator.py]
  ps:
    replicas: 1
  worker:
    replicas: 2
