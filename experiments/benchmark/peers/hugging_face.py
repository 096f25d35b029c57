"""DT and PDT on Hugging Face's models."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from experiments.benchmark.peers.shared import (
    ACTION,
    BATCH,
    CONTEXT,
    DEVICE,
    GPU,
    HORIZON,
    OBSERVATION,
    WIDTH,
    Task,
    Wrap,
    descent,
)


def dt_model() -> Any:
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    config = DecisionTransformerConfig(
        state_dim=OBSERVATION,
        act_dim=ACTION,
        hidden_size=WIDTH,
        max_ep_len=HORIZON,
        n_positions=3 * CONTEXT,
        use_cache=False,
    )
    return DecisionTransformerModel(config).to(DEVICE)


def inputs(batch: int) -> dict[str, Any]:
    return {
        "states": torch.randn(batch, CONTEXT, OBSERVATION, device=DEVICE),
        "actions": torch.rand(batch, CONTEXT, ACTION, device=DEVICE),
        "returns_to_go": torch.rand(batch, CONTEXT, 1, device=DEVICE),
        "timesteps": torch.arange(CONTEXT, device=DEVICE).repeat(batch, 1),
        "attention_mask": torch.ones(batch, CONTEXT, dtype=torch.long, device=DEVICE),
    }


def dt_update(wrap: Wrap) -> Task:
    """The batch is ready-made, so sampling costs this peer nothing."""
    model, batch = dt_model().train(), inputs(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4, fused=True)

    @wrap
    def loss() -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            return (model(**batch).action_preds.float() - batch["actions"]).square().mean()

    return descent(loss, model, optimizer)


class PdtSize(NamedTuple):
    layers: int
    heads: int
    width: int
    dropout: float
    batch: int


PDT_SIZES = {"paper": PdtSize(4, 4, 512, 0.1, 256), "small": PdtSize(2, 1, 64, 0.0, 32)}
LATENT = 16


class Trunk(torch.nn.Module):
    """GPT-2 over a token a step for each of `inputs`. A linear head reads each step's second."""

    def __init__(self, size: PdtSize, inputs: tuple[int, ...], outputs: int) -> None:
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        config = GPT2Config(
            vocab_size=1,
            bos_token_id=None,
            eos_token_id=None,
            n_positions=len(inputs) * CONTEXT,
            n_embd=size.width,
            n_layer=size.layers,
            n_head=size.heads,
            activation_function="relu",
            use_cache=False,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), size.dropout),
        )
        self.embeddings = torch.nn.ModuleList(torch.nn.Linear(each, size.width) for each in inputs)
        self.norm, self.gpt = torch.nn.LayerNorm(size.width), GPT2Model(config)
        self.head = torch.nn.Linear(size.width, 2 * outputs)

    def forward(self, *inputs: Any) -> Any:
        tokens = torch.stack([f(x) for f, x in zip(self.embeddings, inputs, strict=True)], 2)
        hidden = self.gpt(inputs_embeds=self.norm(tokens.flatten(1, 2))).last_hidden_state
        return gaussian(*self.head(hidden[:, 1 :: len(inputs)]).chunk(2, -1))


def gaussian(mean: Any, log_std: Any) -> Any:
    std = log_std.float().clamp(-5, 2).exp()
    return torch.distributions.Normal(mean.float(), std, validate_args=False)


def pdt_update(scale: str, wrap: Wrap) -> Task:
    """Pretraining, with its batch ready-made and fused AdamW, which costs less than LAMB."""
    size, linear, relu = PDT_SIZES[scale], torch.nn.Linear, torch.nn.ReLU
    policy = Trunk(size, (OBSERVATION, LATENT, ACTION), ACTION)
    encoder, width = Trunk(size, (OBSERVATION, ACTION), LATENT), size.width
    prior = [
        torch.nn.Sequential(
            linear(OBSERVATION, width), relu(), linear(width, width), relu(), linear(width, LATENT)
        )
        for _ in ("mean", "log_std")
    ]
    model = torch.nn.ModuleList([policy, encoder, *prior]).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-3, fused=True)
    past, future, kl = inputs(size.batch), inputs(size.batch), torch.distributions.kl_divergence

    @wrap
    def loss() -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            posterior = encoder(future["states"], future["actions"])
            actions = policy(past["states"], posterior.rsample(), past["actions"])
            expected = gaussian(*(network(past["states"]) for network in prior))
        drawn, zero = actions.rsample(), torch.zeros((), device=DEVICE)
        entropy = torch.log1p(1e-6 - drawn.tanh().square()) - actions.log_prob(drawn)
        cloning = -actions.log_prob(past["actions"].clamp(max=0.999).atanh()) - 0.1 * entropy
        fixed = gaussian(posterior.loc.detach(), posterior.scale.detach().log())
        futures = kl(posterior, gaussian(zero, zero)) + kl(fixed, expected)
        return cloning.sum(-1).mean() + futures.mean()

    return descent(loss, model, optimizer)


def actor(wrap: Wrap) -> Callable[[np.ndarray, float], np.ndarray]:
    """The usual loop's body: slide the context, run the model, read the last action."""
    model, context = dt_model().eval(), inputs(1)
    predict = wrap(lambda: model(**context).action_preds[0, -1])

    @torch.inference_mode()
    def act(observation: np.ndarray, reward: float) -> np.ndarray:
        for name in ("states", "actions", "returns_to_go"):
            context[name][:, :-1] = context[name][:, 1:].clone()
        context["states"][0, -1] = torch.from_numpy(observation)
        context["returns_to_go"][0, -1] -= reward / 1000
        context["actions"][0, -1] = action = predict()
        return action.cpu().numpy()

    return act


def action(wrap: Wrap) -> Task:
    return functools.partial(actor(wrap), np.ones(OBSERVATION), 1.0)


def episode(wrap: Wrap) -> Task:
    import gymnasium

    act, env = actor(wrap), gymnasium.make("HalfCheetah-v4", disable_env_checker=True)

    def play() -> None:
        observation, _ = env.reset()
        reward: Any = 0.0
        for _ in range(HORIZON):
            observation, reward, *_ = env.step(act(observation, reward))

    return play
