import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_fastpod.redaction import explain, redact, redact_lines, safe_traceback

TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjM0In0.c2lnbmF0dXJl"
PIECES = ["hunter2", "hun", "ter2", TOKEN, "\x1b[31m", "\x1b", "\0", "\r\n", "\u2028", "\ud800", " ", "x" * 990]
texts = st.lists(st.sampled_from(PIECES) | st.text(st.characters(), max_size=5), max_size=12).map("".join)


def pod_with(*values):
    return {"spec": {"containers": [{"env": [{"name": "A", "value": value} for value in values]}]}}


@given(texts)
def test_any_text_becomes_one_short_line_without_secrets(text):
    line = redact(text, pod_with("hunter2"))
    assert len(line) <= 2000
    assert not {unicodedata.category(character) for character in line} & {"Cc", "Cs", "Zl", "Zp"}
    assert "hunter2" not in line
    assert "eyJ" not in line
    assert redact(line, pod_with("hunter2")) == line


@given(texts)
def test_output_keeps_line_feeds_but_no_other_control_character(text):
    output = redact_lines(text, pod_with("hunter2"), 500)
    assert len(output) <= 500
    assert not {unicodedata.category(character) for character in output.replace("\n", "")} & {"Cc", "Cs", "Zl", "Zp"}
    assert "hunter2" not in output
    assert redact_lines(output, pod_with("hunter2"), 500) == output


@pytest.mark.parametrize(
    ("text", "env", "expected"),
    [
        ("\x1b[31mred\x1b[0m\0\ud800 zoë 日本\r\nINFO forged", [], "red zoë 日本 INFO forged"),
        ('1 pod, value "1", then two\\nlines', ["1", "two\nlines"], '1 pod, value "***", then ***'),
        ("hun\x1b[1mter2", ["hunter2"], "***"),
        (f"bad token {TOKEN}", ["OiIx"], "bad token ***"),
        (f"in pw:{TOKEN}:hunter2", [f"pw:{TOKEN}:hunter2"], "in ***"),
        ('{"value":"a\\u0026b\\"é"}', ['a&b"é'], '{"value":"***"}'),
        ("cannot reach postgresql://airflow:p@ss@db:5432/x", [], "cannot reach postgresql://***@db:5432/x"),
        ("https://host:6443/api as a@b", [], "https://host:6443/api as a@b"),
        ("header b'Bearer 0123456789abcdef0123\\n'", [], "header b'Bearer ***\\n'"),
    ],
)
def test_what_is_hidden_and_what_stays(text, env, expected):
    assert redact(text, pod_with(*env)) == expected


def test_a_secret_across_the_length_limit_is_hidden_whole():
    pod = pod_with("SECRET-" * 3)
    for padding in range(1975, 2001):
        assert "S" not in redact("x" * padding + "SECRET-" * 3 + "y" * 50, pod)
        assert "-" not in redact_lines("y" * 50 + "SECRET-" * 3 + "x" * padding, pod)


@pytest.mark.parametrize("piece", ["a", "eyJ", "\x1b[", "\x1b[0;", "://a:", "://", "Bearer ", "\0", "a\n"])
def test_huge_text_is_cut(piece):
    """A pattern that backtracks would not finish on these."""
    assert len(redact(piece * 200_000, pod_with(piece * 100_000))) <= 2000


def test_output_keeps_its_end_and_its_indentation_and_hides_part_of_a_key():
    output = "key-line-2\nkey-line-3\r\nTraceback:\n  File x\nValueError\n"
    pod = pod_with("key-line-1\nkey-line-2\nkey-line-3")
    assert redact_lines(output, pod, 100) == "***\n***\nTraceback:\n  File x\nValueError"
    assert redact_lines(output, pod, 13) == "...ValueError"


def test_an_exception_whose_message_raises_is_named():
    class OddError(Exception):
        def __str__(self):
            raise RuntimeError

    assert explain(OddError()) == "OddError"


def test_a_traceback_has_frames_and_causes_but_no_values():
    def parse():
        try:
            json.loads("hunter2")
        except ValueError as error:
            raise KeyError("hunter2") from error

    with pytest.raises(KeyError) as caught:
        parse()
    text = safe_traceback(caught.value)
    assert text.startswith("KeyError")
    assert f'File "{__file__}", line {parse.__code__.co_firstlineno + 4}, in parse' in text
    assert "Caused by JSONDecodeError" in text
    assert "hunter2" not in text
