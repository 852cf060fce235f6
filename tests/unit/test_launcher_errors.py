"""Which errors that reach the event loop end the launcher."""

import json
from unittest import mock

import pytest

from airflow_fastpod.launcher.__main__ import _Channel
from airflow_fastpod.protocol import encode_frame


@pytest.mark.parametrize(("fail", "ends"), [(json.loads, False), (encode_frame, True)], ids=["a library's", "ours"])
def test_only_an_error_in_our_own_code_ends_it(fail, ends):
    channel = _Channel()
    channel._reporter = mock.Mock()
    with pytest.raises(TypeError) as raised:
        fail(object())
    channel.on_unexpected_error(None, {"message": "Fatal error on SSL protocol", "exception": raised.value})
    assert (channel.stopping.is_set(), channel._reporter.warn.call_count) == (ends, 1)
