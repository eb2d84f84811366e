"""Puts the routes together."""

import functools
from typing import Any

from litestar import Litestar, Response, Router, get
from litestar.datastructures import State
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from prometheus_client import CONTENT_TYPE_LATEST

from covey.protocol.http import API
from covey.server.errors import Forbidden
from covey.server.service import Operations
from covey.server.web import api_pool, api_runs, pages
from covey.server.web.gate import LARGEST_BODY, Asking, AuthMiddleware, service_of
from covey.server.web.metrics import Metrics
from covey.server.web.problems import problem
from covey.version import __version__

_DESCRIPTION = 'A refusal has a status from 400 up, and a body such as {"error": "what is wrong, and the fix"}.'


@get("/healthz")
async def health(request: Asking) -> str:
    service_of(request).register.count_ended()  # so that it fails with the disk
    return "ok\n"


@get("/metrics")
async def read_metrics(request: Asking) -> Response[bytes]:
    if not request.user.is_admin:
        raise Forbidden("only an admin can read the metrics, which name users")
    return Response(request.app.state.metrics.text(), headers={"content-type": CONTENT_TYPE_LATEST})


def application(service: Operations) -> Litestar:
    metrics = Metrics(service)
    others: list[Any] = [health, read_metrics, *pages.ROUTES]
    return Litestar(
        [
            Router(API, route_handlers=[*api_runs.ROUTES, *api_pool.ROUTES]),
            Router("/", route_handlers=others, include_in_schema=False),
        ],
        state=State({"service": service, "metrics": metrics}),
        middleware=[functools.partial(AuthMiddleware, service=service, metrics=metrics)],
        exception_handlers={Exception: problem},
        request_max_body_size=LARGEST_BODY,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            "covey",
            __version__,
            description=_DESCRIPTION,
            path=API,
            render_plugins=[JsonRenderPlugin()],
            components=Components(security_schemes={"token": SecurityScheme("http", scheme="bearer")}),
            security=[{"token": []}],
            use_handler_docstrings=True,
        ),
    )
