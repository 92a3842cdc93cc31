"""Each Hugging Face family in and out: equal logits after import, equal bits after export."""

import base64
import functools
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from tests import oracle, tiny
from tests.launcher import command, train
from tests.test_gradients import LLAMA3
from tests.test_layouts import EP2, OVERLAP, PP2, TP2, VIRTUAL
from tests.test_mistakes import assert_refused

FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 128, "head_dim": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", tiny.EXPERTS),
    "qwen3_moe sparse": ("qwen3_moe", tiny.EXPERTS | {"decoder_sparse_step": 2, "norm_topk_prob": False}),
}
UNCHANGED = "--train-iters 1 --lr 0 --grpo-kl-beta 0"


def stored(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_bit_equal(folder, source):
    actual, expected = stored(folder), stored(source)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(
            actual[name].view(torch.uint8), tensor.view(torch.uint8)
        )


def save_logits(tokens, path):
    """Has the trainer save the whole logits of one sequence, through Megatron's own output layer."""
    from megatron_rl.models.attention import BinParams
    from megatron_rl.packing.bins import Sharding, build_bin
    from megatron_rl.rollout import Rollout
    from megatron_rl.training.trainer import Trainer

    def on_train_start(trainer, context):
        bin = build_bin([[Rollout(tokens, [0])]], Sharding())
        params = BinParams(qkv_format="thd", max_seqlen_q=len(tokens), max_seqlen_kv=len(tokens), bin=bin)
        with torch.no_grad():
            torch.save(context.model[0](bin.tokens[None], bin.positions[None], None, packed_seq_params=params), path)

    Trainer.on_train_start = on_train_start


class InFloat64(TorchFunctionMode):
    """Transformers takes its norms, RoPE and softmax in float32, whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


@torch.no_grad()
def reference_logits(model, tokens):
    """Transformers' logits in float32, and in float64."""
    reference, tokens = oracle.load(model), torch.tensor([tokens])
    rounded = reference(tokens).logits
    reference.set_experts_implementation("eager")  # the grouped matmul has no float64
    with InFloat64():
        return rounded, reference.double()(tokens).logits


def import_and_compare_logits(out, model, files, *flags):
    """Rounding grows with the model and depends on the order of each sum, and so on the CPU. The bound is therefore
    what float32 costs transformers on this model and CPU, times the most that another order changes that: on SmolLM2,
    transformers' own error runs from 4.0e-6 (AVX2, eager attention) to 1.1e-5 (AVX-512, fused attention)."""
    tokens = list(range(3, 100, 2))
    watch = functools.partial(save_logits, tokens, out.with_suffix(".pt"))
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", files, UNCHANGED, *flags, before=watch)
    rounded, exact = reference_logits(model, tokens)
    actual = torch.load(out.with_suffix(".pt"))[..., : exact.shape[-1]]
    ours, theirs = ((logits - exact).abs().max() / exact.abs().max() for logits in (actual, rounded))
    print(f"largest error against float64, relative to the largest logit: ours {ours:.1e}, transformers' {theirs:.1e}")
    # A tiny model has about 64 roundings in a row, which add up to 8 at random. An error below that is luck.
    assert ours < 3 * max(theirs, 8 * torch.finfo(torch.float32).eps)
    return run


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export(out, tmp_path, recorded, family, tied):
    model_type, options = FAMILIES[family]
    model = tiny.make_model(tmp_path / "model", model_type, tie_word_embeddings=tied, shard_size="40KB", **options)
    import_and_compare_logits(out, model, recorded)
    assert_bit_equal(out / "hf" / "iter_0000001", model)
    command(tmp_path / "converted", "export", out, tmp_path / "converted")
    assert_bit_equal(tmp_path / "converted", model)


@pytest.mark.parametrize(
    ("family", "tied", "ranks", "layout"),
    [
        ("llama3", True, 4, f"{TP2} {VIRTUAL}"),
        ("mistral", False, 2, f"{TP2} --make-vocab-size-divisible-by 8"),
        ("qwen2", True, 4, "--tensor-model-parallel-size 4"),
        ("qwen3", False, 4, f"{PP2} {OVERLAP}"),
        ("qwen3_moe", False, 4, f"{EP2} {TP2}"),
        ("qwen3_moe sparse", True, 4, f"{EP2} {PP2}"),
    ],
)
def test_import_then_export_in_bf16_under_a_layout(out, tmp_path, recorded, family, tied, ranks, layout):
    model_type, options = FAMILIES[family]
    model = tiny.make_model(tmp_path / "model", model_type, dtype=torch.bfloat16, tie_word_embeddings=tied, **options)
    train(out, "--hf-model", model, "--rl-replay-rollouts", recorded, UNCHANGED, "--bf16", layout, ranks=ranks)
    command(tmp_path / "converted", "export", out / "checkpoints", tmp_path / "converted")
    for folder in (out / "hf" / "iter_0000001", tmp_path / "converted"):
        assert_bit_equal(folder, model)
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()) and loaded.dtype == torch.bfloat16


