"""`MujocoTask` against plain MuJoCo and against Gymnasium's environment on the same model."""

import copy
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlkit
from benchmarks.mujoco_tasks import Cheetah
from rlkit.errors import InputError, NumericalError
from rlkit.mjcf import MujocoSettings, MujocoTask
from rlkit.registry import make_batched
from tests.support.runs import SMALL_PPO, assert_same_run, train_until_paused

SLIDER = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody>
<body name="cart"><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>"""
BALL = """<mujoco><asset><hfield name="terrain" nrow="80" ncol="80" size="1 1 1 1"/></asset>
<worldbody><geom type="plane" size="1 1 0.1"/><body name="ball" pos="0 0 0.1">
<joint name="z" type="slide" axis="0 0 1"/><geom size="0.1" mass="2"/></body></worldbody>
<actuator><motor joint="z"/></actuator></mujoco>"""
CLOTH = """<mujoco><option integrator="discrete"/><worldbody><geom type="plane" size="1 1 0.1"/>
<flexcomp name="cloth" type="grid" dim="2" count="2 2 1" spacing=".1 .1 .1" pos="0 0 .006"
radius=".002"><contact ipc="true"/><elasticity young="1e4" thickness=".01" elastic2d="stretch"/>
</flexcomp><body pos="1 1 1"><joint name="x"/><geom size="0.1"/></body></worldbody>
<actuator><motor joint="x"/></actuator></mujoco>"""
ROBOT_FILES = {
    "scene.xml": """<mujoco><include file="robot.xml"/>
<worldbody><geom type="plane" size="5 5 0.1"/></worldbody></mujoco>""",
    "robot.xml": """<mujoco><compiler meshdir="assets"/><asset><mesh file="foot.obj"/></asset>
