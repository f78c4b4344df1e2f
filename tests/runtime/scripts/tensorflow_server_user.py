"""Uses `Server` as a library, given ServerDef bytes. Its assertions are the test's."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from muster_runtime.tensorflow import Server, ServerError

port = int(sys.argv[1])
cluster = tf.train.ClusterSpec({"worker": [f"127.0.0.1:{port}"]}).as_cluster_def()
server = Server(tf.train.ServerDef(cluster=cluster, job_name="worker", protocol="grpc").SerializeToString())


def serving():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def refusal(action):
    try:
        action()
    except ServerError as error:
        return str(error)
    raise AssertionError("it was not refused")


assert not serving()
with ThreadPoolExecutor(8) as pool:
    joins = [pool.submit(server.join) for _ in range(3)]
    for start in [pool.submit(server.start) for _ in range(3)]:
        start.result()
    with server, tf.Graph().as_default(), tf.compat.v1.Session(server.target) as session:
        assert session.run(tf.constant(6) * 7) == 42
        assert not server.join(timeout=0)
    assert [join.result(timeout=60) for join in joins] == [True] * 3
assert not serving()
server.stop()
assert "cannot be started" in refusal(server.start)
assert "DecodeError" in refusal(Server(b"not a ServerDef").start)
