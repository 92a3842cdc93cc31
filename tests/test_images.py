"""Prompts with images, through the whole command, against transformers' own SmolVLM."""

import base64
import functools
import io
import json
import random
import re
import signal
from pathlib import Path

import datasets
import peft
import PIL.Image
import pytest
import torch

from megatron_rl.device.patching import wrap
from megatron_rl.envs import images
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.errors import UserError
from megatron_rl.rollouts.replay import RolloutReader
from megatron_rl.runtime.command import load_tokenizer
from tests import gpu_on_cpu, oracle, tiny, tiny_vlm
from tests.disturb import at, kill, terminate
from tests.launcher import command, read_lines, train, write_lines
from tests.test_gradients import scored
from tests.test_graphs import GRAPHS
from tests.test_layouts import CP2, INVERTIBLE_ADAM, PP2, RECOMPUTE, SP, TP2, exported, gradients, weights
from tests.tiny_vlm import PLACEHOLDER, file_of, picture

LIVE = (
    "--grpo-prompts-per-step 6 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 8 --seq-length 128 "
    f"--train-iters 2 --grpo-kl-beta 0.1 --rl-reward-workers 1 {INVERTIBLE_ADAM}"
)
ENGINE = "--inference-dynamic-batching"
KEEPS_PREFIXES = f"{ENGINE}-prefix-caching-eviction-policy lru {ENGINE}-block-size 4"


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny_vlm.make_model(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def pictures_env(tmp_path_factory):
    return tiny_vlm.make_environment(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def live(vlm, pictures_env):
    return lambda folder, *flags, **options: train(
        folder, "--hf-model", vlm, "--langrl-env-config", pictures_env, LIVE, *flags, **options
    )


@pytest.fixture(autouse=True)
def seeing_oracle(monkeypatch):
    monkeypatch.setattr(oracle, "load", tiny_vlm.load)
    monkeypatch.setattr(oracle, "logits", tiny_vlm.logits)


def count_encodings(path):
    def counted(encode):
        def encoding(self, image):
            with path.open("a") as file:
                print(image.digest, file=file)
            return encode(self, image)

        return encoding

    from megatron_rl.models import vision

    vision._CACHE_BYTES = 0  # or it would hide a second encoding
    wrap("megatron_rl.models.families.smolvlm:SmolVision.features", counted)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, live):
    return live(tmp_path_factory.mktemp("plain") / "run", KEEPS_PREFIXES)


def assert_sampled_from(folder, rollouts, tolerance=1e-4):
    """By the model and the processor in that folder. Returns the largest difference."""
    model, gaps = tiny_vlm.load(folder).requires_grad_(False), []
    for rollout in tiny_vlm.with_inputs(rollouts, tiny_vlm.processor(folder)):
        gaps.append(float((oracle.logprobs(model, rollout) - torch.tensor(rollout["logprobs"])).abs().max()))
    assert max(gaps) < tolerance
    return max(gaps)


def assert_same_run(run, plain):
    for step in (1, 2):
        for own, expected in zip(run.rollouts(step), plain.rollouts(step), strict=True):
            assert (own["response_tokens"], own.get("images")) == (expected["response_tokens"], expected.get("images"))
            assert own["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    oracle.assert_same_tensors(exported(run, 2), exported(plain, 2), 1e-5)


def test_sampler_trainer_and_transformers_agree_and_the_export_is_a_whole_model(plain, vlm, pictures_env):
    rollouts = plain.rollouts(1)
    assert len({tuple(r["prompt_tokens"]) for r in rollouts}) == 3, "four prompts differ by their pictures alone"
    for rollout in rollouts[::3]:
        files = [path.read_bytes() for path in sorted(pictures_env.parent.glob(f"{rollout['row']}-*.png"))]
        assert [base64.b64decode(each["base64"]) for each in rollout.get("images", ())] == files
    assert not any("base64" in each for rollout in rollouts[1::3] for each in rollout.get("images", ()))
    assert_sampled_from(vlm, rollouts)
    assert_sampled_from(plain.folder / "hf" / "iter_0000001", plain.rollouts(2))
    assert_sampled_from(plain.folder / "hf" / "iter_0000002", read_lines(plain.folder / "eval" / "iter_0000002.jsonl"))
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 and line["grad_norm"] > 0 for line in plain.steps)
    assert plain.steps[0]["rl/kl_term"] == 0 < plain.steps[1]["rl/kl_term"]
    before, after = weights(vlm), exported(plain, 2)
    assert before.keys() == after.keys()
    assert all(
        torch.equal(before[name], after[name]) == ("text_model" not in name != "lm_head.weight") for name in after
    )


@pytest.fixture(scope="module")
def awkward(tmp_path_factory, vlm):
    """Rollouts written by hand, with their pictures as paths, and the same with the processor's inputs."""
    folder, processor, rng = tmp_path_factory.mktemp("awkward"), tiny_vlm.processor(vlm), random.Random(0)
    rollouts, full = [], []
    for number in range(12):
        group = number // 4
        # In the first group, two members have the others' tokens and a picture of their own.
        seeds = [[number % 2], [2, 3], []][group]
        own = [picture(seed, (40, 12) if seed == 2 else (30, 30)) for seed in seeds]
        for seed, each in zip(seeds, own, strict=True):
            each.save(folder / f"{seed}.png")
        inputs = tiny_vlm.inputs(processor, [part for _ in own for part in ("see", None)] + ["and?"], own)
        response = [rng.choice([PLACEHOLDER, rng.randrange(4, tiny.VOCAB)]) for _ in range(rng.randrange(1, 9))]
        tokens = {"prompt_tokens": inputs["input_ids"][0].tolist(), "response_tokens": response}
        rollouts.append({"group": group, "reward": rng.random(), "images": [f"{seed}.png" for seed in seeds], **tokens})
        full.append(rollouts[-1] | {"inputs": inputs})
    return tiny.record(folder, rollouts), full


def assert_gradients_match_autograd(run, model, rollouts):
    policy, frozen = tiny_vlm.load(model), tiny_vlm.load(model).requires_grad_(False)
    start = tiny_vlm.load(model).requires_grad_(False)
    for step in (1, 2):
        if step > 1:
            policy = tiny_vlm.load(run.folder / "hf" / "iter_0000001")
        metrics = oracle.grpo(policy, start, frozen, scored(rollouts), low=0.2, high=0.2, beta=0.3)
        metrics["lm loss"].backward()
        expected = {n: p.grad for n, p in policy.named_parameters() if "text_model" in n or n == "lm_head.weight"}
        actual = {name: tensor for name, tensor in gradients(run, model, step).items() if tensor.any()}
        print(f"worst relative gradient error {oracle.assert_same_tensors(actual, expected):.1e}")
        assert run.steps[step - 1]["rl/kl_term"] == pytest.approx(metrics["rl/kl_term"].item(), rel=1e-3, abs=1e-7)


REPLAY = (
    "--train-iters 2 --grpo-iterations 2 --grpo-kl-beta 0.3 --grpo-clamp-eps-lower 0.2 --grpo-clamp-eps-upper 0.2 "
    f"--seq-length 128 {INVERTIBLE_ADAM}"
)


@pytest.mark.parametrize(("ranks", "layout"), [(1, RECOMPUTE), (2, TP2), (4, f"{SP} {CP2}"), (2, PP2)])
def test_gradients_match_autograd_in_every_layout(out, vlm, awkward, ranks, layout):
    run = train(out, "--hf-model", vlm, "--rl-replay-rollouts", awkward[0], REPLAY, layout, ranks=ranks)
    assert_gradients_match_autograd(run, vlm, awkward[1])


def test_smolvlm2_with_tied_embeddings_and_the_export_command(out, tmp_path, awkward):
    model = tiny_vlm.make_model(tmp_path / "model", "smolvlm", tied=True)
    run = train(out, "--hf-model", model, "--rl-replay-rollouts", awkward[0], REPLAY)
    assert_gradients_match_autograd(run, model, awkward[1])
    command(tmp_path / "export", "export", out, tmp_path / "exported")
    assert oracle.assert_same_tensors(weights(tmp_path / "exported"), exported(run, 2)) == 0


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, f"{KEEPS_PREFIXES} {ENGINE}-buffer-size-gb 0.00004 --enable-chunked-prefill {ENGINE}-max-tokens 20"),
        (1, f"{ENGINE}-async-sched-mode async --inference-max-requests 8 {ENGINE}-block-size 64"),
        (2, ""),
        (2, SP),
        (2, PP2),
    ],
)
def test_no_engine_setting_or_layout_changes_a_run_or_encodes_a_picture_twice(out, live, plain, ranks, flags):
    counts = out.with_name("counts")
    run = live(out, flags, "--eval-iters 0", ranks=ranks, before=functools.partial(count_encodings, counts))
    assert_same_run(run, plain)
    shown = [each["sha256"] for step in (1, 2) for r in run.rollouts(step)[::3] for each in r.get("images", ())]
    assert sorted(counts.read_text().split()) == sorted(shown)


