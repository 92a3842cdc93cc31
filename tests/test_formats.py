"""What earlier releases stored still opens, and what a later one stored is refused."""

import json
import shutil
import tarfile

import pytest

from megatron_rl.storage.files import FORMAT
from tests import oracle
from tests.launcher import Run, command, read_lines, write_lines
from tests.stored_runs import FOLDER
from tests.test_layouts import LAYOUT_DEPENDENT, assert_same_record, exported, weights
from tests.test_mistakes import assert_refused


def unpack(version, folder):
    with tarfile.open(FOLDER / f"format_{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return "train", (folder / "flags.txt").read_text(), "--rl-output-dir run"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_exports_replays_and_continues(tmp_path, version):
    flags = unpack(version, tmp_path)
    command(tmp_path / "log", "export run exported --hf-model model")
    assert weights(tmp_path / "exported").keys() == weights(tmp_path / "model").keys()
    replay = "train --hf-model model --rl-replay-rollouts run --train-iters 1 --lr 0 --rl-output-dir replay"
    assert command(tmp_path / "replay", replay).steps[0]["rl/logprob_mismatch_max"] < 1e-4

    run, whole = command(tmp_path / "run", *flags), Run(tmp_path / "whole", [], [], [])
    assert "checkpoint of step 1" in run.out and "change " not in run.out
    assert [line["bank/restored_groups"] for line in run.steps] == [0, 0, 2, 2]
    # Later releases may add metrics, and a step that comes from the bank has none of the engine's.
    names = [[name for name in line if not name.startswith("throughput/engine_")] for line in whole.metrics]
    for each in (run, whole):
        known = [{name: line[name] for name in own} for line, own in zip(each.metrics, names, strict=True)]
        write_lines(each.folder / "metrics.jsonl", known)
    assert_same_record(run, whole, (*LAYOUT_DEPENDENT, "bank/", "rl/logprob_mismatch"))
    oracle.assert_same_tensors(exported(run, 4), exported(whole, 4))


def test_a_checkpoint_without_the_runs_state_continues_from_its_step(tmp_path):
    flags = unpack(1, tmp_path)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "iter_0000001" / "megatron_rl")
    (tmp_path / "run" / "checkpoints" / "run.json").unlink()
    run = command(tmp_path / "run", *flags)
    assert "checkpoint of step 1" in run.out and [line["iteration"] for line in run.steps] == [1, 2, 3, 4]


def test_later_formats_and_damage_are_refused_and_nothing_is_removed(tmp_path):
    flags = unpack(1, tmp_path)  # it has no manifest, which would notice the damage first
    state = tmp_path / "run" / "checkpoints" / "iter_0000001" / "megatron_rl"
    for path, damage, words in (
        (state / "state.json", lambda text: json.dumps(json.loads(text) | {"format": FORMAT + 1}), "upgrade"),
        (state / "state.json", lambda text: text[:50], "cannot read"),
        (state / "state.json", lambda text: "{}", "damaged"),
        (state / "collection_0.jsonl", lambda text: text[:-50], "cannot read"),
        (state / "collection_0.jsonl", lambda text: text.splitlines(keepends=True)[0], "1 groups"),
    ):
        whole = path.read_text()
        path.write_text(damage(whole))
        run = command(tmp_path / "run", *flags, check=False)
        assert run.statuses == [2] and path.name in run.err.splitlines()[-1] and words in run.err.splitlines()[-1]
        path.write_text(whole)
    assert len(command(tmp_path / "run", *flags).steps) == 4
    file = tmp_path / "run" / "rollouts" / "iter_0000001.jsonl"
    write_lines(file, [line | {"format": FORMAT + 1} for line in read_lines(file)])
    replay = "train --hf-model model --rl-replay-rollouts run --train-iters 1 --lr 0"
    assert_refused(command(tmp_path / "replay", replay, check=False), "line 1", "upgrade")
