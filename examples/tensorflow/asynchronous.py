"""Asynchronous training on parameter servers, with workers that come and go; see asynchronous.yaml.

A server can exchange tensors only with the tasks that it knew of when it started. So each one starts as
a cluster of its own, and each worker's session brings the real cluster along.
"""

import json
import os
import time

import numpy as np
import tensorflow.compat.v1 as tf

STEPS = int(os.environ.get("STEPS", 2000))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.02))  # slows it down enough to watch
TRUTH = np.array([1.0, -2.0, 3.0, -4.0])

tf.disable_eager_execution()
config = json.loads(os.environ["TF_CONFIG"])
cluster, role, index = (
    tf.train.ClusterSpec(config["cluster"]),
    config["task"]["type"],
    config["task"]["index"],
)
server = tf.distribute.Server({"alone": [cluster.task_address(role, index)]})
if role == "ps":
    server.join()

with tf.device("/job:ps/task:0"):
    weights = tf.Variable(np.zeros(len(TRUTH)), name="weights")
    steps = tf.Variable(0, dtype=tf.int64, name="steps")
with tf.device(f"/job:worker/task:{index}"):
    inputs = tf.random.normal([32, len(TRUTH)], dtype=tf.float64)
    gradient = tf.linalg.matvec(inputs, tf.linalg.matvec(inputs, weights - TRUTH), transpose_a=True) / 32
with tf.control_dependencies([weights.assign_sub(0.05 * gradient)]):
    train_step = steps.assign_add(1, use_locking=True)
initialise, uninitialised = tf.global_variables_initializer(), tf.report_uninitialized_variables()

options = tf.ConfigProto(cluster_def=cluster.as_cluster_def())
options.experimental.share_session_state_in_clusterspec_propagation = True
with tf.Session(server.target, config=options) as session:
    if index == 0:
        session.run(initialise)
    while session.run(uninitialised).size:
        time.sleep(0.1)
    print(f"worker {index} joined at step {session.run(steps)}")
    while (step := session.run(train_step)) < STEPS:
        print(f"step {step}")
        time.sleep(STEP_SECONDS)
    print(f"FINAL error={np.abs(session.run(weights) - TRUTH).max():.3f}")
