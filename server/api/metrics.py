"""GET /metrics, for Prometheus. It requires the API key, because it reveals models and load."""

from fastapi import APIRouter, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ferrule.server.api.transport.request_context import AuthenticatedContext
from ferrule.server.telemetry.metrics import REGISTRY

router = APIRouter()


@router.get("/metrics", response_class=Response)
async def get_metrics(_: AuthenticatedContext) -> Response:
    return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_PLAIN_0_0_4)
