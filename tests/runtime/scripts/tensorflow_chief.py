"""A chief whose only variable lives on a parameter server."""

import json
import sys

import tensorflow as tf

from muster_runtime import WorkerPreemptionHandler

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.config.experimental_connect_to_cluster(resolver.cluster_spec(), job_name="chief", protocol="grpc")
with tf.device("/job:ps/task:0"):
    count = tf.Variable(0)
manager = tf.train.CheckpointManager(tf.train.Checkpoint(count=count), sys.argv[1], max_to_keep=1)
handler = WorkerPreemptionHandler(resolver, manager)
while True:
    if handler.total_runs == 3:
        print(json.dumps({"event": "waiting", "device": count.device}), flush=True)
        sys.stdin.readline()
    handler.run(count.assign_add, 1)
