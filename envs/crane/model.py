"""The MuJoCo model: two slide joints and a rope of rigid segments that ends in a point mass.

With slings, the rope ends in the hook, and the load is one more body below it.

A slewing crane uses the same model. The rope depends only on the motion of its pivot, so the slide
joints follow the trolley's path on the jib.
"""

import math
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch

from rlkit.arrays import Array, Ids
from rlkit.envs.crane.settings import GRAVITY, CraneSettings, compute_swing_frequency, get_bounds

# The maximum swing phase per substep in radians, which keeps the period error within 0.05%.
_MAX_PHASE_PER_SUBSTEP = 0.1
_MAX_FLUTTER_PHASE, _MAX_FLUTTER_SUBSTEPS = 0.25, 12
# MuJoCo requires a body to have nonzero inertia about its joint.
MIN_SLING_LENGTH = 0.01
# The drive inertia is so large that the load cannot move it. A compliant drive would damp the sway
# without any control.
_DRIVE_TO_LOAD_INERTIA = 1e8
# A thin rope has almost no axial inertia. This fraction of the swing inertia keeps the top joint
# well conditioned.
_TWIST_TO_SWING_INERTIA = 2e-4
# It follows the trolley's two degrees of freedom and the top joint's three.
FIRST_ROPE_DOF = 5
# The load's central inertia as a fraction of its inertia about the hook: nearly a point mass.
_LOAD_INERTIA = 1e-6
_BODY_INERTIA = np.array([1, 1, 1000])
# One value, or one per environment.
_Value = float | Array


def compute_substep_count(config: CraneSettings) -> int:
    shortest = get_bounds(config.rope_length)[0] - max(0, *get_bounds(config.hoist))
    frequency = compute_swing_frequency(shortest)
    count = math.ceil(frequency * config.step_seconds / _MAX_PHASE_PER_SUBSTEP)
    if not config.has_slings:
        return count
    # A range can start at 0. Its shortest slings get armature instead of more substeps.
    sling = max(get_bounds(config.sling_length)[0], get_bounds(config.sling_length)[1] / 3)
    flutter = _compute_flutter_frequency(shortest, sling, config.min_hook_fraction)
    phase = flutter * config.step_seconds
    return max(count, min(math.ceil(phase / _MAX_FLUTTER_PHASE), _MAX_FLUTTER_SUBSTEPS))


def _compute_flutter_frequency(
    rope_length: _Value, sling_length: _Value, hook_fraction: _Value
) -> _Value:
    """Return an upper bound in rad/s on the second mode, in which the hook oscillates."""
    squared = GRAVITY * (1 + 1 / hook_fraction) * (1 / rope_length + 1 / sling_length)
    return np.sqrt(squared)


def compute_drive_inertia(config: CraneSettings) -> float:
    return _DRIVE_TO_LOAD_INERTIA * get_bounds(config.load_mass)[1]


class _Segment(NamedTuple):
    mass: _Value
    depth: _Value
    central_inertia: _Value


class _Rope:
    """Segment masses, armature and damping, derived from the rope length and the load."""

    def __init__(
        self,
        config: CraneSettings,
        rope_length: _Value,
        load_mass: _Value,
        hook_mass: _Value,
        sling: _Value,
    ) -> None:
        end_mass = hook_mass + load_mass * (not config.has_slings)
        suspended_mass = hook_mass + load_mass
        substep = config.step_seconds / compute_substep_count(config)
        self.length = length = rope_length / config.rope_segments
        rope_mass = config.rope_mass_per_metre * rope_length
        self.twist = _TWIST_TO_SWING_INERTIA * suspended_mass * rope_length**2
        # Transverse waves in a light, taut rope are faster than any practical substep. Armature
        # slows them to about one radian per substep, and damping removes them. Neither affects a
        # straight rope.
        longest = length - min(0, *get_bounds(config.hoist)) / (config.rope_segments - 1)
        bending_stiffness = (suspended_mass + rope_mass) * GRAVITY * longest
        self.armature, self.damping = bending_stiffness * substep**2, bending_stiffness * substep

        self.segments, segment_mass = [], rope_mass / config.rope_segments
        for load in [0] * (config.rope_segments - 1) + [end_mass]:
            mass = segment_mass + load
            depth = length * (segment_mass / 2 + load) / mass
            pivot_inertia = length**2 * (segment_mass / 3 + load)
            self.segments.append(_Segment(mass, depth, pivot_inertia - mass * depth**2))
        if config.has_slings:
            self.segments.append(_Segment(load_mass, sling, _LOAD_INERTIA * load_mass * sling**2))
            # Slings that are too short for the substep get armature and damping in the same way.
            frequency = _compute_flutter_frequency(rope_length, sling, hook_mass / load_mass)
            slowdown = np.maximum(substep**2 - frequency**-2.0, 0)
            stiffness = load_mass * GRAVITY * sling
            self.sling_armature = stiffness * slowdown
            self.sling_damping = stiffness * slowdown / substep


