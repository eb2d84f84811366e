"""A job's own agents on the server's workers. Files are always shipped, since none is the server's."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from covey.api.sites import cluster_site, silence
from covey.backends.backend import Barred, ClusterLost
from covey.backends.cluster import ClusterBackend
from covey.backends.switchboard import Terms
from covey.backends.where import Where
from covey.coordinator.execution import Site
from covey.model.errors import CoveyError, InputError
from covey.model.worker import MOST_CROWDED
from covey.remote.bundle import Bundle, Options
from covey.remote.snapshot import Snapshot
from covey.server.jobs import messages as j
from covey.server.jobs.line import Line
from covey.suite.plan import Plan
from covey.worker import host


def plan_of(bundle: Bundle) -> Plan:
    try:
        return bundle.plan()
    except CoveyError:
        raise
    except Exception as error:
        raise InputError(f"the server cannot read the suite ({error!r}); use the server's version of covey") from None


@contextlib.contextmanager
def open_site(
    line: Line, pool: j.Pool, offer: host.Offer, plan: Plan, disk: Snapshot, bundle: Bundle | None
) -> Iterator[Site]:
    """`offer` has what this job adds to the pool's."""
    options, users_folder = (bundle.options, bundle.users_folder) if bundle else (Options(), b"/")
    offer = replace(pool.offer.with_defaults(offer), tells_addresses=True)
    with contextlib.ExitStack() as stack:
        try:
            where = Where(pool.on)
            carrier = stack.enter_context(where.carrier(silence()))
        except CoveyError as error:
            raise ClusterLost(str(error)) from None

        def attach(backend: ClusterBackend) -> None:
            backend.post(Barred(offer.barred))
            line.attach(backend)

        terms = Terms(plan.root, users_folder, offer, True, True, silence(), None, MOST_CROWDED, disk)
        yield cluster_site(where, carrier, terms, options.only, options.wait, attach)
