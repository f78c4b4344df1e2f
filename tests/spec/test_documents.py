"""Files as people save them."""

import codecs
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jobs.spec.documents import MAX_DEPTH, read_documents
from jobs.spec.errors import SpecError
from muster.jobfile import MAX_BYTES
from tests.support.manifests import read, refusal

YAML = "# résumé\nname: café\nroles:\n  worker:\n    command: |\n      echo a\n      echo b\n"
DATA = {"name": "café", "roles": {"worker": {"command": "echo a\necho b\n"}}}
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "empty documents": lambda text: f"---\n# nothing\n---\n{text}\n...\n---\n".encode(),
}


@pytest.mark.parametrize("text", [YAML, json.dumps(DATA, indent=2, ensure_ascii=False)], ids=["yaml", "json"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(way, text):
    assert read_documents(SAVED_AS[way](text)) == [DATA]


def test_scalars_stay_as_typed():
    assert read_documents(b"[1.10, 010, no, 1e3, 0x1F, 1:30, 2026-01-01, ~, '~', !!str null]") == [
        ["1.10", "010", "no", "1e3", "0x1F", "1:30", "2026-01-01", None, "~", "null"]
    ]
    assert read_documents(b'{"a": 1.10}') == [{"a": "1.10"}]


def test_merge_keys_prefer_own_values_then_the_first_source():
    (document,) = read_documents(b"a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")
    assert list(document["c"].items()) == [("x", "3"), ("y", "1"), ("z", "2")]


@given(
    st.recursive(
        st.text(max_size=10),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=10), inner, max_size=3),
    )
)
def test_whatever_pyyaml_writes_is_read_back(value):
    assert read_documents(yaml.safe_dump({"value": value}).encode()) == [{"value": value}]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("name: a\nroles: {}\nname: b", "line 3: 'name' is given twice"),
        ('{\n\t"name": "a",\n\t"name": "b"\n}', "line 3: 'name' is given twice"),
        ("roles:\n\tworker: {}", "line 2: indent with spaces, not tabs"),
        ("roles:\n  worker:\n    replicas: 1\n  \tcommand: x", "line 4: indent with spaces, not tabs"),
        ("name: a\nqueue: {{ queue }}", "line 2: a template placeholder was left unfilled"),
        ("name: a\n{{- if .Values.x }}\nqueue: b", "line 2: a template placeholder was left unfilled"),
        ("name: a\n{% if x %}\nqueue: b", "line 2: a template placeholder was left unfilled"),
        ("roles:\n  w:\n    replicas: ${N}", "roles.w.replicas: line 3: a template placeholder"),
        (
            "roles:\n  w:\n    replicas: $WORKERS",
            "line 3: a template placeholder was left unfilled ($WORKERS)",
        ),
        (
            "roles:\n  w:\n    image: a/b:{{ tag }}",
            "line 3: a template placeholder was left unfilled ({{ tag }})",
        ),
        ("roles:\n  w:\n    image: <your image>", "line 3: a template placeholder"),
        ("roles:\n  w:\n    command: x --lr=${trialParameters.lr}", "line 3: a template placeholder"),
        ("```yaml\nname: a\n```", "line 1: a Markdown fence"),
        ("name:\xa0a\nqueue: b", "line 1: a no-break space"),
        ("roles:\n\xa0\xa0w: {}", "line 2: a no-break space"),
        ('// mine\n{\n"name": "a"}', "line 1: a comment starts with #"),
        ("a: &a [*a]", "line 1: *a names no complete anchor"),
        ("a: {<<: 3}", "<< can only merge mappings"),
        ("name: a\x01", "control characters"),
        ("# nothing", "it is empty"),
        ("just some words", "must be a mapping"),
    ],
)
def test_a_file_that_is_wrong_is_refused_with_the_place(text, problem):
    assert problem in refusal(text)


def test_a_script_keeps_its_own_dollars_and_braces():
    script = "echo ${HOME} {{.Id}} <input>"
    assert read({"roles": {"w": {"command": script}}}).spec.roles["w"].command == script


def laughs(leaf):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        pytest.param(b"#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB", id="size"),
        pytest.param(b"[" * 500_000, "deeper than 64", id="endless brackets"),
        pytest.param(b"a: " + b"[" * 500_000, "deeper than 64", id="endless yaml brackets"),
        pytest.param(b"[" * 100 + b"]" * 100, "deeper than 64", id="json depth"),
        pytest.param(
            ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(MAX_DEPTH))).encode(),
            "deeper than 64",
            id="depth by alias",
        ),
        pytest.param(laughs("x").encode(), "100,000 values", id="aliased values"),
        pytest.param(laughs("x" * 100_000).encode(), "4 MiB", id="aliased text"),
        pytest.param(b"[" + b"1," * 200_000 + b"1]", "100,000 values", id="json values"),
        pytest.param("name: café".encode("latin-1"), "save it as UTF-8", id="encoding"),
    ],
)
def test_limits(source, limit):
    with pytest.raises(SpecError, match=limit):
        read_documents(source)