<worldbody><body pos="0 0 0.25"><freejoint/><geom size="0.08"/><site name="imu"/>
<body><joint name="hip" axis="0 1 0" damping="0.2" armature="0.01"/><site name="ankle"/>
<geom type="mesh" mesh="foot" pos="0 0 -0.2"/></body></body></worldbody>
<actuator><position joint="hip" kp="5" ctrlrange="-1 1"/></actuator>
<sensor><gyro site="imu"/><accelerometer site="imu"/><force site="ankle"/></sensor></mujoco>""",
    "assets/foot.obj": "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\n"
    "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}
FORCE_FIELDS = "cfrc_ext", "cfrc_int", "cacc", "qacc", "qacc_smooth", "qfrc_constraint"
STATE_FIELDS = "qpos", "qvel", "xpos", "sensordata", "subtree_linvel", "subtree_angmom", "energy"
FIELDS = *FORCE_FIELDS, *STATE_FIELDS, "qfrc_inverse"


class Slider(MujocoTask):
    mjcf, frame_skip = SLIDER, 10

    def prepare(self):
        self.goals, self.positions = np.zeros(self.num_envs), self.physics.body("cart").xpos

    def start(self, ids):
        self.goals[ids] = self.positions[ids, 0] + [self.generators[i].normal() for i in ids]

    def reward(self, ids, actions):
        return -abs(self.positions[ids, 0] - self.goals[ids])


class DriftingMassSlider(Slider):
    """Its mass depends on every earlier episode."""

    def start(self, ids):
        super().start(ids)
        factors = [self.generators[i].uniform(0.8, 1.2) for i in ids]
        self.physics.expand("body_mass")[ids, 1] *= factors


class CountingSlider(Slider):
    """Every third episode samples gravity from the global RNG, and it reads on-demand fields."""

    def prepare(self):
        super().prepare()
        self.episode_counts = np.zeros(self.num_envs, int)

    def start(self, ids):
        super().start(ids)
        self.episode_counts[ids] += 1
        for i in ids[self.episode_counts[ids] % 3 == 1]:
            self.physics.expand("opt.gravity")[i, 0] = np.random.normal()  # noqa: NPY002

    def observe(self, ids):
        return self.physics.cacc[ids, 1]


class Robot(MujocoTask):
    frame_skip = 4

    def reward(self, ids, actions):
        return self.physics.cfrc_ext[ids, :, 5].sum(1)


def make_task(mjcf, num_envs=2, base=MujocoTask, **members):
    defaults = {"mjcf": mjcf, "__module__": __name__, "reward": lambda self, ids, actions: 0}
    env = type("Task", (base,), defaults | members)(MujocoSettings(), num_envs)
    env.reset(env.all_ids, range(num_envs))
    return env


def step_task(env, action=0.0):
    return env.step(np.full((env.num_envs, *env.action_space.shape), action), env.all_ids)


def step_mujoco(model, data, action, substeps):
    """Step plain MuJoCo, and return the expected value of each of `FIELDS`."""
    data.ctrl[:] = action
    mujoco.mj_step(model, data, substeps)
    data = copy.copy(data)
    mujoco.mj_rnePostConstraint(model, data)
    mujoco.mj_fwdAcceleration(model, data)
    values = {name: getattr(data, name).copy() for name in FORCE_FIELDS}
    for function in "step1", "subtreeVel", "energyPos", "energyVel":
        getattr(mujoco, f"mj_{function}")(model, data)
    values |= {name: getattr(data, name).copy() for name in STATE_FIELDS}
    mujoco.mj_forward(model, data)
    mujoco.mj_inverse(model, data)
    return values | {"qfrc_inverse": data.qfrc_inverse}


@pytest.fixture
def robot_path(tmp_path):
    (tmp_path / "assets").mkdir()
    for name, text in ROBOT_FILES.items():
        (tmp_path / name).write_text(text)
    return str(tmp_path / "scene.xml")


@pytest.mark.parametrize("num_envs", [3, 130])
def test_half_cheetah_matches_gymnasium(num_envs):
    reference, rng = gym.make("HalfCheetah-v5"), np.random.default_rng(0)
    with closing(make_batched(f"{Cheetah.__module__}:Cheetah", num_envs)) as env:
        assert env.action_space == reference.action_space
        ids = env.all_ids[1:]
        for seed in range(2):
            observations = env.reset(ids, [seed] * len(ids))
            assert_allclose(observations[-1], reference.reset(seed=seed)[0], atol=1e-6)
            for action in rng.uniform(-1, 1, (15, 6)).astype("f4"):
                step = env.step(np.tile(action, (len(ids), 1)), ids)
                observation, reward, *_ = reference.step(action)
                assert_allclose(step.observations[-1], observation, atol=1e-4)
                assert step.rewards[0] == pytest.approx(reward, abs=1e-5)


def assert_robot_matches_mujoco(path, step_count=300):
    model = mujoco.MjModel.from_xml_path(path)
    data, env = mujoco.MjData(model), make_task(path, base=Robot, reward=Robot.reward)
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (step_count, model.nu))
    for action in actions:
        step_task(env, action)
        for name, expected in step_mujoco(model, data, action, Robot.frame_skip).items():
            assert_array_equal(getattr(env.physics, name)[1], expected, name)

    class ZeroPolicy:
        def predict(self, observations, *args, **kwargs):
            return np.zeros((len(observations), model.nu)), None

    data = mujoco.MjData(model)
    forces = [step_mujoco(model, data, 0, Robot.frame_skip)["cfrc_ext"] for _ in actions]
    overrides = {"env.mjcf": path, "env.max_episode_steps": step_count}
    result = rlkit.evaluate(policy=ZeroPolicy(), env=Robot, overrides=overrides, episodes=2)
    assert result.mean_return == pytest.approx(np.array(forces)[..., 5].sum(), rel=1e-12)
    assert result.mean_return > step_count


def test_robot_with_include_and_mesh_matches_mujoco(robot_path):
    assert_robot_matches_mujoco(robot_path)


@pytest.mark.skipif("MUJOCO_MENAGERIE" not in os.environ, reason="MUJOCO_MENAGERIE is not set")
def test_menagerie_robot_matches_mujoco():
    assert_robot_matches_mujoco(f"{os.environ['MUJOCO_MENAGERIE']}/unitree_g1/scene.xml")


@pytest.mark.parametrize("num_envs", [2, 130])
@pytest.mark.parametrize("name", FIELDS)
def test_first_read_is_exact_and_changes_nothing(name, num_envs, robot_path):
    env = make_task(robot_path, num_envs, frame_skip=30)
    data = mujoco.MjData(env.model)
    for action, field in (0.5, "qpos"), (-0.5, "qpos"), (0.2, name), (0, name), (0, "qvel"):
        step_task(env, action)
        expected = step_mujoco(env.model, data, action, 30)
        assert_array_equal(getattr(env.physics, field)[-1], expected[field])
    assert expected[name].any()


@pytest.mark.parametrize("num_envs", [2, 130])
def test_resting_ball_contact_force_is_its_weight(num_envs):
    env = make_task(BALL, num_envs, frame_skip=500)
    positions = env.physics.xpos
    step_task(env)
    assert_allclose(env.physics.body("ball").cfrc_ext[:, 5], 19.62, rtol=1e-4)
    data, force = env.physics.get_data(1), np.zeros(6)
    mujoco.mj_contactForce(env.model, data, 0, force)
    assert force[0] == pytest.approx(19.62, rel=1e-4)
    assert_array_equal(positions[:, 1, 2], 0.1 + env.physics.qpos[:, 0])


def test_first_read_in_start_matches_later_reads():
    def start(self, ids):
        self.physics.expand("body_pos")[ids, 1, 2] = 1
        heights.append(self.physics.xpos[0, 1, 2])
        self.physics.forward(ids)
        heights.append(self.physics.xpos[0, 1, 2])

    heights = []
    make_task(BALL, start=start)
    make_task(BALL, start=start, prepare=lambda self: self.physics.xpos)
    assert heights == [0.1, 1, 0.1, 1]


def test_set_models_gives_each_environment_its_own_model():
    def prepare(self):
        sources = BALL, BALL.replace('mass="2"', 'mass="5"')
        self.physics.set_models(map(mujoco.MjModel.from_xml_string, sources))

    env = make_task(BALL, frame_skip=500, prepare=prepare)
    step_task(env)
    assert_allclose(env.physics.cfrc_ext[:, 1, 5], [2 * 9.81, 5 * 9.81], rtol=1e-4)


def test_named_views_stay_live_across_reads_and_writes():
    env = make_task(SLIDER, base=Slider)
    physics = env.physics
    assert (env.step_seconds, env.defines_success) == (0.1, False)
    assert physics.body("cart").mass.ravel().tolist() == [2, 2]
    assert physics.joint("x").qvel.tolist() == physics.qvel.tolist() == [[0], [0]]
    physics.body("cart").mass = [[1], [4]]
    physics.joint("x").qvel = 1
    step_task(env, 4)
    assert physics.body("cart").mass.ravel().tolist() == [1, 4]
    assert_allclose(physics.joint("x").qvel, [[1.4], [1.1]])
    assert_allclose(env.positions[:, 0], physics.qpos[:, 0])


@pytest.mark.parametrize("hook", ["prepare", "start", "act"])
def test_derived_constants_follow_expanded_fields(hook):
    def write_mass(self, *_):
        self.physics.expand("body_mass")[:, 1] = 2, 50

    env = make_task(BALL, frame_skip=100, **{hook: write_mass})
    step_task(env)
    for env_index, mass in enumerate((2, 50)):
        model = mujoco.MjModel.from_xml_string(BALL)
        model.body_mass[1] = mass
        mujoco.mj_setConst(model, mujoco.MjData(model))
        expected = step_mujoco(model, mujoco.MjData(model), 0, 100)
        for name in "qpos", "cfrc_ext":
            assert_array_equal(getattr(env.physics, name)[env_index], expected[name])


@pytest.mark.parametrize("hook", ["prepare", "start", "act"])
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda env: env.model.opt.gravity.fill(1), r'physics.expand\("opt.gravity"\)'),
        (lambda env: setattr(env.model.opt, "timestep", 1), r'physics.expand\("opt.timestep"\)'),
        (lambda env: env.model.body("ball").mass.fill(1), r'physics.expand\("body_mass"\)'),
        (lambda env: mujoco.mj_setTotalmass(env.model, 1), r'physics.expand\("body_inertia"\)'),
        (lambda env: env.model.hfield_data.fill(1), "hfield_data.*physics.set_models"),
        (lambda env: setattr(env, "model", None), "build_model"),
    ],
)
def test_model_write_raises_and_names_the_alternative(hook, write, message):
    with pytest.raises(InputError, match=message):
        step_task(make_task(BALL, **{hook: lambda self, *_: write(self)}))


def test_expanded_gravity_takes_effect():
    def start(self, ids):
        self.physics.expand("opt.gravity")[ids, 0] = -1.62

    env = make_task(SLIDER, frame_skip=100, start=start)
    assert_allclose(step_task(env).observations[:, 1], -1.62)


@pytest.mark.parametrize("memory", ["12K", "24K", "48K"])
def test_contact_overflow_raises(memory):
    geoms = "".join(f'<geom type="box" size=".1 .1 .1" pos="{x} 0 0"/>' for x in range(30))
    mjcf = BALL.replace('<geom size="0.1" mass="2"/>', geoms).replace("0 0 0.1", "0 0 0.2")
    with pytest.raises(InputError, match="<size memory="):
        step_task(
            make_task(mjcf.replace("<asset>", f'<size memory="{memory}"/><asset>'), frame_skip=200)
        )


def test_unstable_simulation_raises_and_recovers_on_reset():
    env = make_task(SLIDER)
    env.physics.qvel[1] = 1e12
    with pytest.raises(NumericalError, match="unstable"):
        step_task(env)
    env.reset(env.all_ids)
    assert not step_task(env).observations.any()


def test_warning_from_worker_thread_is_reported(capfd):
    env = Slider(MujocoSettings(), 64, threads=2)
    env.reset(env.all_ids)
    env.physics.time[:], env.physics.qvel[:] = env.all_ids + 1000, 1e12
    with pytest.raises(NumericalError):
        step_task(env)
    assert capfd.readouterr().err.count("MuJoCo warning: Nan, Inf or huge value in QVEL") == 64


def test_observe_can_sample_noise_during_construction():
    def observe(self, ids):
        return [self.generators[i].normal(size=3) for i in ids]

    env = make_task(SLIDER, observe=observe)
    assert env.observation_space.shape == (3,)
    expected = np.random.default_rng(7).normal(size=3).astype("f4")
    assert_array_equal(env.reset(env.all_ids[:1], [7])[0], expected)


@pytest.mark.parametrize(
    ("mjcf", "substeps"),
    [(CLOTH, 10), (BALL.replace("<asset>", '<option><flag sleep="enable"/></option><asset>'), 80)],
    ids=["ipc", "sleep"],
)
def test_hidden_state_models_match_mujoco_above_128_envs(mjcf, substeps):
    env = make_task(mjcf, 129, frame_skip=substeps)
    ids = env.all_ids[-1:]
    for _ in range(2):
        env.reset(ids)
        data = mujoco.MjData(env.model)
        mujoco.mj_forward(env.model, data)
        for _ in range(4):
            env.step(np.zeros((1, 1)), ids)
            mujoco.mj_step(env.model, data, substeps)
            assert_array_equal(env.physics.qpos[-1], data.qpos)
        mujoco.mj_rnePostConstraint(env.model, data)
        assert_array_equal(env.physics.cacc[-1], data.cacc)


def test_physics_state_dict_restores_model_fields_and_outputs():
    source, target = (make_task(SLIDER, base=cls) for cls in (DriftingMassSlider, Slider))
    step_task(source, 1)
    target.physics.load_state_dict(source.physics.state_dict())
    for _ in range(2):
        for name in "qpos", "xpos", "qacc":
            assert_array_equal(getattr(target.physics, name), getattr(source.physics, name))
        step_task(source, 1), step_task(target, 1)


@pytest.mark.parametrize("task", ["DriftingMassSlider", "CountingSlider"])
def test_run_on_model_file_resumes_exactly(task, tmp_path):
    (path := tmp_path / "slider.xml").write_text(SLIDER.replace('mass="2"', 'mass="1"'))
    overrides = SMALL_PPO | {"steps": 640, "env.id": f"{__name__}:{task}", "env.mjcf": str(path)}
    expected = rlkit.train("pendulum-ppo", out=tmp_path / "a", overrides=overrides, progress=False)
    paused = train_until_paused(400, "pendulum-ppo", overrides, tmp_path / "b")
    rlkit.resume(paused, trust=True, progress=False)
    assert_same_run(expected.run, paused)
    assert Slider(MujocoSettings(mjcf=str(path)), 1).model.body_mass[1] == 1


def test_frame_renders_the_environment_model():
    script = f"""
