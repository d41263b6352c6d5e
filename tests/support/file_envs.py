"""Environments whose reward depends on files, and the functions that write those files."""

import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv
from PIL import Image

from rlkit.mjcf import MujocoTask


class FileReward(gym.Env):
    """The reward of the single step is the number in `path`, or the sum over that directory."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, path="default.txt", log_file=None):
        self.path, self.log_file = Path(path), log_file
        self.value = self.read_value()

    def read_value(self):
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return sum(float(file.read_text()) for file in files)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if self.log_file:
            with Path(self.log_file).open("a") as file:
                file.write("row\n")
        return 0, self.value, True, False, {}


gym.register("Registered-v0", f"{__name__}:FileReward", kwargs={"path": "registered.txt"})


class ClassAttribute(FileReward):
    file = "attribute.txt"

    def read_value(self):
        return float(Path(self.file).read_text())


class LazyReward(FileReward):
    """Reads its file at every step, and never during construction."""

    def read_value(self):
        return None

    def step(self, action):
        return 0, float(Path("lazy.txt").read_text()), True, False, {}


class GlobReward(FileReward):
    def read_value(self):
        return sum(float(file.read_text()) for file in Path().glob("*.value"))


class SampledLevel(FileReward):
    """Samples one of 1,000 files at its first reset."""

    def read_value(self):
        return None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        level = Path(f"levels/{self.np_random.integers(1000)}.txt")
        self.value = self.value or float(level.read_text())
        return 0, {}


class WorkerOnlyReader(FileReward):
    """Is slow enough to get worker processes, and reads its file only there."""

    def __init__(self, parent_pid):
        self.parent_pid = parent_pid

    def step(self, action):
        time.sleep(1e-3)
        if os.getpid() != self.parent_pid:
            Path("worker.txt").read_text()
        return 0, 0.0, True, False, {}


class ExternalSimulator(FileReward):
    """Reads a file that its subprocess writes."""

    def read_value(self):
        subprocess.run("echo $$ > simulator.out", shell=True, check=True)
        return float(Path("simulator.out").read_text())


def write_mesh(path, size):
    vertices = f"v 0 0 0\nv {size} 0 0\nv 0 1 0\nv 0 0 1\n"
    Path(path).write_text(vertices + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")


MODEL_XML = {
    "scene.xml": """<mujoco>
        <!-- MuJoCo accepts -- in a comment. -->
        <compiler meshdir="meshes" texturedir="textures"/>
        <include file="parts/body.xml"/>
        <asset>
            <model name="tool" file="tool/tool.xml"/>
            <texture name="skin" type="2d" file="skin.png"/>
            <hfield name="ground" file="ground.png" size="1 1 1 1"/>
        </asset>
        <worldbody><body pos="5 0 0"><attach model="tool" body="tip" prefix="t"/></body></worldbody>
        <actuator><motor joint="hinge" ctrlrange="-1 1"/></actuator>
    </mujoco>""",
    "parts/body.xml": """<mujoco>
        <asset><mesh name="link" file="link.obj"/></asset>
        <worldbody><body><joint name="hinge"/><geom type="mesh" mesh="link" density="6"/></body>
        </worldbody>
    </mujoco>""",
    "tool/tool.xml": """<mujoco>
        <asset><mesh name="tip" file="link.obj"/></asset>
        <worldbody><body name="tip"><geom type="mesh" mesh="tip" density="6"/></body></worldbody>
    </mujoco>""",
}
MODEL_FILES = {*MODEL_XML, "meshes/link.obj", "tool/link.obj"}
MODEL_FILES |= {"textures/skin.png", "meshes/ground.png"}


def write_model(directory="model", link_mass=1):
    """Write a model whose total mass is `link_mass` + 2. Two of its meshes share a file name."""
    directory = Path(directory)
    for name in MODEL_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.new("RGB", (4, 4)).save(directory / name)
    for name, xml in MODEL_XML.items():
        (directory / name).write_text(xml)
    write_mesh(directory / "meshes/link.obj", link_mass)
    write_mesh(directory / "tool/link.obj", 2)


class MassTask(MujocoTask):
    """The reward is the model's total mass."""

    def reward(self, ids, actions):
        return np.full(len(ids), self.model.body_mass.sum())


class InlineMassTask(MassTask):
    mjcf = """<mujoco>
        <compiler meshdir="model/meshes"/>
        <include file="model/parts/body.xml"/>
        <worldbody><body pos="5 0 0"><geom size="1" mass="2"/></body></worldbody>
        <actuator><motor joint="hinge" ctrlrange="-1 1"/></actuator>
    </mujoco>"""


class SpecMassTask(MassTask):
    def build_model(self):
        return mujoco.MjSpec.from_file(str(Path("model/scene.xml").absolute())).compile()


class MassEnv(gym.Env):
    """Loads its model without rlkit or Gymnasium."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.mass = mujoco.MjModel.from_xml_path("model/scene.xml").body_mass.sum()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.mass, True, False, {}


class GymnasiumMassEnv(MujocoEnv):
    def __init__(self, xml_file="./model/scene.xml"):
        super().__init__(xml_file, 1, gym.spaces.Box(-1, 1, (1,)))

    def reset_model(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        return np.zeros(1, np.float32), self.model.body_mass.sum(), True, False, {}
