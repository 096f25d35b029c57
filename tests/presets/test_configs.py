"""The shipped configs: all of them build, and `paper` is the papers' tables."""

import functools
import re
from pathlib import Path

import pytest

import dt_jax
from dt_jax import presets
from dt_jax.algorithms import registry
from dt_jax.algorithms.setup import budgets, config_checks, factory, fit_normalizer
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.setup.task_spec import Task
from dt_jax.config.overrides import flatten_config, override_settings, to_flat_dict
from dt_jax.envs.atari import GAMES
from dt_jax.envs.env_spec import inspect_env
from dt_jax.envs.mujoco.locomotion import TASKS
from dt_jax.envs.mujoco.tasks import find_mujoco_task
from dt_jax.jobs import device_plan, task
from tests.builders import ROOT

TITLES = {"walker": "Walker2d", "halfcheetah": "HalfCheetah", "key_to_door": "KeyToDoor"}
BASES = {"bc": "dt", "rewardless_dt": "odt"}  # whose agent a variant builds
described = functools.cache(inspect_env)
every_config = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("configs/*.py")), ids=lambda path: path.stem
)


@every_config
def test_config_is_named_for_method_and_task(path):
    config = dt_jax.load_config(path)
    task = path.stem.removeprefix("dt" if path.stem == "dt_graph" else config.method)[1:]
    task = task.removesuffix(f"_{config.env.backend}")
    for word, title in TITLES.items():
        task = task.replace(word, title)
    name = config.env.id.removeprefix("dt_jax/").removesuffix("-v0").removesuffix("-D4RL")
    assert name.lower().replace("-", "") == task.lower().replace("_", "")


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["paper", "small", "smoke"])
@every_config
def test_every_config_builds_phases_that_match_its_budgets(path, scale):
    has_robot = find_mujoco_task(dt_jax.load_config(path).env.id) in TASKS.values()
    for kind in ("medium", "medium-replay") if has_robot else ("",):
        chosen = read_config(dt_jax.load_config(f"{path}:{scale},{kind}"))
        method = registry.get_method(chosen.method)
        stand_in = "Pendulum-v1" if method.takes_continuous else "CartPole-v1"
        chosen = budgets.resolve_budgets(
            override_settings(chosen, {"env.id": chosen.env.id or stand_in}), None
        )
        config_checks.check_settings(chosen)
        env_spec = described(chosen.env.id)
        given = Task(env_spec, None, None, None, env_spec.horizon)
        task.check_task_settings(chosen, given)
        normalizer = fit_normalizer.fit_normalizer(method, chosen.data, given)
        agent, phases = factory.build_phases(chosen, normalizer, env_spec.horizon, env_spec.horizon)
        assert type(agent).__module__ in (
            registry.BUILT_IN.get(name) for name in (method.name, BASES.get(method.name))
        )
        assert sum(each.updates for each in phases if not each.collection) == chosen.offline.updates
        online = [each.collection.until_steps for each in phases if each.collection]
        assert online == sorted(online)
        assert max(online, default=0) == chosen.online.env_steps
        plan = device_plan.create_plan(chosen, phases, None, normalizer)
        assert {each.batching.size for each in plan.layouts.values()} == {
            chosen.optimizer.batch_size
        }
        if has_robot and method.offline != "none":
            assert chosen.data.source.startswith("d4rl:" if scale == "paper" else "builtin:")
            assert chosen.data.source.removesuffix("-v2").endswith(kind)


@pytest.mark.parametrize("method", ["pdt", "odt", "rewardless_dt"])
def test_small_scale_changes_only_sizes_rates_and_stated_departure(method):
    sizes_and_rates = {
        "layers", "heads", "width", "dropout", "batch_size", "parallel_episodes", "episodes",
        "learning_rate", "temperature_learning_rate", "weight_decay", "decay_updates",
        "decay_floor", "updates", "warmup_updates", "predictor_warmup_updates",
        "updates_per_episode",
    }  # fmt: skip
    for robot in ("hopper", "walker2d", "halfcheetah"):
        for kind in ("medium", "medium-replay"):
            paper, small = (
                to_flat_dict(read_config(presets.experiment(method, robot, f"{scale},{kind}")))
                for scale in ("paper", "small")
            )
            changed = {key for key in paper if paper[key] != small[key]}
            changed = {key for key in changed if key.split(".")[-1] not in sizes_and_rates}
            changed -= {"scale", "data.source", "eval.every_updates", "eval.every_env_steps"}
            assert changed == ({"pdt.repeat_observation"} if method == "pdt" else set())


def documented_defaults():
    """Pairs of a key and its default. Keys that share a default may share a row."""
    manual = (ROOT / "docs/configuration.md").read_text().partition("\n## Keys")[2]
    rows = re.findall(r"^\| (`.*?`) \| (.*?) \|", manual, re.MULTILINE)
    return [(key.strip("`"), default) for keys, default in rows for key in keys.split(", ")]


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_every_config_key_is_documented_with_its_default(name):
    defaults = dict(documented_defaults())
    for key, value in to_flat_dict(registry.get_method(name).settings()).items():
        written = defaults[key].strip("`")
        if isinstance(value, float):
            assert float(written) == value, key
        elif key != "method":
            assert written.lower() == (str(value).lower() or "empty"), key


def test_manual_documents_only_declared_keys():
    declared = {
        key
        for name in registry.BUILT_IN
        for key in to_flat_dict(registry.get_method(name).settings())
    }
    assert sorted(key for key, _ in documented_defaults()) == sorted(declared)


def test_no_method_names_a_task():
    tasks = "|".join([*TASKS, *GAMES, "antmaze", "gamble", "key_to_door", "reacher"])
    paths = list(ROOT.glob("dt_jax/algorithms/**/*.py"))
    assert len(paths) > len(registry.BUILT_IN)
    for path in paths:
        assert not re.findall(rf"\b({tasks})\b", path.read_text(), re.IGNORECASE), path.name


def test_copied_config_uses_edited_values():
    text = (ROOT / "configs/pdt_walker.py").read_text()
    Path("mine.py").write_text(text.replace('"pdt.beta_pretrain": 1e-3', '"pdt.beta_pretrain": 7'))
    betas = [
        dt_jax.load_config(f"mine.py:{options}").pdt.beta_pretrain
        for options in ("small", "paper,expert", "paper,medium-replay")
    ]
    assert betas == [7, 7, 1]
    Path("mine.py").write_text(text.replace('"paper":', '"papre":'))
    with pytest.raises(dt_jax.UserError, match=r"'papre'.*paper"):
        dt_jax.load_config("mine.py:small")


def test_experiment_loads_task_config_or_method_default():
    shipped = dt_jax.load_config("pdt_walker.py:small").to_dict() | {"name": "pdt_walker2d"}
    assert presets.experiment("pdt", "walker2d", "small").to_dict() == shipped
    config = presets.experiment("dt", "graph", "small")  # dt_graph.py is another method's
    assert (config.method, config.data.source) == ("dt", "builtin:graph-random")


@pytest.mark.parametrize("method", ["odt", "pdt"])
def test_transfer_task_keeps_base_task_data_and_settings(method):
    ordinary, jump = (
        dict(flatten_config(dt_jax.load_config(f"configs/{method}_{stem}.py:paper").to_dict()))
        for stem in ("walker", "walker_jump")
    )
    assert {key for key in jump if jump[key] != ordinary[key]} == {"name", "env.id"}
