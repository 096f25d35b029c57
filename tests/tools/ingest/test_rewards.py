"""A task that is named after the data was logged, and several sources as one dataset."""

import json

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import dt_jax
from dt_jax import UserError, load_dataset
from dt_jax.config.settings import DataConfig
from dt_jax.data.episodes import compute_fingerprint
from dt_jax.inference.saved_run import open_run
from dt_jax.main import main
from dt_jax.tools.datagen import cold_store
from dt_jax.tools.ingest.load import read_as_logged
from dt_jax.tools.ope.logged_data import DatasetCache
from experiments import few_labels

STEPS = 20
FUNCTION = (
    "import numpy as np\ndef near(seen, actions, following): return -np.abs(following[:, 0] - 4)\n"
)
SHORT = {"offline.updates": 4, "model.context": 2, "model.play_context": 2, "model.width": 16}


def configured(changes):
    config = dt_jax.load_config("dt.py:small")
    config.update_from_flattened_dict(SHORT | changes)
    return config


def near(observations, actions, next_observations):
    return -np.abs(next_observations[:, 0] - 4)


def walks(count, seed=0):
    """A point that moves by its action. `after` is where that leads."""
    rng = np.random.default_rng(seed)
    moves = rng.uniform(-1, 1, (count, STEPS)).round(3)
    after = (rng.uniform(0, 8, (count, 1)) + moves.cumsum(axis=1)).round(3)
    return {
        "episode": np.repeat(np.arange(count), STEPS),
        "obs_x": (after - moves).round(3).ravel(),
        "obs_y": rng.normal(size=count * STEPS).round(3),
        "action": moves.ravel(),
        "reward": -np.abs(after.ravel() - 4),
    }


def without(table, name):
    return {key: values for key, values in table.items() if key != name}


def rows(table, chosen):
    return {name: values[chosen] for name, values in table.items()}


def saved(table, path):
    write = pa.parquet.write_table if path.suffix == ".parquet" else pa.csv.write_csv
    write(pa.table(table), path)
    return str(path)


