"""Trains DT on all local devices with pmap: train_dt_with_pmap.py [SCALE].

`dt_jax.train` does the same by itself, with `compute.parallelism` set to pmap or shard_map.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import dt_jax

config = dt_jax.load_config(f"dt_hopper.py:{sys.argv[1] if len(sys.argv) > 1 else 'small'}")
dataset = dt_jax.load_dataset(config.data.source, builtin_steps=config.data.builtin_steps)
model, optimizer = dt_jax.create_model(config, dataset), optax.adamw(1e-3)
device_count = jax.local_device_count()


@functools.partial(jax.pmap, axis_name="devices", in_axes=(None, None, 0, None), out_axes=None)
def train_step(params: Any, state: Any, shard: Any, step: int) -> tuple[Any, Any, jax.Array]:
    key = jax.random.fold_in(jax.random.key(step), jax.lax.axis_index("devices"))
    step_count = jax.lax.psum(shard.mask.sum(), "devices")  # shards differ in their padding

    def compute_loss(params: Any) -> jax.Array:
        actions = model.module.apply({"params": params}, shard, train=True, rngs={"dropout": key})
        return jnp.square(actions - shard.actions).mean(-1).sum(where=shard.mask) / step_count

    loss, gradients = jax.lax.psum(jax.value_and_grad(compute_loss)(params), "devices")
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


params, state = model.params, optimizer.init(model.params)
batches = dt_jax.iterate_batches(model, dataset, batch_size=32 * device_count)
for step in range(config.offline.updates):
    shards = jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[1:]), next(batches))
    params, state, loss = train_step(params, state, shards, step)

print(f"loss {loss:.4f} on {device_count} devices")
dt_jax.save_model(model.replace(params=params), "runs/dt_pmap")