@pytest.mark.parametrize(
    "cache",
    [
        "--rl-kv-cache-management-mode recompute --inference-max-requests 8",  # they read their prompts again
        f"{ENGINE}-buffer-size-gb 0.00004 --inference-max-requests 36",  # they wait, and get new keys to the cache
    ],
)
def test_requests_that_outlast_a_step_keep_their_own_pictures(out, live, vlm, cache):
    lag = "--rl-partial-rollouts --rl-generation-lag 2 --train-iters 3 --lr 1e-12 --eval-iters 0"
    run = live(out, KEEPS_PREFIXES, lag, cache)
    assert any(rollout["policy_versions"][0][1] < step - 1 for step in (2, 3) for rollout in run.rollouts(step))
    assert_sampled_from(vlm, [rollout for step in (1, 2, 3) for rollout in run.rollouts(step)])


def note_new_salts(path):
    """Of the requests that get one from a change of weights, and that the engine has already begun to read."""

    def watched(resume):
        def resuming(engine):
            running = {n: engine.get_request(n) for n in engine.requests if n not in engine.waiting_request_ids}
            before = {number: request.block_hash_salt for number, request in running.items()}
            resume(engine)
            with path.open("a") as file:
                for number, request in running.items():
                    if request.block_hash_salt != before[number] and PLACEHOLDER in request.prompt_tokens:
                        print(json.dumps([before[number], request.block_hash_salt]), file=file)

        return resuming

    wrap("megatron_rl.generation.megatron.engine:Engine.resume", watched)


