"""The API's routes for the server itself, its workers and their devices."""

from typing import Any

from litestar import delete, get, post, put
from litestar.params import FromPath, FromQuery, JSONBody

from covey.model.device import DeviceStatus
from covey.protocol import http
from covey.server.web.gate import Asking, service_of
from covey.version import __version__


@get("/server")
async def about(request: Asking) -> http.About:
    """Who the caller is, and the limits."""
    service = service_of(request)
    user = request.user
    return http.About(__version__, user.name, user.is_admin, service.settings.limits, service.refusal_of(user))


@get("/workers")
async def workers(request: Asking) -> http.Workers:
    """The workers and their devices, as they were when last looked at."""
    return await service_of(request).workers.survey()


@post("/checks", status_code=200)
async def check(request: Asking, data: JSONBody[http.Parts]) -> http.Workers:
    """Tries an uploaded suite's tools and checks on the workers."""
    return await service_of(request).check(request.user, data)


@post("/devices", status_code=200)
async def devices(request: Asking, data: JSONBody[http.Devices]) -> list[DeviceStatus]:
    """The workers' devices now, with those that the caller declares."""
    if data.declared:
        service_of(request).check_may_run(request.user)
    return await service_of(request).workers.devices(request.user, data)


@post("/leases")
async def lease(request: Asking, data: JSONBody[http.Devices]) -> http.LeaseInfo:
    """Asks for a device. Renew the lease until it is held, and for as long as it is needed."""
    service_of(request).check_may_run(request.user)
    return service_of(request).workers.lease(request.user, data)


@put("/leases/{id:str}")
async def renew(request: Asking, id: FromPath[str]) -> http.LeaseInfo:
    """A lease ends 30 s after its last renewal."""
    return service_of(request).workers.renew(request.user, id)


@delete("/leases/{id:str}")
async def give_back(request: Asking, id: FromPath[str]) -> None:
    """Ends a lease."""
    await service_of(request).workers.give_back(request.user, id)


@delete("/leases", status_code=200)
async def revoke(request: Asking, key: FromQuery[str]) -> list[DeviceStatus]:
    """Ends the caller's leases with this key or device, or for an admin anyone's."""
    return await service_of(request).workers.revoke(request.user, key)


@get("/reservations")
async def reservations(request: Asking) -> dict[str, list[str]]:
    """The users of each reserved group of workers."""
    return service_of(request).accounts.reservations()


@put("/reservations", status_code=204)
async def reserve(request: Asking, data: JSONBody[http.Reservation]) -> None:
    """Keeps a group for these users, and admins."""
    await service_of(request).reserve(request.user, data.group, data.users)


@delete("/reservations")
async def unreserve(request: Asking, group: FromQuery[str]) -> None:
    """Opens a group to all users' later runs."""
    await service_of(request).reserve(request.user, group, [])


ROUTES: list[Any] = [about, workers, check, devices, lease, renew, give_back, revoke, reservations, reserve, unreserve]
