"""Pretrains PDT without rewards, then fine-tunes it online:
pretrain_and_finetune_pdt.py [SCALE].
"""

import sys

import dt_jax

config_name = f"pdt_walker.py:{sys.argv[1] if len(sys.argv) > 1 else 'small'}"

config = dt_jax.load_config(config_name)
config.online.env_steps = 0
pretrained = dt_jax.train(config, "runs/pdt_pretrained")

config = dt_jax.load_config(config_name)
config.offline.updates, config.init_from = 0, "runs/pdt_pretrained"
finetuned = dt_jax.train(config, "runs/pdt_finetuned")

for name, result in (("pretrained", pretrained), ("fine-tuned", finetuned)):
    print(f"{name}: normalized score {result['final']['normalized_score']:.1f}")
