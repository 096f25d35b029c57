"""`dt-jax export --format=huggingface`."""

import re
from pathlib import Path

import numpy as np
import pytest

import dt_jax
from dt_jax.main import main
from tests.builders import create_smoke_config, perturb_params

pytestmark = pytest.mark.usefixtures("one_device")
EXPORT = ["export", "--workdir=run", "--format=huggingface", "--out=model"]
GENERATOR = np.random.default_rng(0)
OBSERVATIONS, REWARDS = GENERATOR.normal(5, 2, (4, 12, 3)), GENERATOR.normal(size=(4, 12))
ACTIONS = GENERATOR.uniform([-3, 10], [3, 20], (4, 12, 2))


def save_run(method="dt", actions=ACTIONS, **changes):
    episodes = [
        dict(zip(("observations", "actions", "rewards"), arrays, strict=True))
        for arrays in zip(OBSERVATIONS, actions, REWARDS, strict=True)
    ]
    config = create_smoke_config(method, model__layers=2, model__heads=2, **changes)
    model = dt_jax.create_model(config, episodes)
    dt_jax.save_model(model.replace(params=perturb_params(model.params)), "run")


def compute_actions(run_directory):
    policy, steps = dt_jax.load_policy(run_directory), zip(OBSERVATIONS[0], REWARDS[0], strict=True)
    return np.array([policy.act(*step) for step in steps])


@pytest.mark.parametrize("has_timesteps", [True, False])
def test_import_of_export_needs_no_flags_and_keeps_actions(has_timesteps, capsys):
    save_run(dt__timestep_embedding=has_timesteps, model__play_context=3)
    assert main(EXPORT) == 0
    assert main(["import", "model", "--workdir=imported"]) == 0
    np.testing.assert_allclose(compute_actions("imported"), compute_actions("run"), atol=1e-4)
    assert main([*EXPORT, "--out=run"]) == 2
    assert "already holds config.json" in capsys.readouterr().err


def test_model_card_code_gives_same_actions_in_transformers():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    transformers = pytest.importorskip("transformers", reason="PyTorch is not installed")
    save_run()
    assert main(EXPORT) == 0
    _, info = transformers.DecisionTransformerModel.from_pretrained(
        "model", output_loading_info=True
    )
    assert not any(info.values())
    (code,) = re.findall("```python\n(.*?)```", Path("model/README.md").read_text(), re.DOTALL)
    exec(code, names := {"MODEL_DIRECTORY": "model"})
    expected = compute_actions("run")
    for step in range(len(expected)):
        episode = OBSERVATIONS[0, : step + 1], expected[:step], REWARDS[0, 1 : step + 1]
        actual = names["select_action"](*map(torch.tensor, episode))
        np.testing.assert_allclose(actual, expected[step], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"method": "odt"}, "method=odt"),
        ({"actions": ACTIONS[..., :1] > 0}, "discrete"),
        ({"data__memory": 2}, "data.memory=2"),
    ],
)
def test_unsupported_policy_raises_error_and_writes_nothing(arguments, cause, capsys):
    save_run(**arguments)
    assert main(EXPORT) == 2
    assert cause in capsys.readouterr().err
    assert not Path("model").exists()
