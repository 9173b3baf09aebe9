from pathlib import Path


def test_the_gpu_checks_pass_in_their_small_form(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    status = gpu.main(["--small"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert all(f" {part}: " in report for part in gpu.PARTS)