def test_a_request_that_awaits_its_first_token_at_an_update_keeps_its_pictures_in_its_cache_keys(out, live, vlm):
    lag = "--rl-partial-rollouts --rl-generation-lag 2 --train-iters 3 --lr 1e-12 --eval-iters 0"
    engine = f"{ENGINE}-block-size 4 {ENGINE}-async-sched-mode async --inference-max-requests 6"
    watch = functools.partial(note_new_salts, path := out.with_name("salts"))
    run = live(out, lag, engine, "--grpo-group-size 1 --rl-max-new-tokens 3", before=watch)
    pictures = [[re.findall("[0-9a-f]{64}", salt) for salt in pair] for pair in read_lines(path)]
    assert pictures and all(before and after == before for before, after in pictures)
    assert_sampled_from(vlm, [rollout for step in (1, 2, 3) for rollout in run.rollouts(step)])


def test_cuda_graphs_leave_the_embedding_outside(out, live, plain):
    run = live(out, GRAPHS, "--rl-training-cuda-graphs --eval-iters 0", before=gpu_on_cpu.graphs)
    assert_same_run(run, plain)
    run = live(out.with_name("generation"), GRAPHS, "--eval-iters 0", before=gpu_on_cpu.graphs)
    assert_same_run(run, plain)
    assert all(line["inference/graph_step_share"] > 0.4 for line in run.steps)


