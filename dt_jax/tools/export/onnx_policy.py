"""A run's policy as one ONNX model, with its normalization, context and action bounds inside."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array

from dt_jax.common import flatten
from dt_jax.common.rng import Noise
from dt_jax.data.episodes import MAX_MAGNITUDE
from dt_jax.inference.checkpoint_selection import get_deployed_normalizer
from dt_jax.inference.goals import list_goal_labels
from dt_jax.inference.input_validation import has_allowed_action
from dt_jax.inference.ood_detection import OodDetector
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.actor import EpisodeSeeds
from dt_jax.rollout.policy_step import (
    EpisodeCounters,
    compile_prepare,
    create_empty_context,
    preprocess_step,
    step_policy,
)
from dt_jax.tools.export.jaxpr_to_onnx import OnnxGraphBuilder
from dt_jax.tools.export.rng_table import TabledNoise, choose_table_length

NO_CHOICE = -(2**31)  # a whole-numbered choice is always above this
_SEEDS, _DRAWN_SEEDS = 2**24, 2**15  # few enough that the first to be drawn is 0
_TABLE_STRIDE = 7919  # a prime, so that seeds in turn reach every row


def to_onnx(run: SavedRun, *, portable: bool = False) -> onnx.ModelProto:
    """Maps (observation, reward, memory, target_return, seed) to (action, next_memory, unfamiliar).

    The memory holds the timestep, the rewards so far, one more than the episode's seed, the window,
    and the previous action under a rate limit. Zeros start an episode. As in `BatchedActor`, units
    are converted in float64 and the network runs in float32. A step with an input that is not
    finite gives an impossible action, and leaves the memory as it was. Only a policy that draws
    random numbers has the input `seed`, only one that learned goals has `goal`, and only one that
    makes choices has `allowed`.
    """
    policy, normalizer = run.policy, get_deployed_normalizer(run)
    ood_detector = OodDetector.from_normalizer(normalizer, run.fields, run.schema)
    params = jax.device_get(compile_prepare(policy)(run.state.params))
    empty_fields, structure = jax.tree.flatten(create_empty_context(policy, normalizer, 1))
    edges = np.cumsum([0, *(field.size for field in empty_fields)]).tolist()
    space, window_end = normalizer.action_space, 3 + edges[-1]
    previous_size = space.size * policy.has_rate_limit
    keys = EpisodeSeeds.from_seed(run.settings.seed, "evaluation", range(1)).policy

    def preprocess_inputs(
        observation: Array, reward: Array, memory: Array, target: Array, *goal: Array
    ) -> Any:
        counters, step = preprocess_step(
            normalizer,
            EpisodeCounters(memory[0], 0.0, target - memory[1], target),
            observation[None],
            reward,
            goal[0][None] if goal else None,
        )
        goal = (step.goals[0],) if goal else ()
        return_to_go, cumulative_reward = step.returns, target - counters.returns_to_go
        inputs: Any = step.observations[0], return_to_go, counters.timesteps, memory[3:window_end]
        counted = jnp.where(memory[0] > 0, reward, 0)  # as it was before any clipping
        checked = jnp.concatenate([inputs[0], return_to_go[None], counted[None], *goal])
        invalid_count = jnp.where(jnp.abs(checked) < MAX_MAGNITUDE, 0.0, 1.0).sum()
        valid_inputs = [jnp.where(invalid_count > 0, 0, value) for value in (*inputs[:2], *goal)]
        inputs = *valid_inputs[:2], *inputs[2:], *valid_inputs[2:]
        counts = counters.timesteps, cumulative_reward, jnp.asarray(counters.reset_counts)
        return jnp.stack(counts), invalid_count, [value.astype(jnp.float32) for value in inputs]

    def count_empty_masks(invalid_count: Array, mask: Array) -> Array:
        return invalid_count + jnp.where(has_allowed_action(mask[None], normalizer), 0.0, 1.0).sum()

    def apply_executed(invalid_count: Array, memory: Array, executed: Array) -> Any:
        """Returns the count, whether `executed` is set, its encoding, and the previous action."""
        executed = executed.reshape(1, -1)
        is_set = jnp.where(executed == executed, 1.0, 0.0).sum() > 0
        is_finite = jnp.abs(executed) < MAX_MAGNITUDE
        encoded = space.encode_nearest(finite := jnp.where(is_finite, executed, 0))
        is_discrete = np.array([len(levels) > 0 for levels in space.column_levels])
        is_unknown = is_discrete & (
            jnp.abs(space.decode(encoded) - finite) > 1e-7 * jnp.abs(finite)
        )
        is_read = is_set & ((memory[0] > 0) | policy.has_rate_limit)
        invalid_count += jnp.where(is_read & (~is_finite | is_unknown), 1.0, 0.0).sum()
        outputs = [encoded]
        if policy.has_rate_limit:
            stored = jnp.where(memory[0] > 0, memory[window_end:], np.nan)
            outputs.append(space.normalize(jnp.where(is_set, finite, stored)))
        return invalid_count, is_set, [value.astype(jnp.float32) for value in outputs]

    steps = choose_table_length(run.checkpoint.record["longest_episode"])

    def resolve_seed(
        memory: Array, counts: Array, seed: Array, random: Array
    ) -> tuple[Array, Array]:
        """The episode's seed, and its number for `act`: in a table, the row at which it begins."""
        fresh = jnp.floor(jnp.where(seed < 0, random * _DRAWN_SEEDS, seed))
        seed = jnp.where(memory[2] > 0, memory[2] - 1 + counts[2], fresh)
        number = (
            _compute_modulo(_compute_modulo(seed, steps) * _TABLE_STRIDE, steps)
            if portable
            else seed
        )
        return seed, _compute_modulo(number, _SEEDS).astype(jnp.int32)

    def act(
        number: Array,
        observation: Array,
        return_to_go: Array,
        timestep: Array,
        flat: Array,
        *optional_inputs: Array,
    ) -> tuple[Array, Array]:
        window = jax.tree.unflatten(
            structure,
            [
                flat[start:stop].reshape(field.shape).astype(field.dtype)
                for field, start, stop in zip(empty_fields, edges, edges[1:], strict=False)
            ],
        )
        named = dict(zip(optional_names, optional_inputs, strict=True))
        if "executed" in named:
            action = jnp.where(named["is_executed"], named["executed"], window.actions[:, -1])
            window = window.with_last_action(action)
        newest = observation[None], return_to_go[None], timestep[None].astype(jnp.int32)
        noise: Any = Noise(jnp.asarray(keys))
        noise = TabledNoise(noise, steps, number) if portable else noise.advance_episodes(number)
        normalized_goal = named["goal"][None] if goal else None
        mask = normalizer.action_space.expand_mask(named["allowed"][None]) if allowed else None
        window = step_policy(
            policy, params, window, *newest, noise, normalized_goal, mask, named.get("previous")
        )
        parts = [field.ravel().astype(jnp.float32) for field in jax.tree.leaves(window)]
        return window.actions[0, -1], jnp.concatenate(parts)

    def postprocess_outputs(
        action: Array,
        flat: Array,
        counts: Array,
        invalid_count: Array,
        memory: Array,
        seed: Array,
    ) -> Any:
        action = normalizer.action_space.decode(action[None])
        previous = action[0, :previous_size]
        action = action.astype(normalizer.action_space.dtype).reshape(run.action_shape)
        impossible = NO_CHOICE if action.dtype.kind == "i" else np.nan
        counts = jnp.stack([counts[0] + 1, counts[1], seed + 1])
        return (
            jnp.where(invalid_count > 0, impossible, action),
            jnp.where(
                invalid_count > 0,
                memory,
                jnp.concatenate([counts, flat, previous] if previous_size else [counts, flat]),
            ),
        )

    graph = OnnxGraphBuilder()
    observation = graph.add_input("observation", np.zeros(normalizer.observation_space.size))
    reward = graph.add_input("reward", np.array(0.0))
    memory = graph.add_input("memory", np.zeros(window_end + previous_size))
    add_input = graph.add_input if portable else graph.add_optional_input
    target = add_input("target_return", np.array(run.target_return or 0.0))
    seed_input = add_input("seed", np.array(-1.0))
    goal = []
    if normalizer.goal.is_required or not (portable or normalizer.goal.achieved is None):
        goal = [add_input("goal", np.full(len(normalizer.goal.achieved), np.nan))]
    allowed = []
    has_choices = normalizer.action_space.mask_size and run.method.takes_allowed
    if has_choices and (normalizer.masked is not None or not portable):
        add_mask = add_input if normalizer.masked is None else graph.add_input
        allowed = [add_mask("allowed", np.ones(normalizer.action_space.mask_size, bool))]
    executed = []
    if policy.has_rate_limit or not portable:
        executed = [add_input("executed", np.full(len(space.low), np.nan))]
    optional_names = ["goal"] * len(goal) + ["allowed"] * len(allowed)
    optional_names += ["is_executed", "executed"] * len(executed) + ["previous"] * bool(
        previous_size
    )
    with jax.enable_x64():
        counts, invalid_count, *inputs = graph.add_function(
            preprocess_inputs, observation, reward, memory, target, *goal
        )
        for mask in allowed:
            (invalid_count,) = graph.add_function(count_empty_masks, invalid_count, mask)
        inputs += allowed
        for tensor in executed:
            invalid_count, *derived = graph.add_function(
                apply_executed, invalid_count, memory, tensor
            )
            inputs += derived
        seed, number = graph.add_function(
            resolve_seed,
            memory,
            counts,
            seed_input,
            seed_input if portable else graph.add_uniform(),
        )
    outputs = graph.add_function(act, number, *inputs)
    if not graph.depends_on(outputs, seed_input):
        graph.remove_input("seed")
        seed = np.array(0.0)
    with jax.enable_x64():
        action, next_memory = graph.add_function(
            postprocess_outputs, *outputs, counts, invalid_count, memory, seed
        )
        (mask,) = graph.add_function(
            lambda raw_observation: ood_detector.flag_fields(raw_observation[None])[0], observation
        )

    model = graph.build_model({"action": action, "next_memory": next_memory, "unfamiliar": mask})
    model.producer_name = "dt_jax"
    labels = run.schema.list_observation_labels(run.fields, observation.shape[0])
    size = len(normalizer.action_space.low)
    action_labels = flatten.list_column_labels(run.schema.action_fields, size)
    metadata = {
        "method": run.settings.method,
        "observation": json.dumps(
            ["pixels"] if normalizer.observation_space.image_shape else labels
        ),
        "target_return": json.dumps(run.target_return),
        "action": json.dumps(
            dict(zip(action_labels, run.schema.list_action_categories(size), strict=True))
        ),
        "unfamiliar": json.dumps(ood_detector.names),
    }
    if goal:
        metadata["goal"] = json.dumps(list_goal_labels(run))
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return model


def _compute_modulo(integer: Array, limit: int) -> Array:
    return integer - limit * jnp.floor((integer + 0.5) / limit)
