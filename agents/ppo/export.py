"""Conversion of `ActorCritic` to a model of SB3's PPO."""

import stable_baselines3 as sb3
import torch
from gymnasium import spaces

from rlkit.agents.export import embedded_classes
from rlkit.agents.export.to_sb3 import (
    build_sb3_model,
    convert_layers_to_sb3,
    copy_linear_weights,
    get_flat_extractor_class,
    get_input_layout,
    make_unsupported_export_error,
)
from rlkit.agents.nn.moments import CLIP
from rlkit.agents.ppo.distributions import Gaussian
from rlkit.agents.ppo.modules import ActorCriticModules


@torch.no_grad()
def export_sb3_ppo(policy: ActorCriticModules) -> sb3.PPO:
    settings, normalizer = policy.settings, policy.normalizer
    gaussian = policy.distribution if isinstance(policy.distribution, Gaussian) else None
    if settings.recurrent:
        raise make_unsupported_export_error("recurrent policy")
    if normalizer and policy.layout:
        raise make_unsupported_export_error("observation normalizer before a features extractor")
    if gaussian and gaussian.is_integer and not gaussian.is_rounded:
        raise make_unsupported_export_error("policy that truncates its actions to integers")
    # SB3 shares no layers, so a shared trunk becomes two identical towers.
    widths = settings.tower_widths
    kwargs: dict[str, object] = {"net_arch": {"pi": list(widths[0]), "vf": list(widths[-1])}}
    if normalizer:
        inner = get_flat_extractor_class(policy.observation_space)
        kwargs["features_extractor_class"] = embedded_classes.NormalizingExtractor
        kwargs["features_extractor_kwargs"] = {"inner": inner, "clip": CLIP}
    policy_class = embedded_classes.RoundingPolicy if gaussian and gaussian.is_rounded else None
    # A small `n_steps` avoids allocating a large rollout buffer, which is not saved.
    model = build_sb3_model(sb3.PPO, policy, kwargs, policy_class, n_steps=2)
    target, model.n_steps = model.policy, max(settings.n_steps, 2)
    order, factors = get_input_layout(policy)
    if normalizer:
        mean, std = (x.cpu()[order] / factors for x in (normalizer.mean, normalizer.std))
        target.features_extractor.load_state_dict({"mean": mean, "deviation": std})
        factors = 1

    critic_layers = [*policy.towers[-1].layers, policy.value_net]
    *critic, (weight, bias) = convert_layers_to_sb3(critic_layers, order, factors)
    summed_heads = weight.sum(0, keepdim=True), bias.sum(0, keepdim=True)
    copy_linear_weights([target.mlp_extractor.value_net, target.value_net], [*critic, summed_heads])
    actor_layers = [*policy.towers[0].layers, policy.action_net]
    *actor, (weight, bias) = convert_layers_to_sb3(actor_layers, order, factors)
    if isinstance(policy.action_space, spaces.MultiBinary):
        # `MultiCategorical` has a logit for 0 and one for 1. SB3's Bernoulli has their difference.
        weight, bias = weight[1::2] - weight[::2], bias[1::2] - bias[::2]
    if gaussian:
        center, scale = gaussian.center.cpu(), gaussian.scale.cpu()
        weight, bias = scale[:, None] * weight, center + scale * bias
        target.log_std.copy_(gaussian.log_std.cpu() + scale.log())
    copy_linear_weights(
        [target.mlp_extractor.policy_net, target.action_net], [*actor, (weight, bias)]
    )
    return model
