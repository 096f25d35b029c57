"""Environments whose answers are known."""

from dataclasses import dataclass

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

from dt_jax.common.env_protocols import StepResult


class Dial(gymnasium.Env):
    """Five steps, each paying the action, which lies in [0, 4]. The best return is 20."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(0.0, 4.0, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return np.full((32, 32, 3), 50 * self.steps, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.steps / 5, self.np_random.uniform()])

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observe(), float(action[0]), self.steps == 5, False, {}


class Patience(Dial):
    """Each action costs its size, and the last step pays three times the first: 4, then zeros."""

    def reset(self, *, seed=None, options=None):
        self.first = 0.0
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.steps / 2, self.first / 2])

    def step(self, action):
        self.first = self.first if self.steps else float(action[0])
        observation, cost, *_ = super().step(action)
        done = self.steps == 3
        return observation, 3 * self.first * done - cost, done, False, {}


class Fragile(Dial):
    """Its physics gives NaN in about a quarter of its episodes."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * (np.nan if observation[1] < 0.06 else 1), *rest


class Match(Dial):
    """Twelve steps, each paying 1 if the action (3, 4 or 5) repeats the cue."""

    observation_space = Dict([("noise", Box(0, 1, (2,))), ("cue", Discrete(3, start=3))])
    action_space = Discrete(3, start=3)

    def observe(self):
        self.cue = self.np_random.integers(3, 6)
        return {"noise": self.np_random.random(2, np.float32), "cue": self.cue}

    def reward(self, action):
        return float(action == self.cue)

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps, reward = self.steps + 1, self.reward(action)
        return self.observe(), reward, self.steps == 12, False, {}


class Offset(Match):
    """Observations whose changes float32 cannot see, and bounds that differ by axis."""

    observation_space = Box(-np.inf, np.inf, (5,), np.float64)
    action_space = Box(np.float32([-1, 0, 10]), np.float32([1, 4, 12]))

    def observe(self):
        return 1e9 + self.np_random.random(5)

    def reward(self, action):
        return float(action[1])


class Five(Offset):
    action_space = Box(-1, 1, (3,))


class Lamp(Match):
    """The cue is the color of a square, somewhere in a small picture."""

    observation_space = Box(0, 255, (20, 40, 3), np.uint8)

    def observe(self):
        self.cue, left = self.np_random.integers(3, 6), self.np_random.integers(20)
        picture = np.zeros((20, 40, 3), np.uint8)
        picture[5:15, left : left + 10, self.cue - 3] = 255
        return picture


class Signal(Lamp):
    """The lamp's color must be moved on by `turn`, so neither tells the answer alone."""

    observation_space = Dict({"camera": Lamp.observation_space, "turn": Box(0, 1, (1,))})

    def observe(self):
        picture, turn = super().observe(), self.np_random.integers(2)
        self.cue = 3 + (self.cue + turn) % 3
        return {"camera": picture, "turn": np.float32([turn])}


class Gauge(Dial):
    """Dial, seen as a bar whose length counts the steps."""

    observation_space = Box(0, 255, (6, 6), np.uint8)

    def observe(self):
        return np.uint8(255 * (np.arange(6) <= self.steps))[None].repeat(6, 0)


class Errand(Dial):
    """Five moves along a line. Each pays 1 if it ends within half a unit of the goal."""

    observation_space = Dict({"place": Box(-9, 9, (1,)), "goal": Box(-9, 9, (1,))})
    action_space = Box(-1, 1, (1,))

    def observe(self):
        if not self.steps:
            self.place, self.goal = np.float32([0]), self.np_random.choice(np.float32([[-1], [1]]))
        return {"place": self.place, "goal": self.goal}

    def step(self, action):
        self.place, self.steps = self.place + action, self.steps + 1
        is_near = abs(self.place - self.goal)[0] < 0.5
        return self.observe(), float(is_near), self.steps == 5, False, {}


class Desk(Match):
    """A step pays 1 for the lamp that the sky calls for, less the blind's distance from `sun`."""

    LAMPS = {"dark": "bright", "dusk": "dim", "clear": "off"}  # noqa: RUF012
    observation_space = Dict({"sun": Box(0, 1, ()), "sky": Text(8)})
    action_space = Dict({"blind": Box(0, 1, ()), "lamp": Text(8)})

    def observe(self):
        self.sun = self.np_random.random((), np.float32)
        self.sky = str(self.np_random.choice(list(self.LAMPS)))
        return {"sun": self.sun, "sky": self.sky}

    def reward(self, action):
        return (action["lamp"] == self.LAMPS[self.sky]) - abs(float(action["blind"] - self.sun))


