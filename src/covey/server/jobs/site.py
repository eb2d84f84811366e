"""A job's own agents on the server's workers. Files are always shipped, since none is the server's."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from covey.api.sites import cluster_site, silence
from covey.backends.backend import BackendConfig, ClusterLost
from covey.backends.cluster import ClusterBackend
from covey.backends.connections import ClusterRunConfig
from covey.backends.spec import BackendSpec
from covey.client.bundle import SuiteBundle
from covey.client.snapshot import Snapshot
from covey.model import worker
from covey.model.errors import CoveyError, InputError
from covey.model.request import RunOptions
from covey.model.worker import SPARE_SLOTS
from covey.protocol.fair_share import ReservedGroups
from covey.server.jobs import protocol as j
from covey.server.jobs.line import ServerConnection
from covey.suite.plan import Plan


def plan_of(bundle: SuiteBundle) -> Plan:
    try:
        return bundle.plan()
    except CoveyError:
        raise
    except Exception as error:
        raise InputError(f"the server cannot read the suite ({error!r}); use the server's version of covey") from None


@contextlib.contextmanager
def open_site(
    line: ServerConnection,
    pool: j.ServerWorkers,
    offer: worker.WorkerConfig,
    plan: Plan,
    disk: Snapshot,
    bundle: SuiteBundle | None,
) -> Iterator[BackendConfig]:
    """`offer` has what this job adds to the pool's."""
    options, users_folder = (bundle.options, bundle.users_folder) if bundle else (RunOptions(), b"/")
    offer = replace(pool.config.with_defaults(offer), reports_interfaces=True)
    with contextlib.ExitStack() as stack:
        try:
            where = BackendSpec(pool.on)
            carrier = stack.enter_context(where.carrier(silence()))
        except CoveyError as error:
            raise ClusterLost(str(error)) from None

        def attach(backend: ClusterBackend) -> None:
            backend.post(ReservedGroups(offer.reserved_groups))
            line.attach(backend)

        terms = ClusterRunConfig(plan.root, users_folder, offer, True, True, silence(), None, SPARE_SLOTS, disk)
        yield cluster_site(where, carrier, terms, options.only, options.wait, attach)
