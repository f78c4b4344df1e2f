"""Boosted trees over every rank's points. The master runs the tracker, and trains too."""

import os

import line
import numpy as np
import xgboost
from xgboost.tracker import RabitTracker

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    tracker = RabitTracker(size, host, port, sortby="task")
    tracker.start()

peers = {"dmlc_tracker_uri": host, "dmlc_tracker_port": port, "dmlc_task_id": str(rank)}
with xgboost.collective.CommunicatorContext(**peers):
    data = xgboost.DMatrix(*line.shard(rank, size), nthread=1)
    model = xgboost.train({"eta": 1, "lambda": 0, "nthread": 1}, data, num_boost_round=10)
    # Trees cannot extrapolate, so the line is right only if they have seen the other ranks' points.
    rows, _ = line.shard(0, 1)
    line.report(np.linalg.lstsq(rows, model.predict(xgboost.DMatrix(rows)))[0], rank, size)
if rank == 0:
    tracker.wait_for()