def shop():
    rng = np.random.default_rng(0)
    names = ["sold", "holding", "lost", "on-time", "fee (EUR)", "action"]
    table = {name: rng.uniform(0, 9, 200).round(2) for name in names}
    return table | {"episode": np.arange(200) // STEPS}


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ""])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sold - holding - 0.5*lost", lambda t: t["sold"] - t["holding"] - t["lost"] / 2),
        ("-LOST*2+sold/4", lambda t: t["sold"] / 4 - 2 * t["lost"]),
        ("on-time - fee (EUR) - 1", lambda t: t["on-time"] - t["fee (EUR)"] - 1),
        ("sold \N{MINUS SIGN} 1e-1 * action + sold", lambda t: 2 * t["sold"] - t["action"] / 10),
        ("-holding", lambda t: -t["holding"]),
    ],
)
def test_reward_may_be_weighted_sum_of_columns(tmp_path, suffix, text, expected):
    table = shop()
    source = saved(table, tmp_path / f"shop{suffix}") if suffix else table
    read = load_dataset(source, columns={"observations": "holding", "rewards": text})
    np.testing.assert_allclose(read.rewards, expected(table), atol=1e-5)
    np.testing.assert_allclose(read.observations[:, 0], table["holding"], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sold - lots", "names 'lots'.*lost"),
        ("sold * lost", "cannot be read"),
        ("sold / lost", "cannot be read"),
        ("sold - 0,5*lost", "cannot be read"),
        ("__import__('os').abort()", "cannot be read"),
        ("sold/0", "cannot be read"),
        ("3", "names no column"),
    ],
)
def test_other_reward_expressions_raise_error(text, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(shop(), columns={"observations": "holding", "rewards": text})


def test_error_code_or_empty_cell_in_reward_term_is_detected():
    table, columns = shop(), {"observations": "holding", "rewards": "sold - 0.001*lost"}
    table["lost"][::7] = -9999
    with pytest.raises(UserError, match="lost is -9999"):
        load_dataset(table, columns=columns)
    table["lost"][::7] = np.nan
    with pytest.raises(UserError, match="empty_rewards"):
        load_dataset(table, columns=columns)
    read = load_dataset(table, columns=columns, mend="empty_rewards")
    np.testing.assert_allclose(
        read.rewards, table["sold"] - np.nan_to_num(table["lost"]) / 1000, atol=1e-5
    )


def test_reward_function_labels_steps_with_next_observation():
    table = walks(5)
    truth = table["reward"].reshape(5, STEPS)
    read = load_dataset(table | {"reward": np.r_[-9999, table["reward"][1:]]}, reward=near)
    np.testing.assert_allclose(read.rewards, truth[:, :-1].ravel(), atol=2e-3)
    np.testing.assert_allclose(read.final_observations[:, 0], table["obs_x"][STEPS - 1 :: STEPS])

    recorded = table | {
        "next_obs_x": (table["obs_x"] + table["action"]).round(3),
        "next_obs_y": np.roll(table["obs_y"], -1),
    }
    np.testing.assert_allclose(
        load_dataset(recorded, reward=near).rewards, table["reward"], atol=2e-3
    )

    effort = load_dataset(table, reward=lambda seen, actions, following: -np.abs(actions))
    np.testing.assert_allclose(effort.rewards, -abs(table["action"]), atol=1e-6)


def test_reward_function_drops_only_last_step_and_cannot_mutate_data():
    def spoiling(seen, actions, following):
        paid = near(seen, actions, following)
        seen[:] = actions[:] = following[:] = 0
        return paid

    table = walks(2)
    read = load_dataset(table, reward=spoiling, split_every=5)
    assert read.lengths.tolist() == [5, 5, 5, 4] * 2
    kept = rows(table, np.arange(2 * STEPS) % STEPS < STEPS - 1)
    np.testing.assert_allclose(read.rewards, kept["reward"], atol=2e-3)
    np.testing.assert_allclose(read.actions[:, 0], kept["action"], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda seen, actions, following: seen.sum(), "one number for each"),
        (lambda seen, actions, following: seen[:, 0] * np.nan, "nan at episode 0, step 0"),
        (lambda seen: seen, "failed: TypeError"),
        ("near", "must be a function"),
    ],
)
def test_faulty_reward_function_raises_error(function, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(walks(3), reward=function)


def test_mixed_format_sources_equal_single_file(tmp_path):
    table = walks(9) | {"obs_sky": np.repeat(["sun", "Rain", "fog"], 3 * STEPS)}
    table["action"] = np.repeat(["up", "stay", "down"], 3 * STEPS)
    first, second, third = (rows(table, table["episode"] // 3 == part) for part in range(3))
    second = dict(reversed(second.items()))
    names = [saved(first, tmp_path / "a.csv"), saved(second, tmp_path / "b.parquet")]
    whole, joined = load_dataset(saved(table, tmp_path / "all.csv")), load_dataset([*names, third])
    assert compute_fingerprint(joined) == compute_fingerprint(whole)
    assert (joined.fields, joined.schema) == (whole.fields, whole.schema)
    assert len(load_dataset(", ".join(names))) == 6
    assert len(load_dataset(saved(first, tmp_path / "May 3, 2026.csv"))) == 3
    with pytest.raises(UserError, match=r"same steps.*mend=copies"):
        load_dataset([names[0], names[0]])
    twice = load_dataset([names[0], names[0]], mend="copies")
    assert len(twice) == 3
    assert "same steps" in twice.warnings[0]


def test_arrays_match_table_columns_in_either_order(tmp_path):
    table, other = walks(3), walks(3, 1)
    arrays = {
        "observations": {"y": other["obs_y"], "x": other["obs_x"]},
        "actions": other["action"],
        "rewards": other["reward"],
        "timeouts": np.arange(3 * STEPS) % STEPS == STEPS - 1,
    }
    name, places = saved(table, tmp_path / "a.csv"), (table["obs_x"], other["obs_x"])
    for order in (1, -1):
        read = load_dataset([name, arrays][::order])
        np.testing.assert_allclose(read.observations[:, 0], np.concatenate(places[::order]))
    assert len(load_dataset([arrays, arrays | {"actions": table["action"]}])) == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda t: without(t, "obs_y") | {"obs_rain": t["obs_y"]},
            "b.csv has .*obs_rain.*obs_y",
        ),
        (lambda t: t | {"obs_rain": t["action"] ** 2}, "size 3 .*obs_rain.*a.csv has 2"),
        (lambda t: t | {"obs_y": ["calm"] * 3 * STEPS}, "obs_y"),
    ],
)
def test_sources_with_different_fields_raise_error(tmp_path, change, cause):
    names = saved(walks(3), tmp_path / "a.csv"), saved(change(walks(3, 1)), tmp_path / "b.csv")
    with pytest.raises(UserError, match=cause):
        load_dataset(names)


@pytest.mark.slow
def test_reward_model_labels_remaining_episodes(tmp_path):
    play, labelled = walks(190), walks(10, 1)
    labelled["pay"], count = labelled.pop("reward"), 190 * STEPS
    names = saved(without(play, "reward"), tmp_path / "play.csv")
    names = [names, saved(labelled, tmp_path / "labelled.parquet")]
    read = load_dataset(names, columns={"rewards": "pay"})
    np.testing.assert_array_equal(read.rewards[count:], labelled["pay"].astype(np.float32))
    assert np.mean((read.rewards[:count] - play["reward"]) ** 2) < 0.1 * play["reward"].var()
    assert "of the variance of held-out rewards" in read.notes[-1]
    with pytest.raises(UserError, match="names 'paid'"):
        load_dataset(names, columns={"rewards": "paid"})

    both = {name: np.r_[play[name], values] for name, values in walks(10, 1).items()}
    both["reward"][:count], both["episode"][count:] = np.nan, both["episode"][count:] + 190
    same = load_dataset(saved(both, tmp_path / "both.csv"))
    assert compute_fingerprint(same) == compute_fingerprint(read)


