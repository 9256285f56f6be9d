"""An agent as an ASGI app: nessi's events as SSE, AG-UI, the AI SDK's stream, and a chat page."""

from nessi.ai import needs_extra

with needs_extra("web"):
    from ._app import App
    from ._caller import Action
    from ._serve import serve

__all__ = ["Action", "App", "serve"]
