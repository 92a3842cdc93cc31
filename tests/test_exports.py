"""Exports of auxiliary models, against transformers; and pushes, to a stand-in for the Hub on loopback."""

import functools
import json
import shutil
import threading
from http.server import ThreadingHTTPServer

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_rl.storage import hub as pushing
from tests import disturb, families, oracle, tiny
from tests.launcher import command, train, wait_until
from tests.test_classifier import changed
from tests.test_families import Hub, use_hub
from tests.test_layouts import PP2, TP2, weights
from tests.test_mistakes import assert_refused, refused
from tests.test_own_algorithm import NAME, VALUES

VALUE_MODEL = "--rl-algorithm", NAME, "--rl-value-model-lr 0.01"


def export(run, step, model="value_model"):
    return run.folder / f"hf_{model}" / f"iter_{step:07d}"


def assert_same_folders(first, second):
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    rest = [{p.name: p.read_bytes() for p in each.iterdir() if "safetensors" not in p.name} for each in (first, second)]
    assert rest[0] == rest[1]


@torch.no_grad()
def value_loss(scores_of, step):
    """The example's loss on that step's rollouts, from each token's score."""
    errors = []
    for r in tiny.awkward_rollouts(step - 1):
        prompt, response = r["prompt_tokens"], r["response_tokens"]
        kept = torch.tensor(r.get("loss_mask") or [1] * len(response)).bool()
        if r["reward"] is not None and kept.any():
            scores = scores_of(torch.tensor([prompt + response]))[0, len(prompt) - 1 : -1, 0]
            errors.append((scores[kept] - r["reward"]).square().mean().item())
    return pytest.approx(sum(errors) / len(errors), rel=1e-4)


def in_transformers(folder):
    model, report = transformers.AutoModelForTokenClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == [type(model).__name__]
    return lambda tokens: model(tokens).logits


@pytest.fixture(scope="module")
def common(model, recorded):
    return "--hf-model", model, "--rl-replay-rollouts", recorded, "--lr 1e-3 --seq-length 48"


@pytest.fixture(scope="module")
def tied(tmp_path_factory, common):
    flags = *VALUE_MODEL, "--train-iters 3 --rl-export-hf-interval 1 --rl-keep-exports 2"
    return train(tmp_path_factory.mktemp("tied") / "run", *common, *flags, PP2, ranks=2)


def test_transformers_gives_the_scores_that_the_run_computed(tied):
    assert tied.steps[2]["value_model/loss"] == value_loss(in_transformers(export(tied, 2)), 3)
    assert tied.steps[2]["value_model/loss"] != value_loss(in_transformers(export(tied, 3)), 3)
    for root in ("hf", "hf_value_model"):
        assert sorted(path.name for path in (tied.folder / root).iterdir()) == ["iter_0000002", "iter_0000003"]
    tokens, folder = torch.tensor([[5, 6, 7]]), export(tied, 3)
    whole = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(whole(tokens).logits, in_transformers(folder)(tokens)[:, -1])


def test_the_command_writes_the_same_from_a_checkpoint(tmp_path, tied, model):
    assert_same_folders(command(tmp_path / "a", "export", tied.folder / VALUES, tmp_path / "a").folder, export(tied, 3))
    moved = shutil.copytree(tied.folder / VALUES, tmp_path / "moved")
    assert_refused(command(tmp_path / "b", "export", moved, tmp_path / "b", check=False), "outside its run")
    assert_same_folders(
        command(tmp_path / "b", "export", moved, tmp_path / "b", "--hf-model", model).folder, export(tied, 3)
    )


def test_another_architecture_beside_adapters_and_loaded_again(tmp_path, common, model):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "head_dim": 8, "tie_word_embeddings": False}
    other = tiny.make_model(tmp_path / "other", "qwen3", seed=2, **sizes)
    (other / "chat_template.jinja").write_text("another")
    flags = *common, *VALUE_MODEL, "--train-iters 2 --rl-export-hf-interval 1 --rl-lora-rank 2"
    run = train(tmp_path / "run", *flags, "--rl-value-model", other, TP2, ranks=2)
    assert run.steps[1]["value_model/loss"] == value_loss(in_transformers(export(run, 1)), 2)
    assert (export(run, 2) / "chat_template.jinja").read_text() == tiny.TEMPLATE
    assert (run.folder / "hf" / "iter_0000002" / "adapter_config.json").exists()
    assert_same_folders(command(tmp_path / "a", "export", run.folder / VALUES, tmp_path / "a").folder, export(run, 2))
    wrong = command(tmp_path / "b", "export", run.folder / VALUES, tmp_path / "b", "--hf-model", model, check=False)
    assert_refused(wrong, "num_layers is 2")

    again = train(tmp_path / "again", *common, *VALUE_MODEL, "--train-iters 1 --rl-value-model", export(run, 2))
    assert again.steps[0]["value_model/loss"] == value_loss(in_transformers(export(run, 2)), 1)


