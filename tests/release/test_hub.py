"""The real Hub client against a stand-in on loopback."""

import base64
import hashlib
import json
import random
import re
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hub_stand_in import READ_TOKEN, TOKEN, Repo, StandInHub
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils import _http
from tiny import mean_score, texts_of, trlwm

from trl_watermark import Detector, WatermarkError
from trl_watermark.release import hub as hub_module
from trl_watermark.release.publish import Destination


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = StandInHub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", (0, 0))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def release(run, base_model):
    small = ("--other-model", base_model, "--texts", 16, "--tokens", 64)
    return lambda *flags: trlwm("release", run, "--repo", "owner/model", *small, *flags)


def published(hub, name):
    return set(hub.repos[name].files) - {".gitattributes"} if name in hub.repos else set()


def assert_nothing_secret(content, detector, tmp_path):
    key, row = detector.key.secret, detector.state["matrix"][0, :8]
    secrets = [key, key.hex(), key.hex().upper(), str(int.from_bytes(key)), base64.b32encode(key)[:40]]
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        secrets += [encode(key[shift:])[:36] for shift in range(3)]
    secrets += [row.to(kind).view(torch.uint8).numpy().tobytes() for kind in (torch.float, torch.half, torch.bfloat16)]
    secrets += [repr(row[0].item()), TOKEN, str(tmp_path.parent), str(Path.cwd())]
    assert len(content) > 500_000
    assert not [secret for secret in secrets if (secret.encode() if isinstance(secret, str) else secret) in content]


def everything_sent(hub):
    return b"".join([*hub.bodies, *(data for repo in hub.repos.values() for data in repo.files.values())])


def test_push_then_download_generate_and_detect(hub, release, detector, tmp_path):
    assert release("--detector-repo", "owner/detector") == 0
    assert [(repo.private, repo.commits) for repo in hub.repos.values()] == [(True, 1), (False, 1)]
    assert len(hub.parts) > len(hub.large_files) > 0
    assert_nothing_secret(b"".join(hub.repos["owner/model"].files.values()), detector, tmp_path)

    assert mean_score(Detector.from_pretrained("owner/detector"), texts_of("owner/model")) > 3
    assert trlwm("detect", "owner/detector", "--text", "we") == 0
    assert trlwm("verify", "owner/model", "--detector", "owner/detector") == 0


def test_by_default_no_secret_leaves_the_machine(hub, release, detector, tmp_path):
    assert release() == 0
    assert list(hub.repos) == ["owner/model"]
    assert_nothing_secret(everything_sent(hub), detector, tmp_path)


