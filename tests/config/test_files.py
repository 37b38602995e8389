"""Config files as people type and save them, and those that must be refused."""

import json
import time

import pytest

import tfrl
from tfrl.config import files

TEXT = "# réglages\nlr: 1e-3  # small\ntotal_steps: 100_000\nmodel:\n  fcnet_hiddens: [64, 32]\ngrad_clip: None\n"
FIELDS = {"lr": 0.001, "total_steps": 100_000, "model": {"fcnet_hiddens": [64, 32]}, "grad_clip": None}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read(path)

    return read


def test_json_may_be_indented_with_tabs(read):
    assert read(json.dumps(FIELDS | {"log_dir": "a\tb"}, indent="\t")) == FIELDS | {"log_dir": "a\tb"}
    with pytest.raises(tfrl.ConfigError, match="'lr' is set again on line 3"):
        read('{\n\t"lr": 1,\n\t"lr": 2\n}')


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"---\n{TEXT.rstrip()}",
        '{"lr":1e-3,"total_steps":100000,"model":{"fcnet_hiddens":[64,32]},"grad_clip":null}',
    ],
    ids=["plain", "bom", "utf-16-crlf", "cr", "bom-crlf", "document-marker", "json"],
)
def test_the_same_file_saved_another_way_reads_the_same(read, content):
    assert read(content) == FIELDS


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E5", 100_000.0),
        ("-.5", -0.5),
        ("1_000.5", 1000.5),
        ("010", 10),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("0,99", "0,99"),
        ("TRUE", True),
    ],
)
def test_values_are_read_as_python_would_read_them(text, value):
    parsed = files.parse(text, "it")
    assert (parsed, type(parsed)) == (value, type(value))


def test_a_file_of_comments_sets_nothing(read):
    assert read("# lr: 1\n") == {}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("lr: 1\nseed: 0\nlr: 2\n", "'lr' is set again on line 3"),
        ("model:\n\tuse_lstm: true\n", r"character '\\t' .* line 2"),
        ("```yaml\nlr: 1\n```\n", "line 1.*```yaml"),
        ('{\n// mine\n"lr": 1,\n"gamma": 1\n}', "line 3"),
        ("seed: 0\nlr:\u00a01\ngamma: 1\n", r"line 2.*lr:\\xa01"),
        ("seed: 0\nlr: [[0, 1], [5, 2]\ngamma: 1\n", "line 2"),
        ("lr=1\n", "`field: value` lines"),
        ("- lr\n", "`field: value` lines"),
        ("[a, b]: 1\n", "not a name"),
        ("lr: !!bool maybe\n", "not valid YAML"),
        ("lr: !!python/object/apply:builtins.abs [-1]\n", "not valid YAML"),
        ("# réglages\n".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(tfrl.ConfigError, match=cause) as refusal:
        read(content)
    assert "\n" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tfrl.ConfigError, match="absent.yaml: No such file"):
        files.read(tmp_path / "absent.yaml")


DOUBLING = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}1]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("#" * (files.MAX_BYTES + 1), "size limit"),
        ("a: " + "[" * 100_000, "nested more than 20"),
        ("a: [" + "1," * 100_000 + "]", "over 20,000 values"),
        (DOUBLING, "over 20,000 values"),
        ("a: &a [*a]\n", "nested more than 20"),
    ],
    ids=["size", "nesting", "values", "aliases", "cycle"],
)
def test_a_file_past_a_limit_is_refused_quickly(read, content, limit):
    start = time.thread_time()
    with pytest.raises(tfrl.ConfigError, match=limit):
        read(content)
    assert time.thread_time() - start < 3
