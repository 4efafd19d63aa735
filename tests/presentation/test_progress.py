import io
import sys

import pytest

from ratefit import progress

Terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})
KernelStream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})
HostedKernelStream = type("HostedKernelStream", (KernelStream,), {})


@pytest.mark.parametrize(
    ("stream_type", "delay", "is_shown"),
    [
        (Terminal, -1, True),
        (KernelStream, -1, True),
        (HostedKernelStream, -1, True),
        (io.StringIO, -1, False),
        (Terminal, float("inf"), False),
    ],
)
def test_a_bar_needs_a_slow_loop_and_an_interactive_stream(monkeypatch, stream_type, delay, is_shown):
    monkeypatch.setattr(progress, "QUIET_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    assert list(progress.track_progress(range(5), "Sampling", 5)) == [0, 1, 2, 3, 4]
    assert "Sampling" in stream.getvalue() if is_shown else stream.getvalue() == ""


def test_a_process_without_stderr_still_yields_every_item(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    monkeypatch.setattr(sys, "stderr", None)
    assert list(progress.track_progress(range(3), "Sampling")) == [0, 1, 2]