def test_the_bank_a_checkpoint_and_a_replay_bring_the_pictures_back(tmp_path, vlm, live):
    flags = "--grpo-iterations 2 --rl-durable-rollout-bank --eval-iters 0"
    whole, out = live(tmp_path / "whole", flags), tmp_path / "run"
    assert live(out, flags, before=at("update", 1, kill), check=False).statuses == [-signal.SIGKILL]
    live(out, flags, before=at("update", 1, terminate), check=False)  # saves inside the rollout batch
    run = live(out, flags)
    assert run.steps[0]["bank/restored_groups"] == 6 and "continuing from the checkpoint of step 1" in run.out
    assert oracle.assert_same_tensors(exported(run, 2), exported(whole, 2)) == 0
    replay = "--train-iters 2 --grpo-iterations 2 --grpo-kl-beta 0.1 --seq-length 128 --rl-replay-rollouts"
    replayed = train(tmp_path / "replay", "--hf-model", vlm, INVERTIBLE_ADAM, replay, whole.folder)
    assert oracle.assert_same_tensors(exported(replayed, 2), exported(whole, 2)) == 0


def test_image_settings_reach_the_processor_and_the_export_and_later_turns_see_the_picture(out, tmp_path, vlm):
    (tmp_path / "agent.py").write_text(
        "import PIL.Image\nfrom megatron_rl.envs import Agent\n\n"
        "class Twice(Agent):\n"
        "    def train_prompt(self, position, seed):\n"
        "        return self.prompt('What?', images=PIL.Image.new('RGB', (9, 20), (40 * position, 9, 200)))\n\n"
        "    def eval_prompts(self, limit):\n"
        "        return [self.train_prompt(0, 0)]\n\n"
        "    async def episode(self, episode):\n"
        "        await episode.generate(max_new_tokens=3)\n"
        "        episode.reply('<image> again')\n"
        "        await episode.generate(max_new_tokens=3)\n"
        "        return episode.rollout.response_tokens[0] % 2\n"
    )
    (env := tmp_path / "env.yaml").write_text("- agent_type: agent.py:Twice\n")
    flags = "--rl-image-size 24 --rl-image-tile-size 8 --no-rl-image-splitting --train-iters 1 --lr 1e-12"
    run = train(out, "--hf-model", vlm, "--langrl-env-config", env, LIVE, flags)
    folder, rollouts = out / "hf" / "iter_0000001", run.rollouts(1)
    assert all(rollout["prompt_tokens"].count(PLACEHOLDER) == 1 and rollout["turns"] for rollout in rollouts)
    model = tiny_vlm.load(folder)
    for rollout in tiny_vlm.with_inputs(rollouts, tiny_vlm.processor(folder)):
        expected = oracle.logprobs(model, rollout) * torch.tensor(rollout["loss_mask"])
        assert rollout["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert run.steps[0]["rl/logprob_mismatch_max"] < 1e-4
    flags = "--rl-max-new-tokens 8 --seq-length 128 --rl-reward-workers 1 --skip-train --load"
    again = train(tmp_path / "again", "--hf-model", vlm, "--langrl-env-config", env, flags, out / "checkpoints")
    assert read_lines(again.folder / "eval" / "iter_0000001.jsonl")[0]["prompt_tokens"].count(PLACEHOLDER) == 1


def test_adapters_train_beside_the_frozen_tower(out, tmp_path, live, vlm):
    run = live(out, "--rl-lora-rank 2 --eval-iters 0")
    adapted = peft.PeftModel.from_pretrained(tiny_vlm.load(vlm), out / "hf" / "iter_0000001").merge_and_unload()
    for rollout in tiny_vlm.with_inputs(run.rollouts(2), tiny_vlm.processor(vlm)):
        assert rollout["logprobs"] == pytest.approx(oracle.logprobs(adapted, rollout).tolist(), abs=1e-4)
    assert run.steps[0]["rl/kl_term"] == 0 < run.steps[1]["rl/kl_term"]
    command(tmp_path / "export", "export --merge", out, tmp_path / "merged")
    assert weights(tmp_path / "merged").keys() == weights(vlm).keys()


def test_vllm_generates_and_scores_with_the_pictures(out, live, serve, vlm):
    server, reference = serve(vlm), serve(vlm)
    flags = f"--rl-generator vllm --rl-vllm-url {server.url} --rl-vllm-timeout 30 --eval-iters 0 --grpo-group-size 2"
    run = live(out, flags, "--rl-reference-url", reference.url)
    assert_sampled_from(out / "hf" / "iter_0000001", run.rollouts(2))
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 for line in run.steps)
    assert run.steps[0]["rl/kl_term"] < 1e-9 and run.steps[1]["rl/kl_term"] > 1e-5
    for name, value, words in [
        ("processor_kwargs", {"do_image_splitting": False}, "differ from the trainer's"),
        ("processor_kwargs", {"resample": 0}, "image settings in --mm-processor-kwargs"),
        ("scales_out", False, "start it with --enable-scale-out"),
    ]:
        setattr(server, name, value)
        run = live(out.with_name(str(len(server.requests))), flags, check=False)
        assert run.statuses == [2] and words in run.err