@pytest.mark.parametrize("strategy", [None, "end", "all_checkpoints"])
def test_the_trainer_pushes_only_a_release(hub, trainer_for, tmp_path, strategy, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    pushing = {"push_to_hub": True, "hub_strategy": strategy} if strategy else {}
    trainer = trainer_for(hub_model_id="owner/model", hub_token=TOKEN, save_strategy="steps", save_steps=1, **pushing)
    trainer.train()
    assert bool(published(hub, "owner/model")) == (strategy not in (None, "end"))
    trainer.save_model()
    trainer.push_to_hub(tags=["as scripts pass to Trainer"], finetuned_from="base", license=None)
    assert hub.repos["owner/model"].commits == 1
    assert {Path(name).suffix for name in published(hub, "owner/model")} <= {
        ".json",
        ".md",
        ".png",
        ".jinja",
        ".safetensors",
    }
    assert not any("adapter" in name or "checkpoint" in name for name in published(hub, "owner/model"))
    assert_nothing_secret(everything_sent(hub), trainer.detector, tmp_path)
    assert trlwm("verify", "owner/model", "--detector", tmp_path / "out-detector") == 0


def test_a_public_repository_gets_the_detector_only_on_request(hub, release, capsys):
    hub.repos["owner/open"] = Repo(private=False)
    assert release("--detector-repo", "owner/open") == 1
    assert "is public" in capsys.readouterr().err
    assert release("--detector-repo", "owner/model", "--publish-detector") == 1
    assert not published(hub, "owner/open") and not published(hub, "owner/model")
    assert release("--detector-repo", "owner/open", "--publish-detector") == 0
    assert json.loads(hub.repos["owner/model"].files["detector_card.json"])["detector"]["public_repo"] == "owner/open"


def test_nothing_on_the_hub_is_replaced_unasked_and_a_key_never(hub, release, capsys):
    hub.repos["owner/model"] = Repo(False, {"adapter_config.json": b"{}", "notes.md": b"mine"})
    hub.repos["owner/detector"] = Repo(True, {"key.json": b"another"})
    assert release() == 1
    assert "--overwrite" in capsys.readouterr().err
    assert release("--overwrite", "--detector-repo", "owner/detector") == 1
    assert release("--overwrite") == 0
    assert published(hub, "owner/model") & {"adapter_config.json", "notes.md"} == {"notes.md"}
    assert hub.repos["owner/detector"].files == {"key.json": b"another"}


@pytest.mark.parametrize(
    ("token", "fault", "message"),
    [
        ("", None, "aren't logged in"),
        ("hf_expired", None, "didn't accept your token"),
        (READ_TOKEN, None, "may not write"),
        (TOKEN, ("/model/commit/", 403), "may not write"),
        (TOKEN, ("/model/preupload/", 429), "limiting your requests"),
        (TOKEN, ("/storage/", "cut"), "request failed"),
        (TOKEN, ("/model/commit/", "cut"), "request failed"),
    ],
)
def test_a_failed_push_is_all_or_nothing_and_can_be_repeated(hub, release, monkeypatch, capsys, token, fault, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.fault = fault
    assert release("--detector-repo", "owner/detector") == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not published(hub, "owner/model")

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.fault = None
    assert release("--detector-repo", "owner/detector") == 0
    assert hub.repos["owner/model"].commits == 1
    assert trlwm("verify", "owner/model", "--detector", "owner/detector") == 0


@pytest.fixture
def commit(hub, tmp_path):
    files = {name: tmp_path / name for name in ("model.safetensors", "config.json")}
    for path in files.values():
        path.write_bytes(random.Random(0).randbytes(300_000))
    hub.repos["owner/model"] = Repo(False, {"old.bin": b"stale", ".gitignore": b"*.json"})
    return lambda: hub_module.Hub(TOKEN).commit("owner/model", files, "Release")


@pytest.mark.parametrize("fault", [500, 503, "cut", "cut after acting"])
def test_a_commit_that_fails_in_passing_is_made_once_and_whole(hub, commit, fault):
    hub.fault, hub.faults_left = ("/commit/", fault), 1
    commit()
    assert hub.faults_left == 0 and hub.repos["owner/model"].commits == 1
    assert published(hub, "owner/model") == {"model.safetensors", "config.json", ".gitignore"}


@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {"RateLimit": '"api";r=0;t=240'}, [241]),
        (503, {"RateLimit": '"api";r=9;t=240', "Retry-After": "45"}, [45]),
        (429, {"Retry-After": "3600"}, []),
    ],
)
def test_a_commit_waits_as_long_as_the_hub_asks_within_reason(hub, commit, monkeypatch, status, headers, waits):
    slept = []
    monkeypatch.setattr(hub_module, "time", SimpleNamespace(sleep=slept.append))
    hub.fault, hub.fault_headers, hub.faults_left = ("/commit/", status), headers, 1
    with nullcontext() if waits else pytest.raises(WatermarkError, match="limiting your requests"):
        commit()
    assert slept == waits and hub.repos["owner/model"].commits == len(waits)


@pytest.mark.parametrize("names", [{"repo": "model"}, {"repo": "owner/model", "detector_repo": "model"}])
def test_a_repository_is_named_with_its_owner(names):
    with pytest.raises(WatermarkError, match="OWNER/model"):
        Destination(**names)


