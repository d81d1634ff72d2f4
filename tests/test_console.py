import re
from types import SimpleNamespace

from vqtrain import console


def test_the_eta_of_a_resumed_run_does_not_leap_in_a_slow_stretch(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    with console.progress("transformer", total=1200, done=1000) as show:
        for clock.now, step in [(90, 1090), (200, 1100)]:
            show(step)
    assert re.findall(r"ETA (\S+)", capsys.readouterr().out) == ["0:01:50", "0:03:20"]