def test_oreal_takes_an_export_with_its_head(out, tied, common):
    flags = "--rl-algorithm oreal --train-iters 1 --rl-reward-model-lr 0 --rl-reward-model", export(tied, 3)
    assert_same_folders(export(train(out, *common, *flags, PP2, ranks=2), 1, "reward_model"), export(tied, 3))


def test_a_head_is_never_left_out(out, tmp_path, tied, common):
    scored, flags = tmp_path / "scored", (*common, "--train-iters 1")
    shutil.copytree(export(tied, 3), scored)
    refused(out, *flags, "--rl-algorithm prime --rl-reward-model", scored, words=["has a score head"])
    refused(out, *flags, "--rl-reference-model", scored, words=["has a score head"])
    whole = tmp_path / "whole"
    transformers.AutoModelForTokenClassification.from_pretrained(scored).save_pretrained(whole)
    changes = {
        "without score.weight": lambda tensors: tensors.pop("score.weight"),
        "has 2 labels": lambda tensors: tensors.update({"score.weight": torch.ones(2, 32)}),
        "has a bias": lambda tensors: tensors.update({"score.bias": torch.ones(1)}),
    }
    for number, (words, change) in enumerate(changes.items()):
        broken = changed(whole, tmp_path / str(number), change)
        refused(out, *flags, *VALUE_MODEL, "--rl-value-model", broken, words=[words])


def test_a_family_without_a_classifier_in_transformers(out, recorded):
    flags = "--hf-model", families.folder_of("glm4_moe"), "--rl-replay-rollouts", recorded, "--lr 1e-3 --seq-length 48"
    run = train(out, *flags, *VALUE_MODEL, "--train-iters 2 --rl-export-hf-interval 1")
    trunk = transformers.AutoModel.from_pretrained(export(run, 1))
    head = load_file(export(run, 1) / "model.safetensors")["score.weight"]
    assert run.steps[1]["value_model/loss"] == value_loss(lambda tokens: trunk(tokens).last_hidden_state @ head.T, 2)


def test_primes_is_a_language_model_and_a_killed_runs_export_is_set_aside(out, tmp_path, common, model):
    flags = *common, "--rl-algorithm prime --rl-reward-model-lr 1e-2 --train-iters 2 --rl-export-hf-interval 1"
    train(out, *flags, before=disturb.at("end of a step", 2), check=False)
    run = train(out, *flags, "--rl-export-hf-interval 2")
    assert len(list(out.glob("superseded/*/hf_reward_model/iter_0000001"))) == 1
    folder = export(run, 2, "reward_model")
    assert list(folder.parent.iterdir()) == [folder]
    assert_same_folders(
        command(tmp_path / "a", "export", out / "checkpoints/reward_model", tmp_path / "a").folder, folder
    )
    assert not torch.equal(oracle.load(folder).lm_head.weight, oracle.load(model).lm_head.weight)


