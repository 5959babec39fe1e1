"""Settings under which stitchrl and d3rlpy do the same work: ours, and their translation into d3rlpy's.

Both libraries' interpreters import this file, so it imports neither at the top.
"""

import numpy as np

LR = 1e-3
_CRITIC = {"target_rate": 0.005, "actor_lr": LR}
_Q = {"target_period": 100, "penalty": "huber"}
_SHARED = {  # by method, and whether its actions are discrete
    ("bc", False): {},
    ("bc", True): {},
    ("iql", False): _CRITIC | {"expectile": 0.7, "beta": 3},
    ("td3bc", False): _CRITIC | {"layer_norm": False, "alpha": 2.5},
    ("rebrac", False): _CRITIC | {"layer_norm": True, "actor_penalty": 0.05, "critic_penalty": 0.01},
    ("cql", False): _CRITIC | {"alpha": 1.0, "samples": 3},
    ("cql", True): _Q | {"alpha": 1.0},
    ("dqn", True): _Q | {"members": 1},
    ("ensemble", True): _Q | {"members": 32, "independent": True},
    ("qrdqn", True): _Q | {"members": 32},
    ("bcq", True): _Q | {"threshold": 0.3, "logit_penalty": 0.01},
    ("dt", False): {"warmup": 0, "weight_decay": 1e-4, "clip": 0.25},
}


def equal_settings(algo, discrete, **sizes):
    """Our settings for a method that d3rlpy has too. `sizes` are the network's and the batch's."""
    return _SHARED[algo, discrete] | {"lr": LR, "schedule": "constant"} | sizes


def d3rlpy_scalers(algo, arrays, fitted=False):
    """The scaling that we apply. Unless `fitted`, d3rlpy finds its statistics in `fit`, a row at a time."""
    from d3rlpy import preprocessing

    seen, actions, rewards = (arrays[name] for name in ("observations", "actions", "rewards"))
    moments = (seen.mean(0), seen.std(0)) if fitted else ()
    scalers = {"observation_scaler": preprocessing.StandardObservationScaler(*moments)}
    if actions.ndim > 1:
        bounds = (actions.min(0), actions.max(0)) if fitted else ()
        scalers["action_scaler"] = preprocessing.MinMaxActionScaler(*bounds)
    if algo != "bc":
        scalers["reward_scaler"] = preprocessing.MultiplyRewardScaler(float(np.mean(rewards**2) ** -0.5))
    return scalers


def d3rlpy_config(algo, discrete, ours, steps, **common):
    """d3rlpy's configuration for our `equal_settings`. `common` holds its scalers, and any other of its options."""
    common["batch_size"] = ours["batch_size"]
    if algo == "dt":
        return _transformer(ours, common)
    return (
        _one_network(algo, discrete, ours, common)
        if discrete or algo == "bc"
        else _twin(algo, ours, steps, common)
    )


def _one_network(algo, discrete, ours, common):
    from d3rlpy import algos, models

    common |= {"learning_rate": ours["lr"], "encoder_factory": models.VectorEncoderFactory(ours["hidden"])}
    if algo == "bc":
        return algos.DiscreteBCConfig(beta=0, **common) if discrete else algos.BCConfig(**common)
    common["target_update_interval"] = ours["target_period"]
    if algo == "cql":
        return algos.DiscreteCQLConfig(alpha=ours["alpha"], **common)
    if algo == "bcq":
        return algos.DiscreteBCQConfig(
            action_flexibility=ours["threshold"], beta=ours["logit_penalty"], share_encoder=False, **common
        )
    if algo == "qrdqn":
        return algos.DQNConfig(
            q_func_factory=models.QRQFunctionFactory(n_quantiles=ours["members"]), **common
        )
    return algos.DQNConfig(n_critics=ours["members"], **common)


def _twin(algo, ours, steps, common):
    from d3rlpy import algos, models, optimizers

    net = models.VectorEncoderFactory(ours["hidden"])
    critic = models.VectorEncoderFactory(ours["hidden"], use_layer_norm=ours.get("layer_norm", False))
    common |= {"actor_encoder_factory": net, "critic_encoder_factory": critic, "tau": ours["target_rate"]}
    common |= {"actor_learning_rate": ours["actor_lr"], "critic_learning_rate": ours["lr"]}
    if algo == "iql":
        return algos.IQLConfig(
            value_encoder_factory=net,
            actor_optim_factory=optimizers.AdamFactory(
                lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(steps)
            ),
            expectile=ours["expectile"],
            weight_temp=ours["beta"],
            **common,
        )
    if algo == "td3bc":
        return algos.TD3PlusBCConfig(alpha=ours["alpha"], **common)
    if algo == "rebrac":
        return algos.ReBRACConfig(
            actor_beta=ours["actor_penalty"], critic_beta=ours["critic_penalty"], **common
        )
    return algos.CQLConfig(
        temp_learning_rate=ours["lr"],
        conservative_weight=ours["alpha"],
        alpha_learning_rate=0,
        n_action_samples=ours["samples"],
        **common,
    )


def _transformer(ours, common):
    from d3rlpy import algos, models, optimizers

    return algos.DecisionTransformerConfig(
        learning_rate=ours["lr"],
        # Its default encoder has two hidden layers, and also sets the blocks' width.
        encoder_factory=models.VectorEncoderFactory([ours["width"]], exclude_last_activation=True),
        optim_factory=optimizers.AdamWFactory(weight_decay=ours["weight_decay"], clip_grad_norm=ours["clip"]),
        context_size=ours["context"],
        num_layers=ours["layers"],
        num_heads=ours["heads"],
        attn_dropout=ours["dropout"],
        resid_dropout=ours["dropout"],
        embed_dropout=0,  # we have none
        activation_type="gelu",
        **common,
    )
