# muster submit examples/tensorflow/job.yaml --upload examples/tensorflow
# `python` is found on the agent's PATH; set PATH under `env` to choose an environment that has TensorFlow.
name: tensorflow-mirrored
framework: tensorflow
checkpoints: true
roles:
  worker:
    replicas: 2
    command: [python, train.py, $(MUSTER_CHECKPOINT_DIR)]
    env:
      GCE_METADATA_IP: 127.0.0.1:9  # TensorFlow's handler listens for SIGTERM only when it is not on GCE
    resources: {gpu: 1}