def test_a_refused_commit_is_not_repeated(hub, commit):
    hub.fault, hub.faults_left = ("/commit/", 403), 1
    with pytest.raises(WatermarkError, match="may not write"):
        commit()


def test_weights_go_through_xet_and_again_after_its_failure(hub, commit, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    settings = {"CACHE": tmp_path / "xet", "TELEMETRY_ENABLED": "false", "CLIENT_RETRY_MAX_ATTEMPTS": 0}
    for name, value in settings.items():
        monkeypatch.setenv(f"HF_XET_{name}", str(value))
    hub.fault, hub.faults_left = ("/xet/v1/xorbs", 503), 1
    commit()
    weights = (tmp_path / "model.safetensors").read_bytes()
    assert hub.faults_left == 0 and not hub.parts
    assert weights[:1000] in dict(hub.xet_uploads)["xorbs"]  # Random bytes aren't compressed.
    assert hub.repos["owner/model"].files["model.safetensors"] == f"xet:{hashlib.sha256(weights).hexdigest()}".encode()

    by_sha256, hub.large_mode = hub.repos["owner/model"].files["model.safetensors"], "xet"
    commit()
    assert re.fullmatch(b"xet:[0-9a-f]{64}", stored := hub.repos["owner/model"].files["model.safetensors"])
    assert stored != by_sha256


def test_a_repository_keeps_its_readme_and_gets_the_starting_models_licence(hub, run, base_model, tmp_path):
    starting = {"README.md": b"---\nlicense: llama3\n---\n", "LICENSE": b"Terms", "NOTICE.txt": b"Built with"}
    hub.repos["owner/start"] = Repo(False, starting | {"USE_POLICY.md": b"Be good", "secret.txt": b"no"})
    hub.repos["owner/model"] = Repo(False, {"README.md": b"# Ours\n\nWritten on the Hub."})
    copy = shutil.copytree(run, tmp_path / "run")
    for path in (*copy.glob("run.json"), *copy.glob("detector/origin.json")):
        path.write_text(path.read_text().replace(str(base_model), "owner/start"))
    for _ in range(2):  # The second time, it finds its own release there.
        assert trlwm("release", copy, "--repo", "owner/model", "--other-model", base_model) == 0
    files = hub.repos["owner/model"].files
    assert [files.get(name) for name in ("LICENSE", "NOTICE.txt", "USE_POLICY.md", "secret.txt")] == [
        b"Terms",
        b"Built with",
        b"Be good",
        None,
    ]
    card = ModelCard(files["README.md"].decode())
    assert card.data.license == "llama3" and "Written on the Hub." in card.text and "DETECTOR_CARD.md" in card.text
    assert hub.repos["owner/model"].commits == 1


def test_a_dry_run_lists_what_a_real_one_sends_and_sends_nothing(hub, release, capsys):
    assert release("--detector-repo", "owner/detector", "--dry-run") == 0
    listed = {tuple(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert not hub.bodies
    assert release("--detector-repo", "owner/detector") == 0
    access = {name: "private" if repo.private else "public" for name, repo in hub.repos.items()}
    assert listed == {(access[name], f"{name}/{file}") for name in hub.repos for file in published(hub, name)}


@pytest.mark.parametrize("flag", ["--model", "--reward-model", "--dataset"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(None, "nor on the Hub|doesn't exist"), ("gated", "gated.*sk for access"), ("cut", "can't be reached")],
)
def test_a_download_that_fails_gets_one_line(hub, recipe, tmp_path, capsys, monkeypatch, flag, fault, message):
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    hub.fault = fault and ("owner/wanted", fault)
    assert trlwm("align", "--recipe", recipe, flag, "owner/wanted", "--output", tmp_path / "run") == 1
    (error,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("Loading"))
    assert "owner/wanted" in error and re.search(message, error)