class SlowHub(Hub):
    """Keeps each commit. It may be down, or hold its first upload back until the run has got somewhere."""

    def do_GET(self):
        if self.headers["Authorization"] != "Bearer test-token":
            return self.answer(401)
        if "/auth-check/write" not in self.path:
            return super().do_GET()
        self.answer(403 if self.server.is_read_only else 200)

    def do_POST(self):
        if self.server.is_down:
            self.rfile.read(int(self.headers["Content-Length"]))
            return self.answer(503)
        if "/preupload/" in self.path:
            wait_until(self.server.may_go_on)
        super().do_POST()
        if "/commit/" in self.path:
            self.server.commits.append(self.server.files)

    def answer(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as server:
        server.commits, server.is_down, server.is_read_only, server.may_go_on = [], False, False, lambda: True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.use = lambda token="test-token": functools.partial(use_stand_in, server.server_port, token)
        yield server
        server.shutdown()


def use_stand_in(port, token):
    from huggingface_hub import constants

    use_hub(port, token)
    constants.HF_HUB_OFFLINE, constants.HF_TOKEN_PATH = False, "no-token-file"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_export_is_pushed_while_training_goes_on_and_before_it_is_pruned(out, common, hub):
    hub.may_go_on = lambda: (out / "hf" / "iter_0000003").exists()
    flags = *common, "--train-iters 3 --rl-export-hf-interval 1 --rl-keep-exports 2 --rl-push-to-hub me/policy"
    run = train(out, *flags, ranks=2, before=hub.use())
    assert "private" in json.dumps(hub.created) and not run.err
    assert hub.commits[1:] == [contents(folder) for folder in sorted((out / "hf").iterdir())]
    assert hub.commits[0].keys() == hub.commits[1].keys() and hub.commits[0] != hub.commits[1]


def test_an_outage_warns_and_the_same_command_makes_up_for_it(out, common, hub):
    hub.is_down, flags = True, (*common, "--train-iters 1 --rl-push-to-hub me/policy")
    run = train(out, *flags, before=hub.use())
    assert all(words in run.err for words in ("cannot tell whether", "hf upload me/policy", "has not reached"))
    hub.is_down = False
    for _ in range(2):
        assert not train(out, *flags, before=hub.use()).err
        assert hub.commits == [contents(out / "hf" / "iter_0000001")]


def stop_waiting_soon():
    pushing._SECONDS_AFTER_A_SIGNAL = 0.1


def test_a_signal_does_not_wait_for_a_slow_hub(out, common, hub):
    has_ended = threading.Event()
    hub.may_go_on = has_ended.is_set
    hub.handle_error = lambda *unused: None  # nobody is left to read the answer
    flags = *common, "--train-iters 3 --rl-export-hf-interval 1 --rl-keep-exports 1 --rl-push-to-hub me/policy"
    signal = disturb.at("end of a step", 2, disturb.terminate)
    run = train(out, *flags, before=disturb.together(hub.use(), stop_waiting_soon, signal))
    has_ended.set()
    assert "continues from step 2" in run.out and "has not reached" in run.err and len(list(out.glob("hf/iter_*"))) == 2


def test_a_silent_hub_is_given_up(tmp_path, monkeypatch):
    (folder := tmp_path / "hf" / "iter_0000001").mkdir(parents=True)
    has_ended, warnings = threading.Event(), []
    monkeypatch.setattr(pushing, "push", lambda *unused: has_ended.wait())
    monkeypatch.setattr(pushing, "_SECONDS_FOR_A_PUSH", 0.01)
    pushing.Pushes("me/policy", tmp_path, warnings.append, lambda: None, lambda: False).finish()
    has_ended.set()
    assert ["not done within" in line for line in warnings] == [True, True, False] and str(folder) in warnings[2]


def test_a_push_that_arrives_after_a_later_one_is_repaired(tmp_path, monkeypatch):
    first, second = (tmp_path / "hf" / f"iter_000000{step}" for step in (1, 2))
    recovers, arrived = threading.Event(), []

    def push(folder, *unused):
        if folder == first:
            monkeypatch.setattr(pushing, "_SECONDS_FOR_A_PUSH", 60)
            recovers.wait()
        arrived.append(folder)

    monkeypatch.setattr(pushing, "push", push)
    monkeypatch.setattr(pushing, "_SECONDS_FOR_A_PUSH", 0.01)
    first.mkdir(parents=True)
    pushes = pushing.Pushes("me/policy", tmp_path, lambda warning: None, lambda: None, lambda: False)
    second.mkdir()
    pushes.add(second)
    wait_until(lambda: arrived == [second])
    recovers.set()
    wait_until(lambda: len(arrived) == 3)
    pushes.finish()
    assert arrived == [second, first, second]


def test_mistakes_are_found_at_the_start(out, common, hub):
    flags = *common, "--train-iters 1 --rl-push-to-hub"
    refused(out, *flags, "me/policy", words=["no token"], before=hub.use(""))
    refused(out, *flags, "me/policy", words=["answered 401"], before=hub.use("wrong"))
    refused(out, *flags, "me/my/policy", words=["owner/name"], before=hub.use())
    refused(out, *flags, "me/policy --rl-export-hf-interval 0", words=["nothing to push"], before=hub.use())
    train(out, *flags, "me/policy --rl-dry-run 1", before=hub.use())
    assert not hasattr(hub, "created")
    hub.is_read_only = True
    refused(out, *flags, "me/policy", words=["answered 403"], before=hub.use())
