import io
import json
from xml.etree import ElementTree

import pytest
from django.core.management import CommandError, call_command

from muster.errors import RefusedError
from scheduler.management.commands.simulate import Command


@pytest.fixture
def run(tmp_path):
    trace = tmp_path / "<b>&trace.csv"
    trace.write_text("job,submit_s,gpus,duration_s\na,0,3,100\nb,0,4,100\nc,0,1,100\n")

    def call(*flags, gpus=4):
        output = io.StringIO()
        call_command(Command(), str(trace), "--nodes=1", f"--gpus-per-node={gpus}", *flags, stdout=output)
        return output.getvalue()

    return call


def test_one_policy_prints_one_object(run):
    result = json.loads(run("--policy=fifo", "--restart-cost=0", "--json"))
    expected = {"jobs": 3, "mean_jct_s": 200, "p99_jct_s": 300, "makespan_s": 300, "starts_per_job": 1}
    assert result | expected | {"utilisation": 800 / 1200} == result


def test_several_policies_are_compared_and_charted(run, tmp_path):
    table = run("--policy=fifo,firstfit", "--restart-cost=0", f"--chart={tmp_path}/chart.svg")
    [means] = [line.split()[-2:] for line in table.splitlines() if "Mean completion" in line]
    assert means == ["200", "133"]
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"Jobs finished: <b>&trace.csv on 4 GPUs", "fifo", "mean 133 s"} <= texts


def test_random_faults_follow_the_seed(run):
    first, again, other = (run("--mtbf=100", "--repair=10", f"--seed={seed}", "--json") for seed in (1, 1, 2))
    assert first == again != other
    assert json.loads(first)["interruptions"] > 0


def test_refused_input_names_the_line_and_exits_2(run):
    with pytest.raises(RefusedError, match="line 3: job 'b' can never run") as refusal:
        run(gpus=3)
    assert refusal.value.exit_code == 2


@pytest.mark.parametrize("flag", ["--policy=lifo", "--restart-cost=-1", "--restart-cost=nan", "--nodes=0"])
def test_a_bad_flag_is_named(run, flag):
    with pytest.raises(CommandError, match=flag.partition("=")[0]):
        run(flag)