def test_smollm2(out, tmp_path, smollm):
    rollouts = [{"group": 0, "prompt_tokens": [1, 9], "response_tokens": [7 + r], "reward": r} for r in (0, 1)]
    import_and_compare_logits(out, tiny.SMOLLM, tiny.record(tmp_path / "files", rollouts), "--no-save-optim")
    live, original = stored(out / "hf" / "iter_0000001"), stored(smollm)
    assert live.keys() == original.keys() and all(torch.equal(live[name], original[name].float()) for name in live)
    command(tmp_path / "converted", "export --dtype bfloat16", out, tmp_path / "converted")
    assert_bit_equal(tmp_path / "converted", smollm)
    for large in (out, tmp_path / "converted"):
        shutil.rmtree(large)


def small_weight_files():
    from megatron_rl.models import export

    export._FILE_BYTES = 30000


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model, recorded):
    flags = "--train-iters 5 --grpo-iterations 2 --lr 0.01 --rl-export-hf-interval 2 --save-interval 2"
    folder = tmp_path_factory.mktemp("trained") / "run"
    return train(folder, "--hf-model", model, "--rl-replay-rollouts", recorded, flags, before=small_weight_files).folder


def test_exports_come_at_the_interval_and_last_and_are_whole(tmp_path, trained, model):
    assert sorted(path.name for path in (trained / "hf").iterdir()) == [f"iter_000000{step}" for step in (2, 4, 5)]
    last = trained / "hf" / "iter_0000005"
    assert len(list(last.glob("*.safetensors"))) > 2
    assert not torch.equal(oracle.load(last).model.norm.weight, oracle.load(model).model.norm.weight)
    assert transformers.AutoTokenizer.from_pretrained(last).chat_template == tiny.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(last).eos_token_id == [tiny.STOP, tiny.SECOND_STOP]
    for step, words in (
        (5, [trained]),
        (2, [trained, "--ckpt-step 2"]),
        (4, [trained / "checkpoints" / "iter_0000004"]),
    ):
        command(tmp_path / str(step), "export", *words, tmp_path / str(step))
        assert_bit_equal(tmp_path / str(step), trained / "hf" / f"iter_000000{step}")


def test_export_mistakes(out, tmp_path, trained, other_model):
    def refused(*words):
        return command(out, "export", *words, check=False)

    assert_refused(refused(tmp_path, out), "holds no Megatron checkpoint")
    assert_refused(refused(trained, out, "--ckpt-step 3"), "iter_0000003", "iter_0000004")
    assert_refused(refused(trained, other_model), "already exists")
    assert_refused(refused(trained, out, "--hf-model", other_model), "num_layers is 4")
    assert not out.exists()


def without_windows():
    from megatron_rl.models.families import Family

    Family.window_flags = lambda family: {}


def test_a_run_that_began_without_the_sliding_window_goes_on_inside_it(out, tmp_path, env):
    model = tiny.make_model(tmp_path / "model", "mistral", sliding_window=48)
    flags = "--hf-model", model, "--langrl-env-config", env, "--lr 0 --seq-length 128 --grpo-prompts-per-step 8"
    train(out, *flags, "--train-iters 4 --exit-interval 2 --inference-max-seq-length 48", before=without_windows)
    assert_refused(train(out, *flags, "--train-iters 4 --inference-max-seq-length 49", check=False), "sliding window")
    run = train(out, *flags, "--train-iters 4")
    assert max(len(r["prompt_tokens"]) + len(r["response_tokens"]) for r in run.rollouts(3)) == 48
    command(tmp_path / "converted", "export", out, tmp_path / "converted")


class Hub(BaseHTTPRequestHandler):
    """The calls of an upload, with every file sent inside the commit. The repository has an earlier push."""

    def do_GET(self):
        earlier = ["README.md", "config.json", "model.safetensors", "adapter_config.json"]
        tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in earlier]
        payload = json.dumps(tree).encode()
        self.send_response(200 if "/tree/" in self.path else 404)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def do_POST(self):
        body, address = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
        status, reply = 200, {}
        if self.headers["Authorization"] != "Bearer test-token":
            status = 401
        elif self.path == "/api/repos/create":
            self.server.created = json.loads(body)
            reply = {"url": f"{address}/me/policy"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        elif self.path == "/api/models/me/policy/commit/main":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            lines = map(json.loads, body.splitlines())
            self.server.deleted = {line["value"]["path"] for line in lines if line["key"] == "deletedFile"}
            self.server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{address}/me/policy/commit/{'0' * 40}", "commitOid": "0" * 40}
        payload = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)


def use_hub(port, token):
    import os

    from huggingface_hub import constants

    os.environ["HF_TOKEN"] = token
    constants.ENDPOINT, constants.HF_HUB_DISABLE_XET = f"http://127.0.0.1:{port}", True


def test_push_to_a_hub_on_loopback(tmp_path, trained):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pushed, denied = (
            command(
                tmp_path / token,
                *("export --push-to-hub me/policy", trained, tmp_path / token),
                check=False,
                before=functools.partial(use_hub, server.server_port, token),
            )
            for token in ("test-token", "wrong")
        )
        server.shutdown()
    assert pushed.statuses == [0], pushed.err
    assert server.created["name"] == "policy" and "private" in json.dumps(server.created)
    assert server.files == {path.name: path.read_bytes() for path in pushed.folder.iterdir()}
    assert server.deleted == {"model.safetensors", "adapter_config.json"} - server.files.keys()
    assert_refused(denied, "could not push", "hf upload")
    assert_bit_equal(denied.folder, pushed.folder)
