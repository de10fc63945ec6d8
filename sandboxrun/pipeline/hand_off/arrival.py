"""An import takes the place of a run's command: the changes come from a bundle, and the rest is the same."""

import os

from sandboxrun.errors import UsageError
from sandboxrun.pipeline.afterwards.apply import sparing_hidden
from sandboxrun.pipeline.confinement.attempt import Attempt
from sandboxrun.pipeline.hand_off.unpack import unpack
from sandboxrun.pipeline.scene import Scene
from sandboxrun.store.bundle import Reader


def arrive(scene: Scene, name: str) -> Attempt:
    try:
        file = open(os.path.join(scene.caller.cwd, name), "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}", "check the path") from None
    with file:
        reader = Reader(file, name)
        change_set = sparing_hidden(scene, unpack(scene, reader))
    scene.notes.append(f"imported; the bundle says that it is run {reader.manifest.run[:20]}")
    unseen = "what the command did beside these changes, and secrets that only its machine knows"
    return Attempt(change_set=change_set, not_checked=[unseen])
