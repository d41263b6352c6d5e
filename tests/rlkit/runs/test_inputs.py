"""A run records the files that it reads, and stores the named files and its model."""

import json
import os
import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.stats
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, CheckpointCallback
from stable_baselines3.common.noise import NormalActionNoise

import rlkit
from rlkit.experiments.study import Arm, Lab
from rlkit.runner import training
from rlkit.runs.directory import RunDirectory
from rlkit.runs.inputs.native import list_model_files
from rlkit.runs.inputs.observer import InputObserver
from rlkit.runs.inputs.stored import StoredInputs, read_arm_settings, read_manifest
from rlkit.runs.object_fingerprint import capture_callback_attributes
from rlkit.workers.local import LocalProcesses
from tests.support import ROOT
from tests.support.file_envs import MODEL_FILES, write_model
from tests.support.inline_workers import inline_workers  # noqa: F401

pytestmark = pytest.mark.usefixtures("inline_workers")

MODULE = "tests.support.file_envs"
TABULAR = {"steps": 4, "eval_episodes": 1, "agent.algorithm": "q"}
PPO = {"steps": 8, "eval_episodes": 1, "env.max_episode_steps": 1}
PPO |= {"agent": {"num_envs": 1, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [4]}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_recipe(env="FileReward", base=TABULAR, **settings):
    return base | {"env.id": f"{MODULE}:{env}"} | {f"env.{k}": v for k, v in settings.items()}


def train(recipe, out="run", **kwargs):
    return rlkit.train(recipe, out=out, progress=False, **kwargs)


def evaluate_return(run, **kwargs):
    return rlkit.evaluate(run, episodes=1, trust=True, progress=False, **kwargs).mean_return


def write_files(value, *names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{value}\n")


def run_study(recipes, seeds=1):
    """Return the evaluation returns by arm, and the reasons for failures."""
    with Lab.open(Path("study"), "files", 1, None, progress=False) as lab:
        arms = lab.train([Arm(name, recipe) for name, recipe in recipes.items()], seeds)
    returns = {name: [run.evaluation["mean_return"] for run in runs] for name, runs in arms.items()}
    return returns, lab.failed


def count_runs():
    return len(list(Path("study").rglob("run.json")))


def count_arms(*runs):
    return len(set(map(repr, read_arm_settings([RunDirectory(Path(run)) for run in runs]))))


def list_inputs(run="run"):
    return set(read_manifest(Path(run, "inputs.json")))


FILE_ARMS = {
    "named.txt": make_recipe(path="named.txt"),
    "dataset/part.txt": make_recipe(path="dataset/"),
    "bare/part.txt": make_recipe(path="bare"),
    "noextension": make_recipe(path="noextension"),
    "default.txt": make_recipe(),
    "registered.txt": make_recipe("Registered-v0"),
    "attribute.txt": make_recipe("ClassAttribute"),
    "lazy.txt": make_recipe("LazyReward"),
    "first.value": make_recipe("GlobReward"),
}


def test_study_retrains_only_arms_whose_inputs_changed(capsys):
    write_files(1, *FILE_ARMS)
    assert run_study(FILE_ARMS) == ({name: [1] for name in FILE_ARMS}, {})
    write_files(7, *FILE_ARMS)
    assert run_study(FILE_ARMS) == ({name: [7] for name in FILE_ARMS}, {})
    assert "default.txt has changed" in capsys.readouterr().err
    write_files(1, "default.txt", "named.txt", "unrelated.txt")
    write_files(2, "dataset/added.txt", "second.value")
    expected = {name: [7] for name in FILE_ARMS} | {"default.txt": [1], "named.txt": [1]}
    expected |= {"dataset/part.txt": [9], "first.value": [9]}
    assert run_study(FILE_ARMS) == (expected, {})
    assert count_runs() == 2 * len(FILE_ARMS) + 2


@pytest.mark.parametrize("file", ["named.txt", "default.txt", "lazy.txt"])
def test_edit_during_study_fails_later_seeds(file, monkeypatch):
    write_files(1, file)
    execute = LocalProcesses.execute

    def execute_then_edit(*args):
        reason = execute(*args)
        write_files(7, file)
        return reason

    monkeypatch.setattr(LocalProcesses, "execute", execute_then_edit)
    returns, failed = run_study({"arm": FILE_ARMS[file]}, seeds=2)
    assert returns == {"arm": [1]}
    assert f"{file} changed while the study ran" in failed["runs/arm/seed-1"]
    assert run_study({"arm": FILE_ARMS[file]}, seeds=2) == ({"arm": [7, 7]}, {})


def test_concurrent_runs_with_different_inputs_are_not_pooled(monkeypatch):
    write_files(1, "default.txt")
    execute = LocalProcesses.execute

    def execute_without_start_check(backend, job, expected_digests):
        reason = execute(backend, job, {})
        write_files(7, "default.txt")
        return reason

    monkeypatch.setattr(LocalProcesses, "execute", execute_without_start_check)
    returns, failed = run_study({"arm": make_recipe()}, seeds=2)
    assert (returns, list(failed)) == ({"arm": [1]}, ["runs/arm/seed-1"])
    assert run_study({"arm": make_recipe()}, seeds=2) == ({"arm": [7, 7]}, {})


def read_constant():
    return {"value": float(Path("constant.txt").read_text())}


def test_computations_and_extra_evaluations_track_their_inputs():
    write_files(1, "default.txt")
    arm = Arm("arm", make_recipe(), scorings={"test": {"overrides": {"env.path": "test.txt"}}})
    for value in 2, 3:
        write_files(value, "constant.txt", "test.txt")
        with Lab.open(Path("study"), "files", 1, None, progress=False) as lab:
            assert lab.compute(read_constant, {"only": {}}) == {"only": {"value": value}}
            assert lab.train([arm], 1)["arm"][0].scores("test")["mean_return"] == value
    assert count_runs() == 1


def test_search_restarts_after_input_changes():
    options = {"search": {"agent.gamma": "0.5..0.9"}, "finalists": 1, "seeds": 1, "prune": False}
    for value in 1, 7:
        write_files(value, "default.txt")
        assert rlkit.tune(make_recipe(), 1, out="search", workers=1, **options).score == value


def test_moved_project_reuses_its_runs(tmp_path, monkeypatch):
    Path("before").mkdir()
    monkeypatch.chdir("before")
    write_files(1, "named.txt", "default.txt")
    run_study({"named": make_recipe(path=Path("named.txt").absolute()), "default": make_recipe()})
    monkeypatch.chdir(shutil.copytree(tmp_path / "before", tmp_path / "after"))
    write_files(7, "default.txt")
    arms = {"named": make_recipe(path=Path("named.txt").absolute()), "default": make_recipe()}
    assert run_study(arms) == ({"named": [1], "default": [7]}, {})
    assert count_runs() == 3


def test_file_opened_for_writing_is_not_an_input():
    write_files(1, "default.txt", "mine.log")
    arms = {"arm": make_recipe(log_file="mine.log")}
    assert run_study(arms) == run_study(arms)
    run = Path("study/runs/arm/seed-0")
    assert (count_runs(), list_inputs(run)) == (1, {"default.txt"})
    rows = Path("mine.log").read_text().count("row")
    rlkit.resume(run, steps=8, trust=True, progress=False)
    assert Path("mine.log").read_text().count("row") >= rows + 4
    assert not list(run.rglob("mine.log"))


def test_run_killed_before_first_checkpoint_does_not_redirect_its_log(monkeypatch):
    write_files(1, "default.txt", "mine.log")
    with monkeypatch.context() as patch:
        patch.setattr(training, "train_to_end", lambda *_: shutil.copytree("run", "killed"))
        train(make_recipe(log_file="mine.log"))
    write_files(2, "mine.log")
    rlkit.resume("killed", trust=True, progress=False)
    assert Path("mine.log").read_text().count("row") >= 4


def test_subprocess_output_is_not_an_input():
    train(make_recipe("ExternalSimulator"))
    assert list_inputs() == set()


def test_copy_keeps_mode_and_unnamed_file_is_not_copied():
    write_files(1, "token", "attribute.txt")
    Path("token").chmod(0o600)
    train(make_recipe(path="token"), "named")
    train(make_recipe("ClassAttribute"), "unnamed")
    assert stat.S_IMODE(Path("named/data/env.path/token").stat().st_mode) == 0o600
    assert list_inputs("unnamed") == {"attribute.txt"}
    assert not Path("unnamed/data").exists()


@pytest.mark.parametrize(("file", "subject"), [("named.txt", "env.path"), ("lazy.txt", "lazy.txt")])
def test_resuming_finished_run_reports_changed_input(file, subject, capsys):
    write_files(1, file)
    train(FILE_ARMS[file])
    train(FILE_ARMS[file], resume=True)
    assert capsys.readouterr().err == ""
    write_files(7, file)
    assert train(FILE_ARMS[file], resume=True).evaluation.mean_return == 1
    assert f"{subject} has changed" in capsys.readouterr().err


def test_eval_and_compare_detect_changed_unnamed_input(capsys):
    write_files(1, "default.txt")
    train(make_recipe(), "a")
    train(make_recipe(), "b", seed=1)
    write_files(7, "default.txt")
    train(make_recipe(), "c", seed=2)
    assert evaluate_return("a") == 7
    assert "default.txt has changed" in capsys.readouterr().err
    table = rlkit.compare(["a", "b", "c"], out="report").table
    assert sorted(row["mean"] for row in table if row["metric"] == "mean_return") == [1, 7]


def test_edit_during_training_is_reported(capsys):
    write_files(1, "default.txt")
    # A thread that predates the run stands in for the user's editor.
    with ThreadPoolExecutor(1) as editor:
        editor.submit(int).result()
        train(
            make_recipe(), watcher=lambda _: editor.submit(write_files, 7, "default.txt").result()
        )
    assert "default.txt has changed during this run" in capsys.readouterr().err


def test_seeds_that_sample_different_files_form_one_arm():
    write_files(1, *(f"levels/{index}.txt" for index in range(1000)))
    runs = [train(make_recipe("SampledLevel"), f"{seed}", seed=seed).run for seed in range(2)]
    assert list_inputs(runs[0]) != list_inputs(runs[1])
    assert count_arms(*runs) == 1


CACHING_MODULE = f"""
import functools, pathlib
from {MODULE} import FileReward

OFFSET = float(pathlib.Path("imported.txt").read_text())

@functools.cache
def load_value():
    return float(pathlib.Path("cached.txt").read_text())

class CachedReward(FileReward):
    def read_value(self):
        return OFFSET + load_value()
"""


def test_cached_and_import_time_reads_are_inputs_of_later_runs(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    write_files(1, "cached.txt", "imported.txt")
    Path("reads_on_import.py").write_text(CACHING_MODULE)
    recipe = TABULAR | {"env.id": "reads_on_import:CachedReward"}
    import_module("reads_on_import").CachedReward()
    train(recipe)
    assert list_inputs() == {"cached.txt", "imported.txt"}


def test_reads_in_environment_worker_processes_are_inputs():
    write_files(1, "worker.txt")
    recipe = make_recipe("WorkerOnlyReader", PPO, parent_pid=os.getpid())
    train(recipe, threads=2, overrides={"agent.num_envs": 2})
    assert list_inputs() == {"worker.txt"}


def read_in_thread_pool(path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(np.load, path).result()


def read_with_sqlite(path):
    with closing(sqlite3.connect(path, uri=True)) as connection:
        connection.execute("SELECT 1")


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("a.npy", np.load),
        ("a.npy", np.fromfile),
        ("a.npy", np.memmap),
        ("a.csv", pd.read_csv),
        ("a.parquet", pd.read_parquet),
        ("a.parquet", lambda path: import_module("pyarrow.parquet").read_table(path)),
        ("a.parquet", lambda path: import_module("polars").scan_parquet(source=path)),
        ("a.csv", lambda path: import_module("polars").read_csv(path)),
        ("a.safetensors", lambda path: safetensors.numpy.load_file(path)),
        ("a.db", read_with_sqlite),
        ("a.db", lambda path: read_with_sqlite(f"file:{path}?mode=ro")),
        ("a.parquet", lambda path: import_module("pyarrow.dataset").dataset(path)),
        ("a.npy", read_in_thread_pool),
    ],
)
def test_library_reads_are_observed(file, read):
    np.save("a.npy", np.ones(2))
    safetensors.numpy.save_file({"a": np.ones(2)}, "a.safetensors")
    pd.DataFrame({"a": [1]}).to_csv("a.csv")
    pd.DataFrame({"a": [1]}).to_parquet("a.parquet")
    Path("a.db").touch()
    with InputObserver({}) as observer:
        read(file)
    assert set(observer.build_manifest([])) == {file}


def test_named_paths_are_inputs_without_an_observed_read():
    write_files(1, "native.bin", "tree/leaf", "fast")
    strings = {"env.file": "native.bin", "env.directory": "tree/", "env.mode": "fast"}
    with InputObserver(strings) as observer:
        assert set(observer.build_manifest([])) == {"env.file", "env.directory"}


def test_model_files_include_all_assets_and_nothing_else():
    write_model()
    write_files(1, "model/unused.xml")
    assert list_model_files("model/scene.xml") == {f"{Path.cwd()}/model/{n}" for n in MODEL_FILES}
    mesh = '<collision><geometry><mesh filename="package://robot/link.obj"/></geometry></collision>'
    compiler = '<mujoco><compiler meshdir="meshes" strippath="true"/></mujoco>'
    Path("model/robot.urdf").write_text(f'<robot>{compiler}<link name="a">{mesh}</link></robot>')
    assert f"{Path.cwd()}/model/meshes/link.obj" in list_model_files("model/robot.urdf")


MODEL_RECIPES = {
    "named": make_recipe("MassTask", PPO, mjcf="model/scene.xml"),
    "inline": make_recipe("InlineMassTask", PPO),
    "spec": make_recipe("SpecMassTask", PPO),
    "plain": make_recipe("MassEnv", PPO),
    "gymnasium": make_recipe("GymnasiumMassEnv", PPO),
    "xml_file": make_recipe("GymnasiumMassEnv", PPO, xml_file="./model/scene.xml"),
}


@pytest.mark.parametrize("recipe", MODEL_RECIPES.values(), ids=MODEL_RECIPES)
def test_run_uses_stored_model_after_edit_or_deletion(recipe, capsys):
    write_model()
    assert train(recipe).evaluation.mean_return == evaluate_return("run") == pytest.approx(3)
    assert "Since" not in capsys.readouterr().err
    write_model(link_mass=5)
    assert evaluate_return("run") == pytest.approx(3)
    assert "meshes/link.obj changed on disk" in capsys.readouterr().err
    assert train(recipe, "edited", seed=1).evaluation.mean_return == pytest.approx(7)

    shutil.rmtree("model")
    run = Path(shutil.move("run", "moved"))
    recipe_text = (run / "recipe.toml").read_text()
    repeated = train(run / "recipe.toml", "repeated", trust=True)
    assert (count_arms(run, "repeated"), count_arms(run, "edited")) == (1, 2)
    resumed = rlkit.resume(run, steps=16, trust=True, progress=False)
    assert resumed.evaluation.mean_return == repeated.evaluation.mean_return == pytest.approx(3)
    assert (run / "recipe.toml").read_text() == recipe_text.replace("steps = 8", "steps = 16", 1)
    assert RunDirectory(run).describe_history() == ["from step 8: steps = 16"]
    shutil.rmtree(run)
    assert evaluate_return("repeated") == pytest.approx(3)


def test_study_retrains_after_include_changes_and_override_selects_edited_model():
    write_model()
    arms = {"arm": MODEL_RECIPES["named"]}
    assert run_study(arms)[0]["arm"] == pytest.approx([3])
    body = Path("model/parts/body.xml")
    body.write_text(body.read_text().replace('density="6"', 'density="30"'))
    assert run_study(arms)[0]["arm"] == pytest.approx([7])
    overrides = {"env.mjcf": "model/scene.xml"}
    assert evaluate_return("study/runs/arm/seed-0", overrides=overrides) == pytest.approx(7)


class SetEntropy(BaseCallback):
    def __init__(self, value):
        super().__init__()
        self._value, self.steps_seen = value, []

    def _on_step(self):
        self.steps_seen.append(self.num_timesteps)
        self.model.ent_coef = self._value(1) if callable(self._value) else self._value
        return True


def test_callback_arguments_distinguish_arms():
    recipe, reused = PPO | {"env.id": "CartPole-v1"}, SetEntropy(0.0)

    def train_with(name, callback):
        saver = CheckpointCallback(100, save_path=f"checkpoints/{name}")
        return train(recipe, name, seed=len(name), callbacks=CallbackList([callback, saver])).run

    def make_schedule(scale):
        return SetEntropy(lambda progress: scale * progress)

    equal = [train_with("a", reused), train_with("bb", SetEntropy(0.0))]
    others = [train_with("ccc", SetEntropy(0.5))]
    others += [train_with("d" * 4, make_schedule(0.1)), train_with("e" * 5, make_schedule(0.2))]
    assert (count_arms(*equal), count_arms(*equal, *others)) == (1, 4)


@dataclass(slots=True)
class Coefficient:
    value: float

    def get_value(self):
        return self.value


@pytest.mark.parametrize(
    "make_argument",
    [
        Coefficient,
        Fraction,
        scipy.stats.norm,
        lambda value: Coefficient(value).get_value,
        lambda value: np.ones((value, 2 // value)),
        lambda value: [np.sin, np.cos][value - 1],
        lambda value: NormalActionNoise(np.zeros(1), np.full(1, value)),
    ],
)
def test_callback_attributes_depend_on_the_value_of_an_argument(make_argument):
    def describe(value):
        callback = CallbackList([])
        callback.argument = make_argument(value)
        with capture_callback_attributes([callback]) as attributes:
            return attributes

    assert describe(1) == describe(1) != describe(2)


def test_callback_with_reference_cycle_and_unbound_closure_trains():
    callback = SetEntropy(lambda _: 0.0 if callback else result)
    callback.owner = CallbackList([callback])
    result = train(PPO | {"env.id": "CartPole-v1"}, callbacks=callback.owner)
    assert result.steps == len(callback.steps_seen) == 8


def test_reused_callback_counts_with_its_initial_state():
    recipe, callback = PPO | {"env.id": "CartPole-v1"}, SetEntropy(0.0)
    runs = [train(recipe, f"{seed}", seed=seed, callbacks=[callback]).run for seed in range(2)]
    callback._value = 0.5
    runs.append(train(recipe, "2", seed=2, callbacks=[callback]).run)
    table = rlkit.compare(runs, out="report").table
    assert (count_arms(*runs[:2]), len({row["arm"] for row in table})) == (1, 2)


def test_resume_records_only_changed_callbacks(capsys):
    train(PPO | {"env.id": "CartPole-v1"}, callbacks=[SetEntropy(0.0)])
    rlkit.resume("run", callbacks=[SetEntropy(0.5)])
    assert "SetEntropy._value has changed" in capsys.readouterr().err
    for steps, callbacks in (16, [SetEntropy(0.0)]), (24, [SetEntropy(0.5)]), (32, []), (40, []):
        rlkit.resume("run", steps=steps, callbacks=callbacks, progress=False)
    assert [
        entry["edits"] for entry in json.loads(Path("run/run.json").read_text())["resumed"]
    ] == [
        [],
        ["the callback SetEntropy._value has changed"],
        ["the callbacks were [SetEntropy] and are []"],
        [],
    ]


@pytest.mark.parametrize("record", sorted(ROOT.glob("tests/data/format-*/*/run.json")), ids=str)
def test_earlier_formats_report_only_code_and_library_changes(record):
    inputs = StoredInputs(RunDirectory.open(record.parent))
    with inputs.activate():
        changes = inputs.describe_changes()
    assert not [change for change in changes if "recipe" in change or "the file" in change]


def test_format_3_run_uses_its_copy_of_an_edited_file(capsys):
    write_files(1, "named.txt")
    run = train(make_recipe(path="named.txt")).run
    record = json.loads((run / "run.json").read_text())
    record["fingerprint"]["data.env.path"] = read_manifest(run / "inputs.json")["env.path"].digest
    record |= {"format": 3, "files": {"env.path": "named.txt"}}
    (run / "run.json").write_text(json.dumps(record))
    (run / "inputs.json").unlink()
    assert (evaluate_return(run), capsys.readouterr().err) == (1, "")
    write_files(7, "named.txt")
    assert rlkit.resume(run, steps=8, trust=True).evaluation.mean_return == 1
    assert (list_inputs(), RunDirectory(run).describe_history()) == (
        {"env.path"},
        ["from step 4: steps = 8"],
    )


@pytest.mark.parametrize("name", ["run/recipe.toml", "run/other.toml", "run/other", "link.toml"])
def test_recipe_in_run_directory_requires_trust(name, cli, monkeypatch):
    write_files(1, "default.txt")
    module = f"untrusted_{name.replace('/', '_').replace('.', '_')}"
    Path(f"{module}.py").write_text(f"from {MODULE} import FileReward\nopen('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    text = (train(make_recipe()).run / "recipe.toml").read_text().replace(MODULE, module)
    for file in "recipe.toml", "other.toml", "other":
        Path("run", file).write_text(text)
    Path("link.toml").symlink_to("run/recipe.toml")
    status, _, message = cli("train", name)
    assert (status, Path("imported").exists()) == (2, False)
    assert f"names the module '{module}'" in message
    assert cli("train", name, "--trust", "--json").json["evaluation"]["mean_return"] == 1
    assert cli("train", name, "--set", f"env.id={module}:FileReward").status == 0


def test_search_of_the_import_path_is_not_an_input(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with InputObserver({}) as observer, pytest.raises(ModuleNotFoundError):
        import_module("optional_dependency")
    assert observer.build_manifest([]) == {}
