"""The window for teleoperating the crane with a keyboard or gamepad."""

import math
import os

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.batched.rendering import EpisodeDiscarded, TeleoperationClosed
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import GRAVITY
from rlkit.errors import InputError, require_extra

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
with require_extra("human", "Teleoperation"):
    import pygame

TITLE = "rlkit crane"
_WINDOW_SIZE, _DEAD_ZONE = 720, 0.1
_KEYS = {
    **dict.fromkeys((pygame.K_RIGHT, pygame.K_d), (1, 0)),
    **dict.fromkeys((pygame.K_LEFT, pygame.K_a), (-1, 0)),
    **dict.fromkeys((pygame.K_UP, pygame.K_w), (0, 1)),
    **dict.fromkeys((pygame.K_DOWN, pygame.K_s), (0, -1)),
}
_SLOW_KEYS, _SLOW_FACTOR = {pygame.K_LSHIFT, pygame.K_RSHIFT}, 0.3
_HELP = "Arrows, WASD or stick: drive    Shift: slowly    Backspace: discard    Esc: finish"


class TeleoperationWindow:
    """Human control of environment 0, in a top view with the first drive horizontal."""

    def __init__(self, env: CraneEnv) -> None:
        self._env, self.status = env, ""
        try:
            pygame.display.init()
            self._screen = pygame.display.set_mode((_WINDOW_SIZE, _WINDOW_SIZE))
        except pygame.error as error:
            raise InputError(f"--human needs a display: {error}.") from None
        # Without a display, SDL falls back to an invisible window.
        if pygame.display.get_driver() in ("offscreen", "dummy") and not os.getenv(
            "SDL_VIDEODRIVER"
        ):
            pygame.quit()
            raise InputError("--human needs a display, but DISPLAY and WAYLAND_DISPLAY name none.")
        pygame.display.set_caption(TITLE)
        pygame.font.init()
        pygame.joystick.init()
        self._font, self._clock = pygame.font.Font(size=24), pygame.time.Clock()
        self._pressed_keys: set[int] = set()
        self._stick = np.zeros(2)
        self._gamepads: list[pygame.joystick.JoystickType] = []

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        """Return the operator's command. At step 0, block until the command is nonzero."""
        while True:
            waiting = self._env.elapsed_steps[0] == 0
            self._render_window(waiting)
            self._clock.tick(1 / self._env.step_seconds)
            command = self._poll_command()
            if command.any() or not waiting:
                return command[np.newaxis]

    def close(self) -> None:
        pygame.quit()

    def _poll_command(self) -> Floats:
        # A key that is pressed and released within one step still counts for that step.
        keys = set(self._pressed_keys)
        for event in pygame.event.get():
            if event.type == pygame.KEYDOWN:
                self._pressed_keys.add(event.key)
                keys.add(event.key)
            elif event.type == pygame.KEYUP:
                self._pressed_keys.discard(event.key)
            elif event.type == pygame.JOYDEVICEADDED:
                self._gamepads.append(pygame.joystick.Joystick(event.device_index))
            elif event.type == pygame.JOYDEVICEREMOVED:
                self._stick[:] = 0
            elif event.type == pygame.JOYAXISMOTION and event.axis < 2:
                deflection = max(abs(event.value) - _DEAD_ZONE, 0) / (1 - _DEAD_ZONE)
                self._stick[event.axis] = (
                    math.copysign(deflection, event.value) * (1, -1)[event.axis]
                )
            if event.type == pygame.QUIT or pygame.K_ESCAPE in keys:
                raise TeleoperationClosed
        if pygame.K_BACKSPACE in keys and self._env.elapsed_steps[0]:
            raise EpisodeDiscarded
        pressed = np.sum([(0, 0), *{_KEYS[key] for key in keys if key in _KEYS}], 0)
        command: Floats = self._stick + pressed * (_SLOW_FACTOR if keys & _SLOW_KEYS else 1)
        return command.clip(-1, 1).astype(np.float32)

    def _render_window(self, waiting: bool) -> None:
        config, sensed, screen = self._env.settings, self._env.sensed[0], self._screen
        length = sensed["rope_length"]
        widest = length * math.sin(math.radians(config.max_start_sway_deg))
        scale = _WINDOW_SIZE / 2 / (1.15 * config.max_goal_distance + widest / 2)

        def to_screen(from_goal: Floats) -> tuple[float, float]:
            return _WINDOW_SIZE / 2 + scale * from_goal[0], _WINDOW_SIZE / 2 - scale * from_goal[1]

        screen.fill("white")
        for metres in range(2, math.ceil(_WINDOW_SIZE / scale), 2):
            pygame.draw.circle(screen, "grey90", to_screen(np.zeros(2)), scale * metres, 1)
        pygame.draw.circle(
            screen, "palegreen3", to_screen(np.zeros(2)), scale * config.success_radius
        )
        trolley, hook = to_screen(-sensed["goal"]), to_screen(sensed["hook"] - sensed["goal"])
        pygame.draw.line(screen, "black", trolley, hook, 2)
        pygame.draw.rect(screen, "steelblue", (trolley[0] - 9, trolley[1] - 9, 18, 18), 3)
        pygame.draw.circle(screen, "darkorange", hook, 6)

        swing = np.append(
            sensed["hook"] / length, sensed["hook_speed"] / math.sqrt(GRAVITY * length)
        )
        swing_deg = math.degrees(np.linalg.norm(swing))
        lines = [
            self.status + ("    Drive to begin." if waiting else ""),
            f"To the goal: {np.hypot(*(sensed['goal'] - sensed['hook'])):.2f} m "
            f"(under {config.success_radius:g})    Swing: {swing_deg:.1f} "
            f"degrees (under {config.success_sway_deg:g})",
            "Stop the orange hook on green. Move toward the hook to damp its swing.",
        ]
        for row, text in *enumerate(lines), (27, _HELP):
            screen.blit(self._font.render(text, True, "grey20"), (12, 10 + 25 * row))
        pygame.display.flip()
