"""Runs commands as a user does."""

import json
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def run(*command, environment=None, seconds=400):
    command = [BIN / command[0], *map(str, command[1:])]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds, check=False)


def findings(result, level):
    """Each finding of that level in a command's JSON, as one line."""
    found = json.loads(result.stdout)["findings"]
    return [f"{item['subject']}: {item['message']} {item['mend']}" for item in found if item["level"] == level]


def assert_lines(lines, *expected):
    """Each line holds the words that are expected of it, and there is no other."""
    assert len(lines) == len(expected), lines
    for line, words in zip(lines, expected, strict=True):
        assert words in line
