# Each worker gets MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE, so it needs no torchrun.
name: pytorch-ddp
framework: pytorch
checkpoints: true
retries: 2
time_limit: 12h
workdir: /shared/my-project    # on every node; `muster run` uploads a folder instead
roles:
  worker:
    replicas: {min: 2, max: 8}
    command: [python, train.py]
    env: {EPOCHS: "3"}
    resources: {gpu: 1, cpu: 1, memory: 1Gi}