@pytest.mark.slow
def test_unpredictable_rewards_are_not_imputed():
    table = walks(100)
    noise = np.random.default_rng(5).normal(size=100 * STEPS)
    with pytest.raises(UserError, match="a model cannot predict them"):
        load_dataset(table | {"reward": np.where(table["episode"] < 10, noise, np.nan)})
    with pytest.raises(UserError, match="50 are needed"):
        load_dataset(table | {"reward": np.where(table["episode"] < 1, noise, np.nan)})


def test_empty_cells_around_sparse_rewards_are_not_unlabeled():
    table = walks(100)
    with pytest.raises(UserError, match="empty_rewards"):
        load_dataset(table | {"reward": np.where(np.arange(100 * STEPS) % 90 == 0, 1, np.nan)})


@pytest.mark.slow
def test_reward_file_runs_only_when_named_by_user(tmp_path, capsys):
    (file := tmp_path / "task.py").write_text(FUNCTION)
    source = saved(without(walks(10), "reward"), tmp_path / "play.csv")
    changes = {"data.source": source, "data.reward": f"{file}:near"}
    dt_jax.train(configured(changes), run := tmp_path / "run")
    main([f"--workdir={run}", "--config.offline.updates=6"])
    assert json.loads((run / "result.json").read_text())["updates"] == 6

    file.write_text(f"{FUNCTION}\nopen({str(tmp_path / 'ran')!r}, 'w')")
    for command in ([f"--workdir={run}"], ["estimate", str(run)]):
        assert main(command) == 2
        assert "has changed or has not been run here" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()

    config = json.loads((run / "config.json").read_text())
    assert dt_jax.train(config, run, reward=near)["updates"] == 6
    with pytest.raises(UserError, match="holds a different run"):
        dt_jax.train(config, run, reward=lambda *step: 2 * near(*step))


class Line(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(0, 8), 0
        return np.float32([self.x, 0]), {}

    def step(self, action):
        self.x, self.steps = self.x + action[0], self.steps + 1
        return np.float32([self.x, 0]), -abs(self.x - 4), False, self.steps == STEPS, {}


@pytest.mark.slow
def test_env_reward_must_match_reward_function(tmp_path):
    config = configured({"eval.episodes": 2})
    assert dt_jax.train(config, tmp_path / "same", data=walks(10), reward=near, env=Line)["final"]
    with pytest.raises(UserError, match="another task than the reward function"):
        dt_jax.train(
            config, tmp_path / "other", data=walks(10), reward=lambda *s: -near(*s), env=Line
        )


@pytest.mark.slow
def test_estimate_uses_only_logged_rewards(tmp_path):
    table = walks(100)
    table["reward"][10 * STEPS :] = np.nan
    config = configured({"data.source": saved(table, tmp_path / "logs.csv")})
    dt_jax.train(config, tmp_path / "run")
    logs = DatasetCache(None, {}).load_for_run(open_run(tmp_path / "run"), "run")
    np.testing.assert_allclose(logs.rewards, table["reward"][: 10 * STEPS], atol=1e-6)


@pytest.mark.slow
def test_few_labels_experiment_keeps_one_day_in_twenty(tmp_path):
    layout, read = cold_store.with_default_columns(DataConfig()), {}
    for labels in ("all", "learnt", "few alone"):
        few_labels.write_logs(tmp_path / f"{labels}.csv", labels, seed=0)
        read[labels] = read_as_logged(tmp_path / f"{labels}.csv", layout)
    known = read["learnt"].labelled
    assert known.mean() == 1 / 20
    np.testing.assert_array_equal(read["learnt"].rewards[known], read["all"].rewards[known])
    np.testing.assert_array_equal(read["few alone"].rewards, read["all"].rewards[known])


def test_unnamed_array_with_other_column_order_raises_error(tmp_path):
    named, other = saved(walks(10), tmp_path / "named.csv"), walks(10, seed=1)
    rest = {name: other[name] for name in ("episode", "action", "reward")}
    np.savez(tmp_path / "same.npz", observations=np.c_[other["obs_x"], other["obs_y"]], **rest)
    np.savez(tmp_path / "swapped.npz", observations=np.c_[other["obs_y"], other["obs_x"]], **rest)
    assert len(load_dataset([named, tmp_path / "same.npz"])) == 20
    with pytest.raises(UserError, match=r"swapped\.npz have no names.*looks more like"):
        load_dataset([named, tmp_path / "swapped.npz"])


def test_reward_only_on_unrecorded_terminals_raises_error():
    steps = {"observations": np.arange(4.0), "actions": np.ones(4), "terminated": True}
    with pytest.raises(UserError, match="one value for every recorded step"):
        load_dataset([steps], reward=lambda _, __, following: following[:, 0] > 3)
