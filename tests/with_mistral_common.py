"""Mistral's tokenizers where mistral-common is installed. `make test-oldest` installs it, and runs these."""

import shutil
from pathlib import Path

import mistral_common
import transformers

from tests import tiny
from tests.launcher import train


def test_a_model_with_tekken_json_trains_with_its_tokenizer_json(tmp_path, out, env):
    model = tiny.make_model(tmp_path / "model", "mistral")
    shutil.copy(Path(mistral_common.__file__).parent / "data" / "tekken_240911.json", model / "tekken.json")
    (model / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    assert type(transformers.AutoTokenizer.from_pretrained(model)).__name__ == "MistralCommonBackend"
    run = train(out, "--hf-model", model, "--langrl-env-config", env, "--train-iters 1 --lr 0 --rl-max-new-tokens 4")
    first = run.rollouts(1)[0]
    expected = tiny.make_tokenizer().apply_chat_template(
        [{"role": "user", "content": first["prompt"]}], add_generation_prompt=True
    )
    assert first["prompt_tokens"] == expected["input_ids"] and (out / "hf" / "iter_0000001" / "tekken.json").is_file()
