"""Qwen3.5 and Qwen3-VL on prompts with images, through the whole command, against transformers' own."""

import functools
import json
import random
import shutil

import pytest
import torch
import transformers

from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.envs.images import read_images
from megatron_rl.envs.prompting import Prompting
from megatron_rl.errors import UserError
from megatron_rl.models.export import write_export
from megatron_rl.models.huggingface import open_model
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.runtime.command import load_tokenizer
from tests import gpu_on_cpu, oracle, tiny, tiny_qwen_vl, tiny_vlm
from tests.launcher import train, write_lines
from tests.test_forks import STEP, true_step
from tests.test_graphs import GRAPHS
from tests.test_layouts import CP2, EP2, INVERTIBLE_ADAM, PP2, RECOMPUTE, SP, VIRTUAL, exported, weights
from tests.test_real_templates import family  # noqa: F401
from tests.tiny_qwen_vl import KINDS, PAD, processor
from tests.tiny_vlm import picture

STEEP = 4096  # or small gradients would drown in the rounding of the weights that give them back
LIVE = (
    "--grpo-prompts-per-step 4 --grpo-group-size 3 --grpo-iterations 1 --rl-max-new-tokens 6 --seq-length 128 "
    f"--train-iters 2 --grpo-kl-beta 0 --eval-iters 0 --rl-reward-workers 1 {INVERTIBLE_ADAM}"
)
ENGINE = "--inference-dynamic-batching"
KEEPS_PREFIXES = f"{ENGINE}-prefix-caching-eviction-policy lru {ENGINE}-block-size 4"
WIDE, TALL = (40, 17), (24, 33)  # 2 × 5 and 4 × 3 tokens


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return functools.cache(lambda kind: tiny_qwen_vl.make_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(autouse=True)
def seeing_oracle(monkeypatch):
    monkeypatch.setattr(oracle, "load", tiny_vlm.load)
    monkeypatch.setattr(oracle, "logits", tiny_qwen_vl.logits)


@pytest.fixture(scope="module")
def forked(tmp_path_factory, qwen):
    """Rollouts of several calls under one opening, and the same with the processor's inputs. In the first group, two
    prompts have equal tokens and images of other shapes."""
    folder, own, rng = tmp_path_factory.mktemp("forked"), processor(qwen("qwen3_vl")), random.Random(0)
    sizes, rollouts, full = [TALL, TALL[::-1], WIDE, (300, 400)], [], []
    for seed, size in enumerate(sizes):
        picture(seed, size).save(folder / f"{seed}.png")

    def call(prompt):
        response = [rng.choice([PAD, *rng.sample(range(4, tiny.VOCAB), 4)]) for _ in range(rng.randint(3, 6))]
        return {"prompt_tokens": prompt, "response_tokens": response, "logprobs": [rng.uniform(-6, -4)] * len(response)}

    for number in range(12):
        seeds = [[number % 2], [2, 3], []][number // 4]
        parts = ["look at what is here: ", *(part for _ in seeds for part in (None, " and ")), "so?"]
        inputs = tiny_vlm.inputs(own, parts, [picture(seed, sizes[seed]) for seed in seeds])
        calls = [call(prompt := inputs["input_ids"][0].tolist())]
        if number % 3:  # one leaves the first response, and one the prompt itself
            calls += [call([*prompt, *calls[0]["response_tokens"][:2], 9]), call([*prompt[:-3], 8])]
        rollout = {"group": number // 4, "reward": rng.random(), "images": [f"{seed}.png" for seed in seeds]}
        rollouts.append(rollout | {"calls": calls})
        full.append(rollout | {"calls": [each | {"inputs": inputs} for each in calls]})
    return tiny.record(folder, rollouts), full


@pytest.fixture(scope="module")
def truth(tmp_path_factory, qwen, forked):
    """A reference with the same tower, the loss, and the language model's gradient."""

    @functools.cache
    def truth(kind):
        reference, other = tmp_path_factory.mktemp("reference"), tiny_vlm.load(qwen(kind))
        for parameter in other.model.language_model.parameters():
            parameter.data *= 0.9
        other.save_pretrained(reference, save_original_format=False)
        loss, _, gradient = true_step(qwen(kind), reference, forked[1], is_gspo=False)
        return reference, loss, {name: each for name, each in gradient.items() if "visual" not in name}

    return truth


@pytest.mark.parametrize(
    ("kind", "ranks", "layout"),
    [
        *((kind, 1, "") for kind in KINDS),
        ("qwen3_vl", 4, f"{SP} {CP2}"),
        ("qwen3_vl_moe", 4, f"{VIRTUAL} {EP2} {RECOMPUTE} --seq-length 80"),
        ("qwen3_5", 4, f"{SP} {PP2} {RECOMPUTE}"),
        ("qwen3_5_moe", 2, f"{CP2} {EP2}"),
    ],
)
def test_gradients_and_the_export(out, qwen, forked, truth, kind, ranks, layout):
    model, (reference, loss, expected) = qwen(kind), truth(kind)
    flags = f"{STEP} --lr {STEEP} --seq-length 256 {layout} --rl-replay-rollouts"
    run = train(out, "--hf-model", model, "--rl-reference-model", reference, flags, forked[0], ranks=ranks)
    before, after = (dict(oracle.load(each).named_parameters()) for each in (model, out / "hf" / "iter_0000001"))
    updates = {name: (before[name].detach().double() - after[name].detach()) / STEEP for name in before}
    actual = {name: 5 * each / (1 - each.abs()) for name, each in updates.items() if each.any()}
    print(f"worst relative gradient error {oracle.assert_same_tensors(actual, expected):.1e}")
    assert run.steps[0]["lm loss"] == pytest.approx(loss, rel=1e-4)
    assert run.steps[0]["rl/computed_tokens"] < run.steps[0]["rl/raw_tokens"] / 2
    assert {n: t.shape for n, t in exported(run, 1).items()} == {n: t.shape for n, t in weights(model).items()}


@pytest.mark.parametrize("is_transposed", [True, False])
def test_an_export_keeps_the_way_round_of_its_experts(tmp_path, forked, is_transposed):
    source = tiny_qwen_vl.make_model(tmp_path / "model", "qwen3_vl_moe", is_transposed)
    model = open_model(str(source))
    tensors = ((name, model.tensor(name)) for name in model.tensor_names() if "visual" not in name)
    write_export(model, tensors, tmp_path / "exported", torch.float32)
    assert oracle.assert_same_tensors(weights(tmp_path / "exported"), weights(source)) == 0
    before, after, call = oracle.load(source), oracle.load(tmp_path / "exported"), forked[1][3]["calls"][0]
    assert type(after) is transformers.Qwen3VLMoeForConditionalGeneration
    assert torch.equal(oracle.logits(after, call), oracle.logits(before, call))
    read = model.tensor("model.language_model.layers.0.mlp.experts.1.up_proj.weight")
    assert torch.equal(read, before.model.language_model.layers[0].mlp.experts.gate_up_proj[1, 24:])


@pytest.fixture(scope="module")
def pictures_env(tmp_path_factory):
    """Two rows differ by their pictures alone. One has those of both, and one has none."""
    env = tiny.make_coin_environment(folder := tmp_path_factory.mktemp("pictures"))
    for seed, size in enumerate([TALL, TALL[::-1], WIDE]):
        picture(seed, size).save(folder / f"{seed}.png")
    shown = [["0.png"], ["1.png"], ["0.png", "2.png"], []]
    rows = [{"prompt": "look here" + "<image> and " * len(names) + "so?", "images": names} for names in shown]
    write_lines(folder / "train.jsonl", rows)
    return env


def assert_sampled_from(folder, rollouts, own=None):
    model, gaps = oracle.load(folder).requires_grad_(False), []
    for rollout in tiny_vlm.with_inputs(rollouts, own or processor(folder)):
        sampled = torch.tensor(rollout.get("loss_mask") or 1)
        gaps.append(float((oracle.logprobs(model, rollout) * sampled - torch.tensor(rollout["logprobs"])).abs().max()))
    print(f"largest gap to transformers {max(gaps):.1e}")
    assert max(gaps) < 1e-4


def assert_all_agree(run, model):
    """The generator, the trainer and transformers, before and after an update."""
    assert_sampled_from(model, run.rollouts(1), processor(export := run.folder / "hf" / "iter_0000001"))
    assert_sampled_from(export, run.rollouts(2))
    print(f"largest gap to the trainer {max(line['rl/logprob_mismatch_max'] for line in run.steps):.1e}")
    assert all(line["rl/logprob_mismatch_max"] < 1e-4 and line["grad_norm"] > 0 for line in run.steps)


CHUNKS = f"--enable-chunked-prefill {ENGINE}-max-tokens 12 --inference-max-requests 12"


@pytest.mark.parametrize(
    ("kind", "ranks", "flags"),
    [
        ("qwen3_5", 1, f"{CHUNKS} {ENGINE}-async-sched-mode async --inference-max-requests 8"),
        ("qwen3_5_moe", 2, f"{SP} {KEEPS_PREFIXES}"),
        ("qwen3_vl", 1, f"{KEEPS_PREFIXES} {CHUNKS} --seq-length 64 {ENGINE}-buffer-size-gb 0.00008"),
        ("qwen3_vl_moe", 4, f"{SP} {PP2}"),
    ],
)
def test_the_engine_agrees_before_and_after_an_update(out, qwen, pictures_env, kind, ranks, flags):
    run = train(out, "--hf-model", qwen(kind), "--langrl-env-config", pictures_env, LIVE, flags, ranks=ranks)
    assert_all_agree(run, qwen(kind))
    assert "buffer-size" not in flags or sum(line["inference/evictions"] for line in run.steps)


@pytest.mark.parametrize(
    ("kind", "ranks", "flags"),
    [
        ("qwen3_vl", 1, "--inference-cuda-graph-scope layer"),
        ("qwen3_vl", 1, "--inference-cuda-graph-scope block"),
        ("qwen3_vl_moe", 2, EP2),
    ],
)
def test_cuda_graphs_decode_after_images(out, qwen, pictures_env, kind, ranks, flags):
    given = "--hf-model", qwen(kind), "--langrl-env-config", pictures_env, LIVE, GRAPHS, flags
    run = train(out, *given, "--inference-max-requests 12", ranks=ranks, before=gpu_on_cpu.graphs)
    assert_all_agree(run, qwen(kind))
    assert all(0.4 < line["inference/graph_step_share"] < 1 for line in run.steps)


def test_the_size_reaches_the_export_and_later_turns_see_the_pictures(out, tmp_path, qwen):
    (tmp_path / "agent.py").write_text(
        "from megatron_rl.envs import Agent\nfrom tests.tiny_vlm import picture\n\n"
        "class Twice(Agent):\n"
        "    def train_prompt(self, position, seed):\n"
        "        return self.prompt('What?', images=picture(position, (90, 60)) if position > 4 else None)\n\n"
        "    async def episode(self, episode):\n"
        "        await episode.generate(max_new_tokens=3)\n"
        "        episode.reply('<image> again')\n"
        "        await episode.generate(max_new_tokens=3)\n"
        "        return episode.rollout.response_tokens[0] % 2\n"
    )
    (env := tmp_path / "env.yaml").write_text("- agent_type: agent.py:Twice\n")
    flags = f"--rl-image-size 20 --rl-image-tile-size 8 --rl-max-new-tokens 40 {ENGINE}-block-size 4"
    run = train(out, "--hf-model", qwen("qwen3_vl"), "--langrl-env-config", env, LIVE, flags)
    assert "--rl-image-tile-size has no effect" in run.err
    assert [{r["prompt_tokens"].count(PAD) for r in run.rollouts(step)} for step in (1, 2)] == [{0}, {0, 6}]
    assert_all_agree(run, qwen("qwen3_vl"))


def test_vllm_generates_with_the_pictures(out, qwen, pictures_env):
    server = tiny_qwen_vl.Server(qwen("qwen3_5"))
    flags = f"--rl-generator vllm --rl-vllm-url {server.url} --rl-vllm-timeout 30 --rl-max-new-tokens 2"
    try:
        run = train(out, "--hf-model", qwen("qwen3_5"), "--langrl-env-config", pictures_env, LIVE, flags)
    finally:
        server.stop()
    assert_all_agree(run, qwen("qwen3_5"))
    assert server.requests[0]["prompt"][:2] == [tiny_qwen_vl.START, PAD], "the check after a push shows a picture"


@pytest.fixture(scope="module")
def without_processor(tmp_path_factory, qwen):
    folder = shutil.copytree(qwen("qwen3_5"), tmp_path_factory.mktemp("bare") / "model")
    (folder / "preprocessor_config.json").unlink()
    return folder


@pytest.mark.parametrize("with_vllm", [False, True])
def test_a_run_on_text_does_nothing_for_images(out, tmp_path, qwen, without_processor, with_vllm):
    env, server = tiny.make_coin_environment(tmp_path), tiny_qwen_vl.Server(qwen("qwen3_5"))
    write_lines(tmp_path / "train.jsonl", [{"prompt": f"what is an <image> tag {n}?"} for n in range(4)])
    flags = "--train-iters 1 --rl-max-new-tokens 2 " + f"--rl-generator vllm --rl-vllm-url {server.url}" * with_vllm
    try:
        given = "--hf-model", without_processor, "--langrl-env-config", env, LIVE, flags
        run = train(out, *given, before=tiny_qwen_vl.forbid_work_for_images)
    finally:
        server.stop()
    assert "<image> is read as text" in run.err and not server.counts["/inference/v1/generate"]
    assert not any(PAD in rollout["prompt_tokens"] for rollout in run.rollouts(1))
    assert exported(run, 1).keys() == weights(without_processor).keys()


def test_what_does_not_go_with_images_is_refused_only_beside_them(out, tmp_path, qwen, pictures_env, model):
    def dry_run(env, *flags):
        given = "--hf-model", qwen("qwen3_vl"), "--langrl-env-config", env, LIVE, "--rl-dry-run 1", *flags
        return train(out, *given, check=False, before=gpu_on_cpu.graphs)

    for flags, words in [
        ((GRAPHS, "--rl-training-cuda-graphs"), "--rl-training-cuda-graphs would leave out"),
        (("--grpo-kl-beta 0.1 --rl-reference-model", qwen("qwen3_5")), "lacks the policy's vision tower"),
    ]:
        run = dry_run(pictures_env, *flags)
        assert run.statuses == [2] and words in run.err
    assert dry_run(tiny.make_coin_environment(tmp_path), GRAPHS, "--rl-training-cuda-graphs").statuses == [0]


def test_mistakes_in_the_data(tmp_path, qwen, without_processor):
    picture(0).save(tmp_path / "a.png")
    picture(0, (402, 2)).save(tmp_path / "thin.png")
    good, video = {"prompt": "a", "images": ["a.png"]}, [{"role": "user", "content": [{"type": "video"}]}]
    for model, rows, words in [
        (without_processor, [good | {"images": []}] * 3 + [good], "has no preprocessor_config.json"),
        (qwen("qwen3_5"), [good | {"images": ["thin.png"]}], "line 1: an image is 402 × 2"),
        (qwen("qwen3_5"), [{"prompt": "<|image_pad|>"}], "marks 1 images once it is rendered, and there are 0"),
        (qwen("qwen3_5"), [{"prompt": video}], "video is not supported"),
        (qwen("qwen3_5"), [{"prompt": "<|video_pad|>"}], "video is not supported"),
        (qwen("qwen3_5"), [{"prompt": "<video>", "videos": ["a.mp4"]}], "video is not supported"),
    ]:
        arguments = {"dataset": "data.jsonl", "rewards": ["reward.py:digits"], "skip_broken_rows": True}
        env = tiny.make_coin_environment(tmp_path)
        env.write_text(json.dumps([{"agent_type": "DatasetAgent", "agent_args": arguments}]))
        write_lines(tmp_path / "data.jsonl", rows)
        with pytest.raises(UserError, match=words):
            load_environments(env, Context(load_tokenizer(str(model)), 128, print))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl"])
def test_tokens_and_features_are_transformers_at_any_shape_and_in_bf16(tmp_path, qwen, kind):
    vision, own = load_tokenizer(str(qwen(kind)), args={"bf16": True}).vision, processor(qwen(kind))
    tower = transformers.AutoModelForImageTextToText.from_pretrained(qwen(kind), dtype=torch.bfloat16).model.visual
    for size in [(1, 1), (200, 1), (3, 500), (12, 20), (28, 36), (640, 480)]:
        image = vision.encode(*read_images(shown := picture(0, size), tmp_path))
        inputs = own(text="<|image_pad|>", images=[shown], return_tensors="pt")
        assert list(image.tokens) == inputs["input_ids"][0].tolist(), size
        expected = tower(inputs["pixel_values"].bfloat16(), inputs["image_grid_thw"]).pooler_output
        assert torch.equal(image.features.flatten(1)[:, :32], expected), size


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think", "qwen3_5_nothink"])
def test_real_templates_place_the_images(tmp_path, qwen, family, name):  # noqa: F811
    own, shown = processor(qwen("qwen3_vl")), [picture(0, WIDE), picture(1, TALL)]
    own.chat_template = own.tokenizer.chat_template = family(name)[0].chat_template
    tokenizer = PromptTokenizer(own.tokenizer, {tiny.STOP}, vision=load_tokenizer(str(qwen("qwen3_vl"))).vision)
    prompting = Prompting(tokenizer, max_length=999, variables={"add_vision_id": True})
    parts = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}, {"type": "image"}]
    later = [{"role": "assistant", "content": "an <image> tag"}, {"role": "user", "content": "why <image>?"}]
    chat = [{"role": "user", "content": parts}, *later]
    text = own.apply_chat_template(chat, add_generation_prompt=True, add_vision_id=True)
    images = prompting.place(read_images(shown, tmp_path))
    encoded = prompting.encode_chat([{"role": "user", "content": "a<image>b<image>"}, *later], images)
    assert encoded.tokens == own(text=text, images=shown, add_special_tokens=False)["input_ids"][0]
