"""GET /health, which never waits on inference."""

from fastapi import APIRouter, Request

router = APIRouter()


@router.get("/health")
async def get_health(request: Request) -> dict[str, str]:
    request.app.state.models.check_ready()
    return {"status": "ok"}
