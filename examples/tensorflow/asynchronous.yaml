# muster submit examples/tensorflow/asynchronous.yaml --upload examples/tensorflow
# It gains and loses workers while the rest run on, so its range needs no checkpoints.
name: tensorflow-asynchronous
framework: tensorflow
roles:
  ps:
    command: [python, asynchronous.py]
  worker:
    replicas: {min: 1, max: 4}
    command: [python, asynchronous.py]
    resources: {gpu: 1}