def build_model(config: CraneSettings) -> mujoco.MjModel:
    """Compile the model, using the lower bound of each range in `config`.

    `qpos` starts with the trolley's x and y, then the top joint's quaternion. The load is at z = 0
    at rest. The sites are the hook and, with slings, the load.
    """
    rope_length, load_mass = get_bounds(config.rope_length)[0], get_bounds(config.load_mass)[0]
    hook_mass = get_bounds(config.hook_mass)[0] + get_bounds(config.hook_share)[0] * load_mass
    sling = max(get_bounds(config.sling_length)[0], MIN_SLING_LENGTH) * config.has_slings
    rope = _Rope(config, rope_length, load_mass, hook_mass, sling)
    spec = mujoco.MjSpec()
    spec.memory = 16_384 * config.rope_segments
    spec.option.timestep = config.step_seconds / compute_substep_count(config)
    spec.option.gravity = 0, 0, -GRAVITY
    bits = mujoco.mjtDisableBit
    spec.option.disableflags = (
        bits.mjDSBL_CONSTRAINT | bits.mjDSBL_CONTACT | bits.mjDSBL_ACTUATION | bits.mjDSBL_SENSOR
    )
    drive = {"type": mujoco.mjtJoint.mjJNT_SLIDE, "armature": compute_drive_inertia(config)}

    body = spec.worldbody.add_body(name="trolley", pos=(0, 0, rope_length + sling))
    _set_inertia(body, _Segment(load_mass, depth=0, central_inertia=1))
    for axis in (1, 0, 0), (0, 1, 0):
        body.add_joint(axis=axis, **drive)
    for index, segment in enumerate(rope.segments[: config.rope_segments]):
        body = body.add_body(name=f"rope{index}", pos=(0, 0, -rope.length if index else 0))
        if index == 0:
            # The integrator turns the velocity terms of two hinges into energy: 5% in 95 s on a
            # diagonal swing. A ball joint has no such terms.
            body.add_joint(type=mujoco.mjtJoint.mjJNT_BALL, armature=rope.twist)
        else:
            if config.has_hoist:
                # Each segment slides up into the one above.
                body.add_joint(axis=(0, 0, 1), **drive)
            for axis in (1, 0, 0), (0, 1, 0):
                body.add_joint(axis=axis, armature=rope.armature, damping=rope.damping)
        _set_inertia(body, segment)
    body.add_site(name="hook", pos=(0, 0, -rope.length))
    if config.has_slings:
        body = body.add_body(name="load", pos=(0, 0, -rope.length))
        for axis in (1, 0, 0), (0, 1, 0):
            body.add_joint(axis=axis, armature=rope.sling_armature, damping=rope.sling_damping)
        _set_inertia(body, rope.segments[-1])
        body.add_site(name="load", pos=(0, 0, -sling))
    return spec.compile()


def _set_inertia(body: mujoco.MjsBody, segment: _Segment) -> None:
    body.explicitinertial = True
    body.mass = segment.mass
    body.ipos = 0, 0, -segment.depth
    body.inertia = segment.central_inertia / _BODY_INERTIA


def update_model_parameters(batch: Batch, config: CraneSettings, ids: Ids, motion: Array) -> None:
    """Write the rope, hook and load of `motion` into the models of the environments in `ids`."""
    sling = motion["sling_length"]
    # The trolley's height equals the initial pendulum length.
    length = motion["trolley"][:, 2] - sling
    rope = _Rope(config, length, motion["load_mass"], motion["hook_mass"], sling)
    masses, depths, inertias = np.array(rope.segments).transpose(1, 2, 0)
    joint_types = batch.model.jnt_type[batch.model.dof_jntid]
    dofs = np.flatnonzero(joint_types == mujoco.mjtJoint.mjJNT_HINGE)
    rows, hinges = ids[:, np.newaxis], dofs[: 2 * (config.rope_segments - 1)]
    positions, armatures = batch.expand("body_pos"), batch.expand("dof_armature")
    sites, dampings = batch.expand("site_pos"), batch.expand("dof_damping")
    positions[ids, 1, 2] = length + sling
    positions[ids, 3:, 2] = -np.reshape(rope.length, (-1, 1))
    sites[ids, 0, 2] = -rope.length
    batch.expand("body_mass")[ids, 2:] = masses
    batch.expand("body_ipos")[ids, 2:, 2] = -depths
    batch.expand("body_inertia")[ids, 2:] = inertias[..., np.newaxis] / _BODY_INERTIA
    armatures[ids, 2:FIRST_ROPE_DOF] = np.reshape(rope.twist, (-1, 1))
    armatures[rows, hinges] = np.reshape(rope.armature, (-1, 1))
    dampings[rows, hinges] = np.reshape(rope.damping, (-1, 1))
    if config.has_slings:
        sites[ids, 1, 2] = -sling
        armatures[ids, -2:] = np.reshape(rope.sling_armature, (-1, 1))
        dampings[ids, -2:] = np.reshape(rope.sling_damping, (-1, 1))
    batch.set_const(ids)