@pytest.fixture(scope="module")
def opened(vlm):
    tokenizer = load_tokenizer(str(vlm))

    def opened(data, tokenizer=tokenizer, length=128, **arguments):
        entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": data.name, **arguments}}
        entry["agent_args"]["rewards"] = ["reward.py:digits"]
        tiny.make_coin_environment(data.parent).write_text(json.dumps([entry]))
        return load_environments(data.with_name("env.yaml"), Context(tokenizer, length, print))[0].agent

    return opened


def test_every_way_to_give_and_mark_an_image_gives_the_processors_tokens(tmp_path, vlm, opened):
    own = [picture(0, (40, 12)), picture(1, (17, 50))]
    files, names = list(map(file_of, own)), ["a.png", "b.png"]
    (tmp_path / "data").mkdir()
    for name, file in zip(names, files, strict=True):
        (tmp_path / "data" / name).write_bytes(file)
    parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}, {"type": "image"}]
    trl, verl = [{"role": "user", "content": parts}], [{"role": "user", "content": "a<image>b<image>"}]
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    write_lines(tmp_path / "data" / "paths.jsonl", [{"prompt": trl, "images": names}])
    write_lines(tmp_path / "data" / "urls.jsonl", [{"prompt": "a<image>b<image>", "images": urls}])
    (tmp_path / "data" / "cells.csv").write_text(f'prompt,images\na<image>b<image>,"{names}"\n')
    features = datasets.Dataset.from_list([{"prompt": trl, "images": own}])
    assert "Image" in repr(features.features)
    features.to_parquet(tmp_path / "data" / "features.parquet")
    features.save_to_disk(tmp_path / "data" / "saved")
    datasets.Dataset.from_list([{"prompt": verl, "images": files}]).to_parquet(tmp_path / "data" / "bytes.parquet")
    records = [{"prompt": verl, "images": [{"bytes": files[0]}, {"bytes": None, "path": names[1]}]}]
    records[0]["images"][0]["path"] = "not-read.png"
    datasets.Dataset.from_list(records).to_parquet(tmp_path / "data" / "verl.parquet")
    processor = tiny_vlm.processor(vlm)
    expected = tiny_vlm.inputs(processor, ["a", None, "b", None], own)["input_ids"][0].tolist()
    for name in [
        "paths.jsonl",
        "urls.jsonl",
        "cells.csv",
        "features.parquet",
        "saved",
        "bytes.parquet",
        "verl.parquet",
    ]:
        prompt = opened(tmp_path / "data" / name).train_prompt(0, 0)
        assert (prompt.tokens, prompt.columns) == (expected, {}), name
        assert [PIL.Image.open(io.BytesIO(i.data)).tobytes() for i in prompt.images] == [p.tobytes() for p in own]
    chat = [{"role": "user", "content": "b"}]
    unmarked = write_lines(tmp_path / "data" / "unmarked.jsonl", [{"prompt": chat, "image": names[0]}])
    expected = tiny_vlm.inputs(processor, [None, "b"], own[:1])["input_ids"][0].tolist()
    agent = opened(unmarked)
    assert agent.train_prompt(0, 0).tokens == expected
    before = agent.fingerprint()
    picture(2).save(tmp_path / "data" / names[0])
    assert opened(unmarked).fingerprint() != before
    assert not opened(unmarked, image_column=False).train_prompt(0, 0).images


