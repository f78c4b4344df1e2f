import json
import math

import pytest

from scheduler.simulation import (
    Fault,
    InputError,
    read_faults,
    read_speeds,
    read_trace,
    tables,
    uniform_nodes,
)

HEADER = "job,submit_s,gpus,duration_s\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "input.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,0,2,10.5\nb,7,1,20\n",
        "\ufeffJob, Submit_s ,GPUs,duration_s\r\na,0,2.0,10.5\r\n,,,\r\n\r\nb, 7,1,2e1",
        "Last week\n\ngpus;job;duration_s;submit_s;note\n2;a;10,5;0;x\n1;b;20;7;\n",
        'job\tsubmit_s\tgpus\tduration_s\r"a"\t0\t2\t10.5\rb\t7\t1\t20\r',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, text):
    jobs = read_trace(saved(text))
    assert [(each.view.submitted_at, each.view.roles[0].count, each.duration) for each in jobs] == [
        (0, 2, 10.5),
        (7, 1, 20),
    ]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "is empty"),
        (HEADER, "no jobs"),
        ("job,submit_s,gpus\na,0,1\n", "line 1: the header lacks duration_s"),
        (HEADER + "a,0,1,5\n\nb,0,two,5\n", "line 4: gpus is 'two'"),
        (HEADER + "a,0,1.5,5\n", "line 2: gpus is 1.5; it must be a whole number"),
        (HEADER + "a,0,1,-5\n", "line 2: duration_s is -5"),
        (HEADER + "a,nan,1,5\n", "line 2: submit_s is 'nan'"),
        (HEADER + "a,0,1,5\nTotal,0,1,5\n", "line 3: this looks like a row of totals"),
        (HEADER + "a,0,1\n", "line 2: duration_s is empty"),
        (HEADER + "a,0,1,1,200\n", "line 2: there are 5 cells"),
        (HEADER + 'a,0,1,"5\n', "line 2: unexpected end"),
        ("job;submit_s;gpus;duration_s\na;0;1;1.200\n", "line 2: .* could be thousands"),
        (
            "job,submit_s,gpus,duration_s,min_gpus\na,0,2,5,3\n",
            "line 2: min_gpus is 3; it must be from 1 to 2",
        ),
        ("job,submit_s,gpus,duration_s,profile\na,0,2,5,bert\n", "line 2: profile 'bert' is not in"),
        (HEADER.encode() + b"caf\xe9,0,1,5\n", "line 2: this is not UTF-8"),
    ],
)
def test_a_malformed_trace_is_refused_with_its_line(saved, text, error):
    with pytest.raises(InputError, match=error):
        read_trace(saved(text), speeds={})


def test_a_trace_past_the_limit_is_refused(saved):
    with pytest.raises(InputError, match="limit of 500,000 lines"):
        read_trace(saved(HEADER + "a,0,1,5\n" * tables.MOST_ROWS))


def test_a_speed_table_may_not_contradict_itself(saved):
    table = "profile,gpus,nodes,speed\nbert,2,1,1.9\nbert,2,2,1.5\n"
    assert read_speeds(saved(table))["bert"].at(2, nodes=2) == 1.5
    with pytest.raises(InputError, match="line 4: profile 'bert' already has"):
        read_speeds(saved(table + "bert,2,2,1.6\n"))


def test_recorded_faults_are_mapped_onto_nodes(saved):
    events = [("b", 1, "start"), ("b", 1.5, "end"), ("a", 2, "start"), ("c", 0, "start")]
    records = [{"node_id": at, "event_time": day, "event_type": f"fault_{kind}"} for at, day, kind in events]
    faults = read_faults(saved(json.dumps(records)), uniform_nodes(2, 1))
    assert faults == (Fault(1, 86_400, 129_600), Fault(0, 172_800, math.inf))
    with pytest.raises(InputError, match="event 5: it needs a node_id"):
        read_faults(saved(json.dumps([*records, {}])), uniform_nodes(2, 1))
