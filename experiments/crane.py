"""The crane study: how GAIL's weight changes PPO's learning. Copy this to start your own."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

import rlkit
from rlkit.arrays import Floats
from rlkit.experiments.comparing import add_comparison
from rlkit.experiments.study import Arm, Lab
from rlkit.reports.report import Report
from rlkit.runs.results import Run
from rlkit.statistics import iqm, lead

WEIGHTS = 0.25, 0.5, 0.75, 1.0
OUTER_WEIGHTS = 0.25, 1.0
PPO_ONLY = "PPO alone"
TUNED = "PPO alone, its own learner"
# The best trial of a search for PPO alone. docs/results.md has the command.
TUNED_SETTINGS = {
    "agent.learning_rate": 1.1e-3,
    "agent.gae_lambda": 0.99,
    "agent.log_std_init": -0.65,
    "env.scales.goal": 0.76,
}
# Explicit, because an override of any other `gail` key would enable GAIL.
NO_GAIL = {"gail.weight": 0.0}
# Sensitivity checks of two design choices that affect the claims.
ALTERNATIVE_REWARD = ", -log(1 - D)"
LOOSE_TOLERANCES = ", 0.5 m and 2 degrees"
VARIANTS: dict[str, dict[str, object]] = {
    ALTERNATIVE_REWARD: {"gail.form": "minus_log_one_minus_d"},
    LOOSE_TOLERANCES: {"env.success_radius": 0.5, "env.success_sway_deg": 2.0},
}
_Statistic = Callable[[Floats], float | np.floating]


def crane(lab: Lab) -> Report:
    size = {"steps": 250_000, "eval_episodes": 50} if lab.quick else {"eval_episodes": 1000}

    def make_gail_arms(variant: str = "", weights: Sequence[float] = WEIGHTS) -> list[Arm]:
        overrides = size | VARIANTS.get(variant, {})
        return [
            Arm(f"GAIL {w}{variant}", "crane-gail", overrides | {"gail.weight": w}) for w in weights
        ]

    alone = [
        Arm(PPO_ONLY, "crane-ppo", size | NO_GAIL),
        Arm(TUNED, "crane-ppo", size | NO_GAIL | TUNED_SETTINGS),
    ]
    # Each section's title, file name prefix, arms, and the variant whose claims it tests.
    sections: list[tuple[str, str, list[Arm], str | None]] = [
        ("The study's five arms, and PPO alone once more", "", [*alone, *make_gail_arms()], "")
    ]
    if lab.checks:
        looser = [
            Arm(
                PPO_ONLY + LOOSE_TOLERANCES,
                "crane-ppo",
                size | NO_GAIL | VARIANTS[LOOSE_TOLERANCES],
            ),
            *make_gail_arms(LOOSE_TOLERANCES, OUTER_WEIGHTS),
        ]
        cloning = [
            Arm("cloning alone", "crane-bc", size | NO_GAIL, fixed={"steps": 0}),
            Arm("cloning, then PPO", "crane-bc-ppo", size | NO_GAIL),
        ]
        sections += [
            (
                "Check: the reward -log(1 - D)",
                "other-form-",
                make_gail_arms(ALTERNATIVE_REWARD),
                ALTERNATIVE_REWARD,
            ),
            ("Check: tolerances of 0.5 m and 2 degrees", "looser-", looser, LOOSE_TOLERANCES),
            ("Check: weight 0.1", "light-", make_gail_arms(weights=[0.1]), None),
            ("Behaviour cloning, from the same demonstrations", "cloning-", cloning, None),
        ]
    all_arms = [arm for _, _, arms, _ in sections for arm in arms]
    runs = lab.train(all_arms, lab.seed_count(full=10, quick=2))

    report = Report(
        "Gantry crane: PPO with GAIL",
        "PPO learns to bring a swinging load to rest at a goal, alone and with GAIL's reward at "
        "four weights. The study's constants are lost, and ours stand in for them. Three of our "
        "choices bear on its claims. The tolerances of 0.3 m and 1 degree were taken after PPO "
        "alone solved 0.5 m and 2 degrees. GAIL's reward is log D at scale 0.01, where the study's "
        "toolkit uses -log(1 - D). --checks runs those two the other way. And the learner was "
        "tuned with GAIL on, so PPO alone also runs with settings from a search of its own. "
        "The demonstrations are scripted, and return never includes "
        "GAIL's reward.",
        reproduces=True,
    )
    for title, prefix, arms, variant in sections:
        finished = {arm.name: runs[arm.name] for arm in arms if arm.name in runs}
        report.heading(title)
        add_comparison(report, finished, prefix)
        report.metrics(
            f"{prefix}endings", "Outcomes of the training episodes.", summarize_training(finished)
        )
        if variant is not None:
            add_claims(report, runs, variant)
    return report


def aggregate_episodes(
    runs: Sequence[Run],
    column: str,
    start: float,
    end: float,
    statistic: _Statistic = np.mean,
) -> Floats:
    """Return each run's `statistic` of `column` between the fractions `start` and `end` of it."""
    values = [run.between(column, start * run.steps, end * run.steps) for run in runs]
    return np.array([statistic(span) if len(span) else np.nan for span in values])


