"""Evaluates a run, first by `evaluate` and then in a loop: evaluate_checkpoint.py DIR
[EPISODES].
"""

import sys

import gymnasium

import dt_jax

run_directory = sys.argv[1]  # or hf://USER/NAME
episode_count = int(sys.argv[2]) if len(sys.argv) > 2 else 100
evaluation = dt_jax.evaluate(run_directory, episodes=episode_count, seed=0)
print(f"return {evaluation['return_mean']:.1f} over {episode_count} episodes")

policy, env = dt_jax.load_policy(run_directory), gymnasium.make(evaluation["env"])
observation, _ = env.reset(seed=0)
reward, episode_return, is_done = 0.0, 0.0, False
while not is_done:
    observation, step_reward, terminated, truncated, _ = env.step(policy.act(observation, reward))
    reward, is_done = float(step_reward), terminated or truncated
    episode_return += reward
print(f"return {episode_return:.1f} in one more episode")
