"""GET /. The page contains no data, so it needs no API key; it prompts for one after a 401."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from ferrule.server.ui import build_playground_page

router = APIRouter()


@router.get("/", include_in_schema=False)
async def get_playground() -> HTMLResponse:
    page = build_playground_page()
    headers = {"Content-Security-Policy": page.security_policy, "Cache-Control": "no-cache"}
    return HTMLResponse(page.html, headers=headers)
