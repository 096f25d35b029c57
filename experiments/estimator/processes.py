"""Continuing processes, whose states are partly hidden, with their operators and some rules.

Observations and actions are dicts, so that a rule is written as a user would write it.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Record = dict[str, Any]
Rule = Callable[..., Record]


class Process(gymnasium.Env):
    """It starts after its operators have run it for a while."""

    segment_length: (
        int  # the steps for which an operator keeps their habits, and at which logs are cut
    )
    fields: tuple[str, ...]
    has_one_operator = False  # for the whole of the logs

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            {name: spaces.Box(-np.inf, np.inf, ()) for name in self.fields}
        )

    @classmethod
    def operator(cls, rng: np.random.Generator) -> Rule:
        raise NotImplementedError

    def begin(self) -> None:
        raise NotImplementedError

    def observe(self) -> Record:
        return {name: np.float32(getattr(self, name)) for name in self.fields}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.begin()
        operator = self.operator(self.np_random)
        for _ in range(self.segment_length):
            self.step(operator(self.observe()))
        return self.observe(), {}


class Warehouse(Process):
    """An order is paid for at once and comes two days later. What is on its way is not logged."""

    segment_length, fields = 14, ("day", "price", "stock")
    action_space = spaces.Dict({"order": spaces.Box(0, 14, ())})

    @classmethod
    def operator(cls, rng: np.random.Generator) -> Rule:
        level, thrift = rng.uniform(4, 24), rng.uniform(-2, 5)

        def act(observation: Record) -> Record:
            order = 5 + 0.3 * (level - observation["stock"]) + thrift * (2 - observation["price"])
            return {"order": float(np.clip(order + rng.normal(0, 2), 0, 14))}

        return act

    def begin(self) -> None:
        self.day, self.price, self.stock, self._on_its_way = 0, 2.0, 12.0, [5.0, 5.0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rng, order = self.np_random, float(np.clip(action["order"], 0, 14))
        sold = min(self.stock, rng.gamma(6, 5 / 6))
        reward = 4 * sold - self.price * order - 0.05 * self.stock
        self._on_its_way.append(order)
        self.stock = min(self.stock - sold + self._on_its_way.pop(0), 50)
        self.price = 2 + 0.6 * (self.price - 2) + rng.normal(0, 0.35)
        self.day = (self.day + 1) % self.segment_length
        return self.observe(), reward, False, False, {}


class Turbine(Process):
    """Load wears it, which costs power until a service. Only a noisy vibration shows the wear."""

    segment_length, fields = 50, ("vibration", "wind")
    action_space = spaces.Dict({"load": spaces.Box(0, 1, ()), "service": spaces.Discrete(2)})

    @classmethod
    def operator(cls, rng: np.random.Generator) -> Rule:
        load, care = rng.uniform(0.4, 0.9), rng.uniform(0, 0.08)

        def act(observation: Record) -> Record:
            is_serviced = rng.random() < care * (0.5 + max(observation["vibration"], 0))
            return {
                "load": float(np.clip(rng.normal(load, 0.2), 0, 1)),
                "service": int(is_serviced),
            }

        return act

    def begin(self) -> None:
        self.vibration, self.wind, self._wear = 0.3, 1.0, 0.3

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rng, load = self.np_random, float(np.clip(action["load"], 0, 1))
        power = 10 * self.wind * load * (1 - 0.8 * self._wear)
        reward = (-8.0 if action["service"] else power) + rng.normal(0, 0.3)
        worn = self._wear + 0.05 * self.wind * load**2 * rng.exponential()
        self._wear = 0.0 if action["service"] else min(worn, 1.0)
        self.wind = float(np.clip(1 + 0.9 * (self.wind - 1) + rng.normal(0, 0.17), 0, 2))
        self.vibration = self._wear + rng.normal(0, 0.4)
        return self.observe(), reward, False, False, {}


class Tank(Process):
    """A valve fills it through a first-order lag, against an unmeasured load. Setpoints jump."""

    segment_length, fields = 60, ("level", "setpoint")
    outflow, operator_gains = 1.0, (0.0, 0.8)  # per unit of level
    action_space = spaces.Dict({"valve": spaces.Box(-3, 3, ())})

    @classmethod
    def create_controller(cls, rng: np.random.Generator) -> Rule:
        """Returns a noisy proportional controller with a random gain."""
        gain = rng.uniform(*cls.operator_gains)

        def act(observation: Record) -> Record:
            error = observation["setpoint"] - observation["level"]
            bias = 0.6 * cls.outflow * observation["setpoint"]
            return {"valve": bias + gain * error + rng.normal(0, 0.2)}

        return act

    @classmethod
    def operator(cls, rng: np.random.Generator) -> Rule:
        """A controller, with spells of manual operation."""
        controller, manual = cls.create_controller(rng), {"steps": 0, "valve": 0.0}

        def act(observation: Record) -> Record:
            valve = controller(observation)["valve"]
            if not manual["steps"] and rng.random() < 0.06:
                manual.update(steps=int(rng.integers(2, 10)), valve=valve + rng.normal())
            if manual["steps"]:
                valve, manual["steps"] = manual["valve"], manual["steps"] - 1
            return {"valve": float(np.clip(valve, -3, 3))}

        return act

    def begin(self) -> None:
        self.level, self.setpoint, self._true_level, self._load = 0.0, 0.0, 0.0, 0.0

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rng, valve = self.np_random, float(np.clip(action["valve"], -3, 3))
        self._true_level += 0.2 * (valve + self._load - self.outflow * self._true_level)
        reward = -((self._true_level - self.setpoint) ** 2)
        self._load = 0.995 * self._load + rng.normal(0, 0.04)
        self.level = self._true_level + rng.normal(0, 0.03)
        if rng.random() < 1 / 40:
            self.setpoint = float(rng.integers(-1, 2))
        return self.observe(), reward, False, False, {}


class RegulatedTank(Tank):
    """One sluggish PI controller runs it throughout, apart from the spells of manual operation."""

    has_one_operator = True

    @classmethod
    def create_controller(cls, rng: np.random.Generator) -> Rule:
        return functools.partial(create_pi_rule("operator", 0.3, 0.05), memory={})


class Basin(Tank):
    """It has no outflow of its own, so it integrates the valve, and a slow valve overshoots."""

    outflow, operator_gains = 0.0, (0.4, 1.2)


def create_pi_rule(name: str, proportional_gain: float, integral_gain: float) -> Rule:
    def act(observation: Record, memory: dict[str, float]) -> Record:
        error = observation["setpoint"] - observation["level"]
        memory["integral"] = min(max(memory.get("integral", 0) + integral_gain * error, -3), 3)
        return {"valve": min(max(memory["integral"] + proportional_gain * error, -3), 3)}

    act.__name__ = name
    return act


def reorder_level(observation: Record) -> Record:
    return {
        "order": np.clip(
            5 + 0.3 * (13 - observation["stock"]) + 5 * (2 - observation["price"]), 0, 14
        )
    }


def sells_out_before_the_cut(observation: Record) -> Record:
    return {"order": 0.0} if observation["day"] >= 9 else reorder_level(observation)


def runs_the_stock_down(observation: Record) -> Record:
    return {"order": 3.5}


def services_on_vibration(observation: Record) -> Record:
    return {"load": 0.7, "service": int(observation["vibration"] > 1.15)}


def services_late(observation: Record) -> Record:
    """It earns about a tenth more than the operators."""
    return {"load": 0.7, "service": int(observation["vibration"] > 1.52)}


def never_services(observation: Record) -> Record:
    return {"load": 0.9, "service": 0}


RULES: dict[type[Process], tuple[Rule, ...]] = {
    Warehouse: (reorder_level, sells_out_before_the_cut, runs_the_stock_down),
    Turbine: (services_on_vibration, services_late, never_services),
    Basin: (),
    Tank: (
        create_pi_rule("tuned_pi", 1.0, 0.15),
        create_pi_rule("moderate_pi", 0.6, 0.08),
        create_pi_rule("sluggish_pi", 0.1, 0.015),
    ),
}
RULES[RegulatedTank] = RULES[Tank]
_process: Any
for _process in RULES:
    gymnasium.register(
        f"{_process.__name__}-v0", _process, max_episode_steps=_process.segment_length
    )
