"""Two harmless tools that work offline.

nessi chat --model local --tools examples/tools.py "How much disk space is free?"
"""

import shutil
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import nessi


@nessi.tool
def disk_space() -> dict[str, float]:
    """Tell the free disk space of this computer."""
    return {"free_gb": round(shutil.disk_usage(".").free / 1e9, 1)}


@nessi.tool
def current_time(time_zone: str) -> str:
    """Tell the time in a time zone such as Europe/Paris."""
    try:
        return datetime.now(ZoneInfo(time_zone)).strftime("%H:%M on %A")
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise nessi.ToolError(f"There is no time zone {time_zone!r}. Use a name like Europe/Paris.") from None
