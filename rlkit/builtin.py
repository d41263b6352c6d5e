"""Register the built-in environments, algorithms, exporters and recipes without importing them."""

from rlkit.registry import ANY_CLASS, EXPORTERS, RECIPE_PACKAGES, register, register_algorithm

register("rlkit/GantryCrane-v0", "rlkit.envs.crane.env:GantryCrane", 1000, "crane")
register("rlkit/SlewingCrane-v0", "rlkit.envs.crane.env:SlewingCrane", 1000, "slewing")
register("rlkit/Warehouse-v0", "rlkit.envs.warehouse.env:Warehouse", 1000, "warehouse")
register("rlkit/FrozenLake-v0", "rlkit.envs.lake.env:FrozenLake", 200, "lake")
# Each episode also has a shorter step limit, computed from the length of its route.
register("rlkit/ShipEncounter-v0", "rlkit.envs.ship.planning.env:ShipEncounter", 1_000_000, "ship")
register("rlkit/ShipHelm-v0", "rlkit.envs.ship.helm.env:ShipHelm", 1_000_000, "helm")

register_algorithm(
    "ppo",
    "rlkit.agents.ppo.settings:PPOSettings",
    "rlkit.agents.ppo.learner:PPOLearner",
    tables={
        "gail": "rlkit.agents.imitation_settings:GailSettings",
        "cloning": "rlkit.agents.imitation_settings:CloningSettings",
    },
)
register_algorithm(
    "dqn", "rlkit.agents.dqn.settings:DQNSettings", "rlkit.agents.dqn.learner:DQNLearner"
)
register_algorithm(
    "q",
    "rlkit.agents.tabular.settings:TabularSettings",
    "rlkit.agents.tabular.learner:TabularLearner",
)
for names, learner in (
    (("sac", "td3"), "rlkit.agents.off_policy.models:ActorCriticLearner"),
    (("a2c", "tqc", "crossq", "qrdqn", ANY_CLASS), "rlkit.agents.sb3.adapter:SB3AdapterLearner"),
):
    for name in names:
        register_algorithm(name, "rlkit.agents.sb3.settings:SB3Settings", learner)

EXPORTERS[".onnx"] = "rlkit.agents.export.to_onnx:to_onnx"
EXPORTERS[".zip"] = "rlkit.agents.export.to_sb3:to_sb3"

RECIPE_PACKAGES.append("rlkit.experiments")