def summarize_training(arms: Mapping[str, Sequence[Run]]) -> dict[str, dict[str, Floats]]:
    return {
        name: {
            "training_length": aggregate_episodes(runs, "length", 0, 1),
            "training_failure_rate": aggregate_episodes(runs, "failure", 0, 1),
            "training_timeout_rate": 1 - aggregate_episodes(runs, "terminated", 0, 1),
            "return_in_middle_third": aggregate_episodes(runs, "return", 1 / 3, 2 / 3),
            "return_in_last_sixth": aggregate_episodes(runs, "return", 5 / 6, 1),
        }
        for name, runs in arms.items()
        if runs[0].steps
    }


def add_claims(report: Report, runs: Mapping[str, Sequence[Run]], variant: str) -> None:
    """Test the study's claims on training episodes, as its figure does. A positive margin holds."""
    baseline, weights = (
        (PPO_ONLY + LOOSE_TOLERANCES, OUTER_WEIGHTS)
        if variant == LOOSE_TOLERANCES
        else (PPO_ONLY, WEIGHTS)
    )
    names = [baseline, *(f"GAIL {weight}{variant}" for weight in weights)]
    if not all(name in runs for name in names):
        report.claim(f"The claims{variant}", "", "An arm has no finished run", "inconclusive")
        return
    arms = [runs[name] for name in names]

    def aggregate_arms(
        column: str, start: float, end: float, statistic: _Statistic = np.mean
    ) -> list[Floats]:
        """Aggregate each arm: PPO alone first, then the GAIL weights in order."""
        return [aggregate_episodes(arm, column, start, end, statistic) for arm in arms]

    def compute_returns_by_sixth(arm: Sequence[Run]) -> Floats:
        return np.array([aggregate_episodes(arm, "return", k / 6, (k + 1) / 6) for k in range(6)])

    baselines = {variant: arms[0]}
    if not variant and TUNED in runs:
        baselines[", with its own learner"] = runs[TUNED]
    for label, alone in baselines.items():
        margin = lead(
            [compute_returns_by_sixth(arm) for arm in arms[1:]], [compute_returns_by_sixth(alone)]
        )
        report.claim_above_zero(
            f"1. PPO alone has the lowest return throughout{label}",
            "lowest",
            {"the weights' smallest lead in any sixth of training": margin},
        )
    if variant == LOOSE_TOLERANCES:
        return

    lengths, failures = aggregate_arms("length", 0, 1), aggregate_arms("failure", 0, 1)
    report.claim_above_zero(
        f"2. PPO alone has shorter episodes because it leaves the workspace{variant}",
        "shorter, by failing",
        {
            "steps shorter": lead(lengths[1:], lengths[:1]),
            "higher failure rate": lead(failures[:1], failures[1:]),
        },
    )

    timeouts = 1 - iqm(aggregate_arms("terminated", 0, 1)[0])
    report.text(
        f"On claim 2: of PPO alone's training episodes, {iqm(failures[0]):.0%} fail and "
        f"{timeouts:.0%} run to the time limit. They last {iqm(lengths[0]):.0f} steps, and those "
        f"of the four weights at most {max(map(iqm, lengths[1:])):.0f}."
    )

    returns = aggregate_arms("return", 1 / 3, 2 / 3)
    spreads = aggregate_arms("return", 1 / 3, 2 / 3, np.std)
    report.claim_above_zero(
        f"3. Weight 1.0 is best and steadiest at 1-2M steps{variant}",
        "best and steadiest",
        {
            "lead in return": lead(returns[4:], returns[:4]),
            "lower deviation of return than the other weights": lead(spreads[1:4], spreads[4:]),
        },
    )

    returns, lengths = aggregate_arms("return", 5 / 6, 1), aggregate_arms("length", 5 / 6, 1)
    report.claim_above_zero(
        f"4. Weights 0.25 and 0.5 are best at 3M, in return and in length{variant}",
        "best in both",
        {
            "lead in return": lead(returns[1:3], [returns[0], *returns[3:]]),
            "steps shorter than the other weights": lead(lengths[3:], lengths[1:3]),
        },
    )


if __name__ == "__main__":
    rlkit.study_command(crane)
