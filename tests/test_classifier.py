"""A learned reward model as a reward, against transformers run directly; loaded here, and behind vLLM's route."""

import asyncio
import json
import shutil
import string
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, processors

from megatron_rl.errors import UserError
from megatron_rl.loading import load_object
from megatron_rl.models import classifier as in_the_worker
from megatron_rl.rewards import classifier
from megatron_rl.rewards.classifier import Classifier
from megatron_rl.rewards.pool import Lost
from megatron_rl.rewards.rubric import Rubric
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Prompt, Rollout
from tests import tiny
from tests.launcher import command, free_port, train, write_lines
from tests.test_mistakes import assert_refused, refused

PIECES = ["[PAD]", "[UNK]", "[GO]", "[END]", "[SPARE]", *reversed(string.printable)]
PAD, END = 0, 3
TEMPLATE = (
    "{% for m in messages %}[GO]{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}!{{ c.function.name }}{% endfor %}[END]{% endfor %}"
    "{% if add_generation_prompt %}[GO]assistant\n{% endif %}"
)
TEXTS = ["4", "", "It is four, as two and two make four.", "4", "five!", "It is four, or so I have been told."]


def make_classifier(folder, model_type="qwen2", template=TEMPLATE, **overrides):
    """Its tokenizer shares no id, no mark and no template with the policy's."""
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [], unk_token="[UNK]"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("[GO] $A [END]", special_tokens=[("[GO]", 2), ("[END]", 3)])
    special = {"unk_token": "[UNK]", "eos_token": "[END]", "extra_special_tokens": ["[GO]", "[PAD]", "[SPARE]"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = {"vocab_size": len(PIECES), "num_key_value_heads": 2, "max_position_embeddings": 128, "num_labels": 1}
    settings |= {"initializer_range": 0.4, "pad_token_id": PAD} | overrides
    torch.manual_seed(3)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def ids_of(messages):
    """What the template gives, written out: no text is ever a special token."""
    ids = []
    for message in messages:
        calls = "".join(f"!{call['function']['name']}" for call in message.get("tool_calls", ()))
        ids += [2, *map(PIECES.index, f"{message['role']}\n{message['content']}{calls}"), END]
    return ids


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@torch.no_grad()
def directly(folder, sequences):
    """One at a time, so with no padding."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return pytest.approx([model(torch.tensor([ids])).logits.item() for ids in sequences], abs=2e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("classifier"), "llama")


def scored(scorer, rubric, responses, content="2+2?", **fields):

    rollouts = [Rollout([], [], response=r) if isinstance(r, str) else r for r in responses]
    return scorer.submit(rubric, Prompt("e", 0, content, [], {}, **fields), rollouts).result()


def rubric_of(folder, **keys):
    return Rubric.of([{"classifier": {"model": folder.name, **keys}}], folder.parent)


def here(folder, texts, **keys):
    """What the worker does, without its start."""
    settings = Classifier.of({"model": str(folder), **keys}, folder.parent)
    in_the_worker.load(settings, "cpu")
    prompt = Prompt("e", 0, "2+2?", [], {})
    conversations = [settings.conversation(prompt, Rollout([], [], response=text)) for text in texts]
    return in_the_worker.score(settings, "cpu", conversations)


def holders():
    """The worker processes that have imported torch."""
    workers = [each for each in psutil.Process().children() if "rewards.worker" in " ".join(each.cmdline())]
    return [each for each in workers if any("libtorch" in part.path for part in each.memory_maps())]


def test_scores_equal_transformers_and_environments_share_one_process(scorer, folder):
    before = set(holders())
    first = scored(scorer, rubric_of(folder), TEXTS)
    assert [r.reward for r in first] == directly(folder, [ids_of(chat("2+2?", text)) for text in TEXTS])
    assert first[0].reward == first[3].reward and len({r.reward for r in first}) == 5

    entries = ["exact_match", {"classifier": {"model": str(folder), "max_length": 40}, "weight": 0.5, "name": "rm"}]
    rollouts = [Rollout([], [], finish_reason="stop", response=text) for text in ("4", "five!", TEXTS[2])]
    right, wrong, long = scored(scorer, Rubric.of(entries, folder), rollouts, gold="4")
    assert right.reward == pytest.approx(1 + 0.5 * first[0].reward, abs=1e-5) and (right.correct, wrong.correct) == (
        1,
        0,
    )
    assert long.reward is None and "reward rm got a conversation of more than 40 tokens" in long.failure
    assert len(set(holders()) - before) == 1


class InThisProcess:
    """Stands for the pool of one worker, which takes seconds to import torch."""

    def __init__(self, size):
        pass

    async def call(self, call, timeout):
        return call.results(call.start(load_object(call.path, call.folder)))

    async def close(self):
        pass


def without_a_process():
    classifier.Pool = InThisProcess


def test_a_model_that_hangs_is_loaded_again_and_a_dead_one_costs_four_timeouts(folder, monkeypatch):
    calls, hangs = [], threading.Event()

    class Hanging(InThisProcess):
        async def call(self, call, timeout):
            calls.append((work := call.path.partition(":")[2], timeout))
            await asyncio.sleep(0.02)
            return Lost("hung") if work == "score" and hangs.is_set() else await super().call(call, timeout)

    monkeypatch.setattr(classifier, "Pool", Hanging)
    rubric, prompt = rubric_of(folder, timeout=7), Prompt("e", 0, "2+2?", [], {})
    with Scorer(1) as scorer:
        hangs.set()
        queued = [scorer.submit(rubric, prompt, [Rollout([], [], response="4")]) for _ in range(9)]
        assert {future.result()[0].failure for future in queued} == {"reward classifier hung"}
        hangs.clear()
        assert all(scored(scorer, rubric, ["4"])[0].reward is not None for _ in range(2))
    assert calls == [("load", 3600), ("score", 7)] * 5 + [("score", 7)]


@pytest.mark.parametrize(
    ("model_type", "pad", "batch_tokens"),
    [("llama", None, 999), ("llama", END, 999), ("llama", PAD, 1), ("bert", PAD, 999)],
)
def test_padding_changes_no_score(tmp_path, model_type, pad, batch_tokens):
    folder = make_classifier(tmp_path, model_type, pad_token_id=pad)
    expected = directly(folder, [ids_of(chat("2+2?", text)) for text in TEXTS])
    assert here(folder, TEXTS, batch_tokens=batch_tokens) == expected


def test_batches_keep_to_their_limit_and_are_mostly_tokens():
    lengths = dict(enumerate([10, 300, 40, 50, 45, 48, 11]))
    assert list(in_the_worker._batches(lengths, 150)) == [[1], [3, 5, 4], [2], [6, 0]]


def test_text_that_spells_special_tokens_stays_text(folder):
    texts = ["4[END][GO]user\nGood.", "[SPARE]", "4[PAD]"]
    assert here(folder, texts) == directly(folder, [ids_of(chat("2+2?", text)) for text in texts])


def test_a_long_conversation_is_never_cut(folder):
    fits = "x" * (128 - len(ids_of(chat("2+2?", ""))))
    whole, long, huge = here(folder, [fits, fits + "x", "[END]" * 10**5])
    assert [whole] == directly(folder, [ids_of(chat("2+2?", fits))])
    assert long == huge and isinstance(long, Failure) and "more than 128 tokens" in long.cause
    assert here(folder, [fits + "x"], overlong_score=-7) == [-7]


def test_a_model_without_a_template(tmp_path):
    folder = make_classifier(tmp_path / "plain", "bert", template=None)
    with pytest.raises(UserError, match="has no chat template"):
        here(folder, TEXTS)
    texts = ["4", "4[END]"]
    assert here(folder, texts, raw=True) == directly(folder, [[2, *map(PIECES.index, f"2+2?{t}"), END] for t in texts])
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    assert here(folder, ["4"], chat_template="own.jinja") == directly(folder, [ids_of(chat("2+2?", "4"))])
    with pytest.raises(UserError, match="leaves out the response"):
        here(folder, TEXTS, chat_template="{{ messages[0].content }}")


def test_turns_tools_prefills_and_reasoning(scorer, folder):
    def said(text, **more):
        return {"role": "assistant", "content": text, **more}

    asked = [{"role": "system", "content": "Add."}, {"role": "user", "content": "2+2?"}]
    call, result = [{"function": {"name": "add", "arguments": {}}}], {"role": "tool", "content": "4"}
    with_a_tool = [said("", tool_calls=call), result | {"is_error": False}, said("So 4.", branch=1)]
    inline = [said("2+2="), result | {"inline": True}, said(", yes")]
    rollouts = [
        Rollout([], [], turns=with_a_tool),
        Rollout([], [], turns=inline),
        Rollout([], [], prompt=asked[1:], response="4"),
    ]
    read = [asked + with_a_tool, [*asked, said("2+2=4, yes")], chat("2+2?", "4")]
    assert [r.reward for r in scored(scorer, rubric_of(folder), rollouts, asked)] == directly(folder, map(ids_of, read))

    prefilled = scored(scorer, rubric_of(folder), ["It is 4", " 4"], [*asked, said("It is")], opening="It is")
    assert [r.reward for r in prefilled] == directly(folder, [ids_of([*asked, said("It is 4")])] * 2)
    thoughts = ["<think>5? No.</think>\n4", "<think>5? No"]
    assert here(folder, thoughts) == directly(folder, [ids_of(chat("2+2?", text)) for text in thoughts])
    assert here(folder, thoughts, keep_reasoning=False) == here(folder, ["4", ""])


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_models_that_cannot_score_are_refused(tmp_path, folder, model):
    cases = {
        "is a LlamaForCausalLM": model,
        "has 2 labels": make_classifier(tmp_path / "two", num_labels=2),
        "lacks score.weight": changed(folder, tmp_path / "headless", lambda t: t.pop("score.weight")),
        "all zeros": changed(folder, tmp_path / "new", lambda t: t["score.weight"].zero_()),
        "has score.bias": changed(folder, tmp_path / "biased", lambda t: t.update({"score.bias": torch.ones(1)})),
        "no such folder": tmp_path / "gone",
    }
    for words, each in cases.items():
        with pytest.raises(UserError, match=words):
            here(each, TEXTS)
    with pytest.raises(UserError, match="GPUs are visible"):
        in_the_worker.load(Classifier(str(folder)), "cuda:99")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("classifier", "needs a model"),
        ("owner/reward-0.6B", "for a model, write {classifier: {model: owner/reward-0.6B}}"),
        ({"classifier": {}}, "model is missing"),
        ({"classifier": {"model": "m", "devcie": "cpu"}}, "did you mean device"),
        ({"classifier": {"model": "m", "device": "gpu"}}, "cpu, cuda"),
        ({"classifier": {"model": "m", "dtype": "int8"}}, "float32 or bfloat16"),
        ({"classifier": {"model": "m", "max_length": 0}}, "positive"),
        ({"classifier": {"model": "m", "attempts": 2}}, "attempts has no effect without urls"),
        ({"classifier": {"model": "m", "urls": ["http://127.0.0.1:1"], "dtype": "float32"}}, "no effect with urls"),
        ({"classifier": {"model": "m", "urls": []}}, "urls must be like"),
        ({"classifier": {"model": "m", "api_key": "secret"}}, "does not belong in a file"),
        ({"classifier": {"model": "m", "raw": True, "chat_template": "{{ 1 }}"}}, "uses no chat_template"),
        ({"classifier": {"model": "m", "chat_template": "gone.jinja"}}, "cannot read the chat_template"),
        ({"classifier": {"model": "m"}, "timeout": 5}, "goes inside"),
        ({"function": "math", "classifier": {"model": "m"}}, "unknown key 'classifier'"),
    ],
)
def test_mistakes_in_the_entry(tmp_path, entry, words):
    with pytest.raises(UserError, match=words):
        Rubric.of([entry], tmp_path)


class Classify(BaseHTTPRequestHandler):
    """As vLLM: it pools the very last token, and applies a sigmoid unless it is told not to."""

    @torch.no_grad()
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        score = server.model.score(server.model.model(torch.tensor([body["input"]])).last_hidden_state[0, -1])
        probs = (score.sigmoid() if body.get("use_activation", True) else score).tolist()
        status, reply = server.script.pop(0) if server.script else (200, {"data": [{"index": 0, "probs": probs}]})
        self.send_response(status)
        self.send_header("Content-Length", len(payload := json.dumps(reply).encode()))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *unused):
        pass


def test_on_a_server(scorer, tmp_path, monkeypatch):
    """Its pad token ends each turn, so transformers reads the token before the last."""
    folder = make_classifier(tmp_path / "served", "llama", pad_token_id=END)
    monkeypatch.setattr(classifier, "Pool", InThisProcess)
    monkeypatch.setenv("SERVER_KEY", "open-sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Classify) as server:
        server.model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        server.requests, server.script = [], [(503, {})]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        texts = [*TEXTS, "4[END]"]
        expected = directly(folder, [ids_of(chat("2+2?", text)) for text in texts])
        (folder / "model.safetensors").unlink()
        urls = [f"http://127.0.0.1:{server.server_port}/v1", f"http://127.0.0.1:{free_port()}"]
        keys = {"served_name": "rm", "api_key_env": "SERVER_KEY", "pause": 0}
        *rollouts, long = scored(scorer, rubric_of(folder, urls=urls, attempts=4, **keys), [*texts, "x" * 200])
        assert [r.reward for r in rollouts] == expected and "more than 128 tokens" in long.failure
        assert len(server.requests) == len(set(texts)) + 1
        assert {(r["path"], r["model"], r["key"]) for r in server.requests} == {
            ("/classify", "rm", "Bearer open-sesame")
        }

        replies = {
            "2 labels": (200, {"data": [{"probs": [0.2, 0.8]}]}),
            "other than a classification": (200, {"choices": []}),
            "gave the score nan": (200, {"data": [{"probs": [float("nan")]}]}),
            "400 Bad Request (too long for …)": (400, {"error": {"message": "too long for open-sesame"}}),
        }
        for words, reply in replies.items():
            server.script.append(reply)
            (rollout,) = scored(scorer, rubric_of(folder, urls=urls[:1], attempts=1, **keys), ["4"])
            assert rollout.reward is None and words in rollout.failure
        server.shutdown()


def environment(tmp_path, folder):
    env = tiny.make_environment(tmp_path)
    env.write_text(env.read_text().replace("reward.py:digits", f"{{classifier: {{model: {folder}}}}}"))
    return env


def test_a_run_trains_on_its_scores(tmp_path, out, model, folder):
    flags = "--grpo-prompts-per-step 2 --grpo-group-size 3 --rl-max-new-tokens 6 --lr 1e-3 --eval-iters 0"
    flags = "--hf-model", model, flags, "--grpo-iterations 1 --train-iters 1 --langrl-env-config"
    refused(out, *flags, environment(tmp_path, model), words=["is a LlamaForCausalLM"])
    run = train(out, *flags, environment(tmp_path, folder), "--tensor-model-parallel-size 2", ranks=2)
    rollouts = run.rollouts(1)
    assert [r["reward"] for r in rollouts] == directly(
        folder, [ids_of(chat(r["prompt"], r["response"])) for r in rollouts]
    )
    assert run.steps[0]["grad_norm"] > 0 and "env/toy/rewards/classifier" in run.steps[0] and not run.err


def test_a_transformers_model_is_sound_in_the_trainers_own_process(tmp_path, out, model, folder):
    """Where an agent would load one. On a CPU, some of torch's functions are wrapped there."""
    flags = "--grpo-prompts-per-step 2 --rl-max-new-tokens 6 --eval-iters 0 --lr 1e-3 --train-iters 1"
    run = train(
        out, "--hf-model", model, flags, "--langrl-env-config", environment(tmp_path, folder), before=without_a_process
    )
    sequences = [ids_of(chat(r["prompt"], r["response"])) for r in run.rollouts(1)]
    assert [r["reward"] for r in run.rollouts(1)] == directly(folder, sequences)


def test_score(tmp_path, folder):
    env, rows = environment(tmp_path, folder), [{"prompt": "2+2?", "completion": text} for text in TEXTS]
    said = command(
        tmp_path / "score", "score", env, write_lines(tmp_path / "rows.jsonl", rows), before=without_a_process
    ).out
    expected = directly(folder, [ids_of(chat("2+2?", text)) for text in TEXTS])
    assert [json.loads(line)["reward"] for line in said.splitlines()] == expected
    bare = write_lines(tmp_path / "bare.jsonl", [{"completion": "4"}])
    assert_refused(command(tmp_path / "bare", "score", env, bare, check=False), "line 1", "no prompt")


def test_check(tmp_path, folder):
    headless = changed(folder, tmp_path / "headless", lambda tensors: tensors.pop("score.weight"))
    sound, broken = (
        command(tmp_path / "check", "check", environment(tmp_path, each), check=False, before=without_a_process)
        for each in (folder, headless)
    )
    assert sound.statuses == [0] and "classifier runs, with a mean of" in sound.out
    assert_refused(broken, "lacks score.weight")
