# muster submit examples/pytorch/job.yaml --upload examples/pytorch
# `python` is found on the agent's PATH; set PATH under `env` to choose an environment that has PyTorch.
name: pytorch-ddp
framework: pytorch
checkpoints: true
retries: 2
roles:
  worker:
    replicas: {min: 1, max: 4, count: 2}
    command: [python, train.py]
    resources: {gpu: 1}