from rlkit.mjcf import MujocoSettings, MujocoTask
class Task(MujocoTask):
    mjcf, reward = {SLIDER!r}, None
env = Task(MujocoSettings(), 2)
env.physics.expand("geom_rgba")[:, 0] = [1, 0, 0, 1], [0, 0, 1, 1]
env.reset(env.all_ids)
print(*(env.frame(i).sum((0, 1)).argmax() for i in (0, 1, 0)))
env.close()
"""
    # A process can load only one OpenGL backend.
    variables = os.environ | {"MUJOCO_GL": "egl"}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    if result.returncode and b"EGL" in result.stderr:
        pytest.skip("EGL is not available")
    assert result.stdout.split() == [b"0", b"2", b"0"], result.stderr


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"mjcf": ""}, "has no model"),
        ({"mjcf": "absent.xml"}, Path(__file__).with_name("absent.xml").as_posix()),
        ({"mjcf": SLIDER.replace("slide", "slip")}, "slip"),
        ({"mjcf": SLIDER.replace('<motor joint="x"/>', "")}, "no actuator"),
        ({"reward": lambda self, ids, actions: actions}, r"reward returned shape \(2, 1\)"),
        ({"reward_names": ("a", "b")}, "returned 1 term"),
        ({"terminated": lambda self, ids: self.physics.qpos[ids] > 1}, r"shape \(2, 1\)"),
        ({"observe": lambda self, ids: self.physics.qpos[0]}, "observe returned shape"),
    ],
)
def test_invalid_task_definition_raises(members, message):
    with pytest.raises(InputError, match=message):
        step_task(make_task(**{"mjcf": SLIDER} | members))