class Pair(Match):
    """An amount and a choice in a Tuple. The amount is paid if the choice repeats the cue."""

    action_space = Tuple([Box(0, 1, (1,)), Discrete(3, start=3)])

    def reward(self, action):
        return float(action[0][0] * (action[1] == self.cue))


class Switchboard(Match):
    """Eight choices of five, which have 390,625 combinations. Each should repeat the cue."""

    action_space = MultiDiscrete([5] * 8, start=[2] * 8)

    def reward(self, action):
        return float(np.mean(action == self.cue))


class Catalogue(Match):
    """Its choices have more digits than float32 holds."""

    action_space = Discrete(3, start=40_000_001)


_DIALS = Dial, Patience, Fragile, Gauge, Errand
for toy in (*_DIALS, Match, Offset, Five, Lamp, Signal, Desk, Pair, Switchboard, Catalogue):
    gymnasium.register(
        f"toy/{toy.__name__}-v0",
        f"{__name__}:{toy.__name__}",
        max_episode_steps=12 if issubclass(toy, Match) else 5,
    )


def collect_random_episodes(env_id, count):
    """Episodes as a user's own loop would list them."""
    env, episodes = gymnasium.make(env_id), []
    env.action_space.seed(0)
    for seed in range(count):
        episode, done = {"obs": [env.reset(seed=seed)[0]], "actions": [], "rewards": []}, False
        while not done:
            action = env.action_space.sample()
            observation, reward, done, *_ = env.step(action)
            for values, value in zip(episode.values(), (observation, action, reward), strict=True):
                values.append(value)
        episodes.append(episode)
    return episodes


def create_desk_data(count=200):
    """A list of episodes, by clerks who are each right in a share of their steps."""
    env, rng, episodes = Desk(), np.random.default_rng(0), []
    for seed in range(count):
        seen, actions, rewards, skill = [env.reset(seed=seed)[0]], [], [], rng.uniform(0, 1.1)
        for _ in range(12):
            right = {"blind": env.sun, "lamp": env.LAMPS[env.sky]}
            blind, lamp = rng.random((), np.float32), str(rng.choice(list(env.LAMPS.values())))
            actions.append(right if rng.random() < skill else {"blind": blind, "lamp": lamp})
            observation, reward, *_ = env.step(actions[-1])
            seen.append(observation)
            rewards.append(reward)
        episodes.append({"obs": seen, "actions": actions, "rewards": rewards, "terminated": True})
    return episodes


def create_dial_data(episodes=300, rewards=True):
    """D4RL-style arrays of players who each hold the dial near a level of their own."""
    rng = np.random.default_rng(0)
    levels = rng.uniform(0, 4, (episodes, 1)) + rng.normal(0, 0.1, (episodes, 5))
    actions, steps = levels.clip(0, 4).reshape(-1, 1), np.tile(np.arange(5), episodes)
    return {
        "observations": np.stack([steps / 5, rng.random(len(steps))], axis=1),
        "actions": actions,
        "rewards": actions[:, 0] if rewards else None,
        "terminals": steps == 4,
        "timeouts": steps < 0,
    }


def step_countdown(xp, left, seed):
    """Pays 1 a step until `left` is 0. Seed 13 gives NaN."""
    observations = xp.stack([left, seed, xp.where((seed == 13) & (left < 10), xp.nan, 0)], axis=-1)
    return StepResult(observations, xp.ones_like(left), left == 0, left < -1e9)


class HostCountdown:
    """An episode lasts as many steps as its seed."""

    def __init__(self, slots):
        self.env_count = slots
        self.left, self.seeds = np.zeros((2, slots))

    def reset(self, slot, seed):
        self.left[slot] = self.seeds[slot] = seed
        return np.array([seed, seed, 0.0])

    def step(self, slots, actions):
        self.left[slots] -= 1
        return step_countdown(np, self.left[slots], self.seeds[slots])


@dataclass(frozen=True)
class PureCountdown:
    def sample_start(self, seed):
        return np.float32(seed)

    def reset(self, start):
        return (start, start), jnp.stack([start, start, 0])

    def step(self, state, action):
        left, seed = state
        return (left - 1, seed), step_countdown(jnp, left - 1, seed)


class Reach(Dial):
    """Pays `gain` times the action, and succeeds if its first draw was below a half."""

    def __init__(self, gain=1.0):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.is_lucky = observation[1] < 0.5
        return observation, {}

    def step(self, action):
        observation, reward, done, *_ = super().step(action)
        return observation, self.gain * reward, done, False, {"is_success": done and self.is_lucky}


gymnasium.register("toy/Reach-v0", f"{__name__}:Reach", max_episode_steps=5)
