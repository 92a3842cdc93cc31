"""Starting from block FP8 and MXFP4, against transformers' own dequantising and against numbers worked out here."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatron_rl.errors import UserError
from megatron_rl.models.huggingface import open_model
from tests import families, oracle
from tests.launcher import command, train
from tests.test_families import UNCHANGED, assert_bit_equal, import_and_compare_logits, stored
from tests.test_mistakes import assert_refused

ROWS, COLUMNS = 16, 10  # neither divides every side
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}


def rewrite(folder, tensors, quantisation):
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantisation} if quantisation else {}))
    )
    return folder


def in_fp8(tmp_path):
    """A quantised model, and the same numbers unquantised."""
    folders = [families.make(tmp_path / name, "deepseek_v3") for name in ("quantised", "plain")]
    quantised, plain = stored(folders[0]), stored(folders[1])
    for name in [name for name in plain if "_proj" in name]:
        weight = plain[name] = plain[name].clone()
        values = quantised[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        scales = quantised[f"{name}_scale_inv"] = torch.empty(-(-len(weight) // ROWS), -(-weight.shape[1] // COLUMNS))
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = slice(row * ROWS, (row + 1) * ROWS), slice(column * COLUMNS, (column + 1) * COLUMNS)
            scales[row, column] = weight[block].abs().max() / 448
            values[block] = (weight[block] / scales[row, column]).to(values.dtype)
            weight[block] = values[block].float() * scales[row, column]
    return rewrite(folders[0], quantised, FP8), rewrite(folders[1], plain, None)


def in_mxfp4(tmp_path):
    folders = [families.make(tmp_path / name, "gpt_oss", intermediate_size=64) for name in ("quantised", "plain")]
    quantised, plain = stored(folders[0]), stored(folders[1])
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = quantised.pop(name).shape
        blocks = quantised[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = quantised[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return rewrite(folders[0], quantised, {"quant_method": "mxfp4"}), rewrite(folders[1], plain, None)


@pytest.mark.parametrize("make", [in_fp8, in_mxfp4])
def test_a_run_starts_from_the_dequantised_weights_and_exports_them_plain(out, tmp_path, recorded, make):
    quantised, plain = make(tmp_path)
    import_and_compare_logits(out, plain, recorded, "--hf-model", quantised)
    command(tmp_path / "converted", "export --dtype float32", quantised, tmp_path / "converted")
    assert_bit_equal(tmp_path / "converted", plain)
    for folder in (out / "hf" / "iter_0000001", tmp_path / "converted"):
        torch.testing.assert_close(stored(folder), stored(plain), rtol=0, atol=0)  # an update makes 0 of MXFP4's −0
        assert not hasattr(oracle.load(folder).config, "quantization_config")
    assert open_model(str(quantised)).fingerprint() == open_model(str(plain)).fingerprint()


@pytest.mark.parametrize(
    ("lost", "quantisation", "words"),
    [
        ("_scale_inv", FP8, "is in FP8, and has no scales"),
        ("nothing", None, "config.json has no quantization_config"),
        ("nothing", FP8 | {"weight_block_size": [128, 128]}, "does not fit the quantization_config"),
        ("nothing", FP8 | {"weight_block_size": None}, "weight_block_size is None"),
        ("nothing", {"quant_method": "mxfp4"}, "does not fit the quantization_config"),
        ("nothing", {"quant_method": "compressed-tensors"}, "quant_method compressed-tensors"),
    ],
)
def test_files_that_would_give_other_numbers_are_refused(tmp_path, lost, quantisation, words):
    folder, _ = in_fp8(tmp_path)
    rewrite(folder, {name: each.clone() for name, each in stored(folder).items() if lost not in name}, quantisation)
    with pytest.raises(UserError, match=words):
        open_model(str(folder)).tensor("model.layers.0.mlp.up_proj.weight")


def test_a_model_that_was_dequantised_but_still_says_so_is_read_as_it_is(tmp_path):
    _, plain = in_fp8(tmp_path)
    name, tensors = "model.layers.0.mlp.up_proj.weight", {name: each.clone() for name, each in stored(plain).items()}
    assert torch.equal(open_model(str(rewrite(plain, tensors, FP8))).tensor(name), tensors[name])


def test_vllm_is_not_left_to_run_the_quantised_model(out, tmp_path, env):
    flags = "--hf-model", in_mxfp4(tmp_path)[0], "--langrl-env-config", env, UNCHANGED, "--rl-generator vllm"
    assert_refused(train(out, *flags, check=False), "megatron-rl export")
