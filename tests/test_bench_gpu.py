import json

import pytest

from bench import gpu


def test_a_stage_that_fails_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    code = {"fails": "raise SystemExit('broken')", "hangs": "import time; time.sleep(600)", "passes": "print('fine')"}
    monkeypatch.setattr(
        gpu, "stages", lambda *_: {name: (1 if name == "hangs" else 60, ["-c", text]) for name, text in code.items()}
    )
    monkeypatch.setattr("sys.argv", ["gpu", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    stages = json.loads((tmp_path / "stages.json").read_text())["stages"].values()
    assert [(stage["outcome"], stage["output"]) for stage in stages] == [
        ("failed", ["broken"]),
        ("out of time", []),
        ("passed", ["fine"]),
    ]
