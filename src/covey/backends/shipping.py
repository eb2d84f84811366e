"""Prepares a task for a worker that does not see the suite's folder."""

from msgspec.structs import replace

from covey.cache.files import Disk
from covey.cache.manifest import Manifests, relocation
from covey.model.attempt import WORKSPACE
from covey.model.command import late_mark, with_words
from covey.runner.messages import Start
from covey.runner.workspace import with_texts


class Shipper:
    def __init__(self, root: bytes, sources: dict[str, bytes], disk: Disk) -> None:
        """It notes in `sources` where each content is."""
        self._root, self._manifests = root, Manifests(sources, disk)

    def ship(self, start: Start) -> Start:
        """Raises CannotShip."""
        files, roots = self._manifests.of(start.task, [self._root])
        relocate = relocation(roots, late_mark(WORKSPACE))
        task = with_texts(start.task, relocate)
        task.command.late = [*task.command.late, WORKSPACE]
        task.services = [
            replace(service, command=with_words(service.command, relocate), bundle=relocate(service.bundle))
            for service in task.services
        ]
        return replace(start, task=task, files=files)
