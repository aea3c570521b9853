"""Rebuilding trainer_state.json, held against the states that Trainer itself would have written."""

import json
import shutil

import pytest
import torch
from transformers import TrainerState

from ckpt_doctor import CheckpointError, latest, repair, scan
from tests.support.cases import FIXTURES, contents, copy_of
from tests.support.program import doctor

PLAIN, OLD = "hf-crash-tensor-plain", "hf4.38-crash-zero2-w2"


def state_of(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def truth(case):
    return json.loads((FIXTURES / case / "truth_trainer_state.json").read_text())


def assert_true_state(state, true):
    """total_flos is never printed. The rest is exact, or as exact as the log."""
    assert state.keys() == true.keys()
    assert state["log_history"] == [pytest.approx(entry, rel=1e-3) for entry in true["log_history"]]
    assert state["epoch"] == pytest.approx(true["epoch"], abs=0.005)
    exact = true.keys() - {"log_history", "epoch", "total_flos"}
    assert {name: state[name] for name in exact} == {name: true[name] for name in exact}


@pytest.fixture
def whole(tmp_path):
    return next(copy_of("hf-plain-llama", tmp_path).parent.glob("**/checkpoint-4"))


@pytest.mark.parametrize("case", [PLAIN, OLD])
def test_a_crash_gets_its_true_state_and_its_real_name(tmp_path, case):
    folder = copy_of(case, tmp_path)
    time = folder.stat().st_mtime_ns

    report = repair(folder, log=FIXTURES / case / "train.log", in_place=True)

    named = folder.with_name("checkpoint-4")
    assert (report.output, report.resume_from, report.errors) == (str(named), str(named), [])
    assert_true_state(state_of(named), truth(case))
    assert named.stat().st_mtime_ns == time
    assert next(cure for cure in report.cures if cure.sources).sources.keys() == truth(case).keys()
    before = contents(tmp_path)
    assert repair(folder, log=FIXTURES / case / "train.log", in_place=True).cures == []
    assert contents(tmp_path) == before


@pytest.mark.parametrize("case", [PLAIN, OLD])
def test_a_plan_and_a_copy_leave_the_input_alone(tmp_path, case):
    run, log = copy_of(case, tmp_path).parent, FIXTURES / case / "train.log"
    before = contents(run)

    plan = doctor("repair", run, "--log", log)
    done = doctor("repair", run, "--log", log, "-o", tmp_path / "mön copy", "--json")

    assert (plan.returncode, done.returncode, contents(run)) == (1, 0, before)
    assert f"ckpt-doctor repair {run} --log {log} --in-place" in plan.stdout
    assert {cure["status"] for cure in json.loads(done.stdout)["cures"]} == {"applied"}
    assert_true_state(state_of(tmp_path / "mön copy/checkpoint-4"), truth(case))
    copied = {name.removeprefix("tmp-") for name in before} | {"checkpoint-4/trainer_state.json"}
    assert contents(tmp_path / "mön copy").keys() == copied
    assert repair(tmp_path / "mön copy").cures == []


def test_wherever_the_file_is_cut_the_step_is_true_and_nothing_is_invented(whole):
    path = whole / "trainer_state.json"
    text, true = path.read_text(), state_of(whole)
    for length in range(0, len(text) - 2, 37):
        path.write_text(text[:length])
        assert "bad-trainer-state" in [finding.code for finding in scan(path).errors]

        assert not repair(path, in_place=True).errors

        state = state_of(whole)
        assert state.keys() == true.keys()
        assert (
            len(state["log_history"]) >= 3 and state["log_history"] == true["log_history"][: len(state["log_history"])]
        )
        for name in ("global_step", "train_batch_size", "logging_steps", "save_steps", "eval_steps", "max_steps"):
            assert state[name] == true[name], (length, name)


EDITS = {
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "bare tensor": lambda text: text.replace(
        "1.354015827178955", "tensor(1.354015827178955, device='cuda:0')"
    ).encode(),
    "quoted tensor": lambda text: text.replace("1.354015827178955", '"tensor(1.354015827178955)"').encode(),
    "quoted number": lambda text: text.replace("1.354015827178955", '"1.354015827178955"').encode(),
    "python's repr": lambda text: repr(json.loads(text)).encode(),
    "trailing comma": lambda text: text.replace('"trial_params": null', '"trial_params": null,').encode(),
    "comments": lambda text: ("// edited\n" + text.replace('  "max_steps"', '  // was 8\n  "max_steps"')).encode(),
    "float step": lambda text: text.replace('"global_step": 4', '"global_step": 4.0').encode(),
    "quoted step": lambda text: text.replace('"global_step": 4', '"global_step": "4"').encode(),
    "no step": lambda text: text.replace('"global_step": 4,', "").encode(),
    "no batch size": lambda text: text.replace('"train_batch_size": 3', '"train_batch_size": null').encode(),
    "own note": lambda text: text.replace("{", '{"note": "mine",', 1).encode(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_state_becomes_the_original_again(whole, edit):
    path, original = whole / "trainer_state.json", state_of(whole)
    edited = EDITS[edit](path.read_text())
    path.write_bytes(edited)
    assert {"bad-trainer-state", "non-standard-json"} & {finding.code for finding in scan(whole).findings}

    assert not repair(whole, in_place=True).errors

    assert state_of(whole) == original
    assert (whole / "trainer_state.json.bak").read_bytes() == edited


def test_a_typo_in_the_middle_does_not_cost_the_rest_unasked(whole):
    path = whole / "trainer_state.json"
    path.write_text(path.read_text().replace('"step": 3', '"step" 3'))

    [cure] = repair(path, in_place=True).cures

    assert cure.status == "needs-allow-lossy"
    line = path.read_text().partition('"step" 3')[0].count("\n") + 1
    assert f"line {line} " in cure.loses[0]
    assert repair(path, in_place=True, allow_lossy=True).resume_from == str(whole)


def test_the_copy_of_one_checkpoint_still_finds_the_best_beside_the_original(whole, tmp_path):
    state = state_of(whole) | {"best_model_checkpoint": "input/checkpoint-2"}
    (whole / "trainer_state.json").write_text(json.dumps(state))

    repair(whole, output=tmp_path / "copy")

    assert state_of(tmp_path / "copy")["best_model_checkpoint"] == str(whole.with_name("checkpoint-2"))
    assert repair(tmp_path / "copy").cures == []


def test_a_token_count_per_rank_is_summed_and_nan_becomes_null(whole):
    state = state_of(whole) | {"num_input_tokens_seen": [100, 23]}
    state["log_history"][0]["loss"] = float("nan")
    (whole / "trainer_state.json").write_text(json.dumps(state))

    repair(whole, in_place=True)

    loaded = TrainerState.load_from_json(whole / "trainer_state.json")
    assert (loaded.num_input_tokens_seen, loaded.log_history[0]["loss"]) == (123, None)


def test_a_state_can_be_written_for_an_older_release(whole):
    assert not repair(whole, transformers="4.38", in_place=True).errors

    assert repair(whole, transformers="4.38").cures == []
    assert state_of(whole).keys() == truth(OLD).keys()


def test_an_adapter_has_no_config_so_its_arguments_tell_the_release(tmp_path):
    folder = next(copy_of("hf-zero3-w3-lora", tmp_path).parent.glob("**/checkpoint-4"))
    true = state_of(folder)
    (folder / "trainer_state.json").unlink()

    assert not repair(folder, in_place=True).errors

    assert (state_of(folder).keys(), state_of(folder)["global_step"]) == (true.keys(), 4)


def test_a_later_checkpoint_gives_an_earlier_one_its_history(whole):
    earlier = whole.with_name("checkpoint-2")
    true = state_of(earlier)
    (earlier / "trainer_state.json").write_text("")

    repair(earlier, in_place=True)

    for name in ("log_history", "best_metric", "best_global_step", "global_step", "epoch"):
        assert state_of(earlier)[name] == true[name]


@pytest.mark.parametrize("name", ["copy", "checkpoint-3"])
def test_a_renamed_folder_gets_the_step_of_its_optimizer(tmp_path, name):
    folder = copy_of(PLAIN, tmp_path)
    folder = folder.rename(folder.with_name(name))

    repair(folder, in_place=True)

    assert state_of(folder)["global_step"] == 4


def test_the_log_of_another_run_is_not_used(tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    (tmp_path / "log").write_bytes((FIXTURES / PLAIN / "train.log").read_bytes().replace(b"'3.641'", b"'2.5'"))

    report = repair(folder, log=tmp_path / "log", in_place=True)

    assert state_of(folder)["log_history"] == truth(PLAIN)["log_history"][:2]
    assert any("left out" in note for cure in report.cures for note in cure.notes)


@pytest.mark.parametrize("allow_lossy", [False, True])
def test_a_save_killed_before_its_optimizer_never_looks_whole(tmp_path, allow_lossy):
    folder = copy_of(PLAIN, tmp_path)
    (folder / "optimizer.pt").unlink()

    report = repair(folder, in_place=True, allow_lossy=allow_lossy)

    assert (folder / "trainer_state.json").exists() == allow_lossy
    assert report.resume_from == latest(folder.parent).path == str(folder.with_name("checkpoint-2"))


def test_a_temporary_folder_with_a_lost_rank_keeps_its_name(tmp_path):
    folder = copy_of(OLD, tmp_path)
    next(folder.glob("global_step4/*rank_1*")).unlink()

    done = doctor("repair", folder.parent, "--in-place")

    assert (done.returncode, folder.exists()) == (1, True)
    assert "stays unfinished" in " ".join(done.stdout.split())


def test_a_temporary_folder_never_replaces_a_checkpoint(tmp_path):
    folder = copy_of(OLD, tmp_path)
    shutil.copytree(folder, folder.with_name("checkpoint-4"))

    assert "keeps its name" in repair(folder, in_place=True).remarks[0]
    assert folder.exists()


def test_the_mark_of_a_just_in_time_save_goes_once_all_is_there(whole):
    (whole / "checkpoint-is-incomplete.txt").write_text("Checkpoint started at step 4 and in progress...")
    assert latest(whole.parent).step == 2

    repair(whole, in_place=True)

    assert latest(whole.parent).step == 4


def test_a_file_that_is_no_log_is_refused(whole):
    with pytest.raises(CheckpointError, match="no line as Trainer prints"):
        repair(whole, log=whole / "config.json")


@pytest.mark.parametrize("value", [None, "x", -1, 1e308, 10**400, [[]], [{"step": "x", "loss": []}], {"a": 1}, True])
def test_no_value_in_any_field_of_a_neighbour_or_the_file_is_a_crash(tmp_path, value):
    folder = copy_of(PLAIN, tmp_path)
    previous = folder.with_name("checkpoint-2")
    state = state_of(previous)
    for name in state:
        (previous / "trainer_state.json").write_text(json.dumps(state | {name: value}))
        (folder / "trainer_state.json").write_text(json.dumps({name: value}))

        report = repair(folder / "trainer_state.json", log=FIXTURES / PLAIN / "train.log", in_place=True)

        assert not report.errors, name


@pytest.mark.parametrize("case", [PLAIN, OLD])
def test_a_log_that_is_found_later_still_fills_the_history(tmp_path, case):
    run, log = copy_of(case, tmp_path).parent, FIXTURES / case / "train.log"
    repair(run, in_place=True)

    repair(run, log=log, in_place=True)

    assert_true_state(state_of(run / "checkpoint-4"), truth(case))
    assert repair(run, log=log).cures == []


def change_arguments(folder, **fields):
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    vars(arguments).update(fields)
    torch.save(arguments, folder / "training_args.bin")


def test_the_checkpoint_of_an_earlier_run_gives_nothing(tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    change_arguments(folder.with_name("checkpoint-2"), seed=1234)

    repair(folder, in_place=True)

    assert (state_of(folder)["log_history"], state_of(folder)["total_flos"]) == ([], 0)


def test_a_run_that_was_resumed_with_other_arguments_has_its_new_length(tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    change_arguments(folder, max_steps=80, learning_rate=0.5)

    report = repair(folder, in_place=True)

    assert state_of(folder)["max_steps"] == 80
    assert any("another learning_rate" in note for cure in report.cures for note in cure.notes)


def test_the_name_of_a_state_that_is_gone_leads_to_its_folder(tmp_path):
    folder = copy_of(PLAIN, tmp_path)

    with pytest.raises(CheckpointError) as raised:
        repair(folder / "trainer_state.json")

    assert raised.value.finding.help.endswith(f"ckpt-doctor repair {folder}")


def json_lines(history, **more):
    return "".join(json.dumps({key: entry[key] for key in entry if key != "step"} | more) + "\n" for entry in history)


@pytest.mark.parametrize("more", [{"throughput": "0.00"}, {"loss_scale": "1.0"}])
def test_a_json_lines_log_tells_no_release_and_doubles_no_step(tmp_path, more):
    folder, history = copy_of(PLAIN, tmp_path), truth(PLAIN)["log_history"]
    for name in ("config.json", "generation_config.json", "training_args.bin"):
        (folder / name).unlink(missing_ok=True)
    earlier = state_of(folder.with_name("checkpoint-2"))
    del earlier["best_global_step"]  # As before transformers 4.50.
    (folder.with_name("checkpoint-2") / "trainer_state.json").write_text(json.dumps(earlier))
    (tmp_path / "log.jsonl").write_text(json_lines(history, **more))

    repair(folder, log=tmp_path / "log.jsonl", in_place=True)

    assert "best_global_step" not in state_of(folder)
    assert [(entry["step"], entry["loss"]) for entry in state_of(folder)["log_history"]] == [
        (entry["step"], entry["loss"]) for entry in history
    ]


def test_a_launchers_own_keys_stay_out_of_the_history(tmp_path):
    folder, history = copy_of(PLAIN, tmp_path), truth(PLAIN)["log_history"]
    launchers = {"total_steps": truth(PLAIN)["max_steps"], "eval_loss": None, "elapsed_time": "0:00:01"}
    lines = [json_lines([entry], current_steps=entry["step"], **launchers) for entry in history]
    (tmp_path / "trainer_log.jsonl").write_text("".join(lines))

    repair(folder, log=tmp_path / "trainer_log.jsonl", in_place=True)

    assert state_of(folder)["log_history"] == history


def test_a_tidied_state_keeps_its_whole_history(tmp_path):
    folder = copy_of(PLAIN, tmp_path).with_name("checkpoint-2")
    state = state_of(folder)
    history = [{"step": step, "loss": 1 / step} for step in range(1, 1000)] + [{"step": 1000, "loss": float("nan")}]
    (folder / "trainer_state.json").write_text(json.dumps(state | {"log_history": history}))

    repair(folder, in_place=True)

    assert state_of(folder) == state | {"log_history": [*history[:-1], {"step": 1000, "loss": None}]}