def test_the_tokens_are_the_processors_at_any_shape(vlm):
    vision, processor = load_tokenizer(str(vlm)).vision, tiny_vlm.processor(vlm)
    for size in [(1, 1), (3, 3), (1, 500), (500, 1), *((64, side) for side in range(28, 38)), (31, 64), (33, 64)]:
        image = vision.encode(*images.read_images(own := picture(0, size), Path()))
        assert list(image.tokens) == processor(text="<image>", images=[own])["input_ids"][0], size
        assert len(image.features) == image.tokens.count(PLACEHOLDER)


def test_pictures_are_upright_and_opaque():
    def read(file):
        return PIL.Image.open(io.BytesIO(images.read_images(file, Path())[0].data))

    (exif := PIL.Image.Exif())[0x0112] = 6
    assert read(file_of(picture(0, (40, 12)), "JPEG", exif=exif)).size == (12, 40)
    assert read(file_of(PIL.Image.new("RGBA", (4, 4), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert read(file_of(PIL.Image.new("I;16", (4, 4), 257 * 100))).getpixel((0, 0)) == (100, 100, 100)


BAD_FILES = {
    "missing": (None, "there is no such file"),
    "no picture": (lambda: b"hello", "is damaged, or none of PNG"),
    "half a PNG": (lambda: file_of(picture(0, (99, 99)))[:900], "is damaged"),
    "half a JPEG": (lambda: file_of(picture(0, (300, 300)), "JPEG")[:1500], "is damaged"),
    "too many pixels": (lambda: file_of(PIL.Image.new("1", (8200, 8200))), "more than 67,108,864 pixels"),
    "too many bytes": (lambda: bytes(images.MAX_BYTES + 1), "larger than 64 MiB"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_image_names_its_row_before_the_run_starts(tmp_path, opened, name):
    content, words = BAD_FILES[name]
    picture(0).save(tmp_path / "good", "PNG")
    if content:
        (tmp_path / "bad").write_bytes(content())
    rows = [{"prompt": "a", "images": ["good", "bad" if row == 6 else "good"]} for row in range(9)]
    with pytest.raises(UserError, match=f"data.jsonl line 7: .*bad.*{words}"):
        opened(data := write_lines(tmp_path / "data.jsonl", rows), tokenizer=None)
    assert 6 not in opened(data, skip_broken_rows=True).epoch_rows


def test_other_mistakes_in_the_data(tmp_path, opened, model):
    picture(0).save(tmp_path / "a.png")
    good, part = {"prompt": "a", "images": ["a.png"]}, [{"role": "user", "content": [{"type": "image"}]}]
    for rows, options, words in [
        ([good, good | {"prompt": "<image><image>"}], {}, "line 2: the prompt marks 2 images and there are 1"),
        ([good, {"prompt": "<image>"}], {}, "line 2: the prompt marks 1 images and there are 0"),
        ([{"prompt": "<image>"}], {}, "line 1: the prompt marks 1 images once it is rendered"),
        ([{"prompt": part}], {}, "line 1: a message has an image; put it in a column named images"),
        ([good | {"images": ["http://127.0.0.1:1/a.png"]}], {}, "line 1: image 1 is the address"),
        ([good | {"images": [7]}], {}, "line 1: image 1 is 7"),
        ([{"prompt": "a"}] * 200 + [good], {}, "only later rows have 'images'"),
        ([good], {"length": 30}, "line 1: 1 of 1 prompts leave no room"),
        ([good], {"tokenizer": load_tokenizer(str(model))}, "line 1: it has an image, and the model reads only text"),
    ]:
        with pytest.raises(UserError, match=words):
            opened(write_lines(tmp_path / "data.jsonl", rows), **options)
    cells = [{"bytes": file_of(picture(0))}, {"bytes": b"hello"}]
    damaged = datasets.Dataset.from_dict({"prompt": ["a", "b"], "image": cells}).cast_column("image", datasets.Image())
    damaged.to_parquet(tmp_path / "data.parquet")
    with pytest.raises(UserError, match=r"data\.parquet row 2: image 1 is damaged"):
        opened(tmp_path / "data.parquet")


def test_empty_image_cells_leave_a_text_dataset_as_it_is(tmp_path, model, opened):
    cells = [None, float("nan"), [], {"bytes": None, "path": None}]
    rows = [{"prompt": "Draw an <image> tag", "image": cell} for cell in cells]
    agent = opened(write_lines(tmp_path / "data.jsonl", rows), tokenizer=load_tokenizer(str(model)))
    assert len(agent.epoch_rows) == 4


def test_a_replay_refuses_rollouts_that_do_not_fit_their_pictures(tmp_path, plain, vlm):
    vision = load_tokenizer(str(vlm)).vision
    first, second, *_ = (rollout for rollout in plain.rollouts(1) if rollout["row"] == 0)
    picture(0, (40, 12)).save(tmp_path / "wide.png")
    for rollout, sees, words in [
        (first, None, "the model reads only text"),
        (second, vision, "an image is damaged or missing"),
        (first | {"images": []}, vision, "are not those of its 0 images"),
        (first | {"images": ["wide.png"]}, vision, "are not those of its 1 images"),
        (first | {"images": ["gone.png"]}, vision, "there is no such file"),
    ]:
        with pytest.raises(UserError, match=f"line 1: .*{words}"):
            list(RolloutReader(tiny_vlm.VOCAB, 128, sees).rollouts(write_lines(tmp_path / "file.jsonl", [rollout])))


def test_check_shows_the_images_and_commands_refuse_in_one_line(tmp_path, out, live, vlm, model, pictures_env):
    shown = command(tmp_path / "check", "check", pictures_env, "--hf-model", vlm, "--no-rl-image-splitting").out
    assert "6 in 5 of those prompts" in shown and "<global-img><image>×4<fake_token_around_image>What is it?" in shown
    broken = tiny_vlm.make_environment(tmp_path / "broken")
    (broken.parent / "4-0.png").unlink()
    other = tiny_vlm.make_model(tmp_path / "other", seed=1)
    taught = tiny_vlm.make_environment(tmp_path / "taught")
    taught.write_text(f"{taught.read_text()}  teacher: {other}\n")
    for flags, words in [
        (f"--langrl-env-config {broken}", "train.jsonl line 5: cannot read the image 4-0.png"),
        (f"--hf-model {model}", "eval.jsonl line 1: it has an image, and the model reads only text"),
        ("--rl-image-size 20", "give a multiple of the tile's 16 pixels"),
        ("--rl-image-tile-size 12", "give a multiple of 8, up to 16"),
        (f"--rl-reference-model {other}", "lacks the policy's vision tower"),
        (
            f"--rl-algorithm distill --langrl-env-config {taught}",
            f"the teacher {other} lacks the policy's vision",
        ),
        (f"{GRAPHS} --inference-cuda-graph-scope block --rl-dry-run 1", "does not go with a model that sees images"),
    ]:
        run = live(out, flags, check=False)
        assert run.statuses == [2] and words in run.err and run.err.count("\n") == 1, run.err
