"""Running real training scripts, by hand and under Muster."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.cluster import clean_environment
from tests.support.needs import framework_python
from tests.support.services import held_port


@contextmanager
def framework_variables(framework, **more):
    """Puts the framework first on PATH, and points TensorFlow's cloud probe at a closed loopback port."""
    with held_port() as closed:
        yield {
            "PATH": f"{framework_python(framework).parent}{os.pathsep}{os.defpath}",
            "GCE_METADATA_IP": f"127.0.0.1:{closed}",
            "OMP_NUM_THREADS": "1",
            **{name: str(value) for name, value in more.items()},
        }


def by_hand(command, workers, variables, cwd):
    """The FINAL line of a run that Muster has nothing to do with."""
    return final_line(outputs_by_hand(command, workers, variables, cwd), workers)


def outputs_by_hand(command, workers, variables, cwd):
    with ExitStack() as stack:
        ports = [stack.enter_context(held_port()) for _ in range(workers + 1)]
        processes = []
        for rank in range(workers):
            cluster = {"worker": [f"127.0.0.1:{port}" for port in ports[1:]]}
            place = {
                "RANK": str(rank),
                "NODE_RANK": str(rank),
                "LOCAL_RANK": "0",
                "WORLD_SIZE": str(workers),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(ports[0]),
                "GLOO_SOCKET_IFNAME": "lo",
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}),
            }
            env = clean_environment(**variables, **place)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, env=env, cwd=cwd, **pipes)))
            stack.callback(processes[-1].kill)
        return "".join(process.communicate(timeout=400)[0] for process in processes)


def final_line(output, workers):
    """What every worker printed last."""
    lines = re.findall(r"^FINAL .*$", output, re.MULTILINE)
    assert (len(lines), len(set(lines))) == (workers, 1), output[-5000:]
    return lines[0]


def steps_in(output):
    return [int(step) for step in re.findall(r"^step (\d+)", output, re.MULTILINE)]


def weight_sum(line):
    return float(line.rpartition("sum=")[2])
