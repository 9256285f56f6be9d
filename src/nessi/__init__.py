"""A small agent loop: no tool call starts twice, and no conversation becomes unsendable."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._agent import Agent
from ._aggregate import Aggregate, CallSummary, Timing, TurnSummary
from ._base.callbacks import settled
from ._base.json import from_json, to_json
from ._base.sync import wait
from ._coalesce import coalesce
from ._context import Budget, Credits, LoopContext, Question, ToolContext
from ._errors import (
    Blocked,
    LoopError,
    SessionBusy,
    StoreConflict,
    StoreError,
    StoreTimeout,
    StructuredOutputError,
    ToolError,
)
from ._events import (
    Answer,
    ApprovalResponse,
    CompactionEnd,
    CompactionStart,
    EndReason,
    Event,
    HandedOver,
    LoopEnd,
    LoopStart,
    OutputDelta,
    Steer,
    SteerApplied,
    SubAgentEvent,
    ToolActionRequest,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolProgress,
    ToolResult,
    TurnEnd,
    TurnStart,
)
from ._log.conversation import Approval
from ._log.mailbox import Letter, Mailbox
from ._log.snapshot import Snapshot, State, StoredCall, StoredLoop
from ._log.store import MemoryStore, Store
from ._loop.handle import Loop
from ._loop.input import Input, checked_answer, checked_input
from ._loop.servers import opened
from ._loop.settings import CompactionContext, Summary
from ._loop.summarize import summarize
from ._middleware import Middleware
from ._observe import LoopStep, RequestStep, Step, ToolStep, observe
from ._output.types import output_format, output_value
from ._structured import Structured, StructuredMeta
from ._tools.definition import Tool, ToolLike, client_tool, tool
from .ai import (
    AssistantMessage,
    Block,
    BlockDelta,
    BlockEnd,
    BlockStart,
    Citation,
    File,
    HistoricalResult,
    Issue,
    IssueEvent,
    Message,
    NessiError,
    Retry,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UsageEvent,
    UserMessage,
    VendorBlock,
    aclose,
)
from .records import FORMAT_VERSION, Record

__all__ = [
    "FORMAT_VERSION",
    "Agent",
    "Aggregate",
    "Answer",
    "Approval",
    "ApprovalResponse",
    "AssistantMessage",
    "Block",
    "BlockDelta",
    "BlockEnd",
    "BlockStart",
    "Blocked",
    "Budget",
    "CallSummary",
    "Citation",
    "CompactionContext",
    "CompactionEnd",
    "CompactionStart",
    "Credits",
    "EndReason",
    "Event",
    "File",
    "HandedOver",
    "HistoricalResult",
    "Input",
    "Issue",
    "IssueEvent",
    "Letter",
    "Loop",
    "LoopContext",
    "LoopEnd",
    "LoopError",
    "LoopStart",
    "LoopStep",
    "Mailbox",
    "MemoryStore",
    "Message",
    "Middleware",
    "NessiError",
    "OutputDelta",
    "Question",
    "Record",
    "RequestStep",
    "Retry",
    "SessionBusy",
    "Snapshot",
    "State",
    "Steer",
    "SteerApplied",
    "Step",
    "Store",
    "StoreConflict",
    "StoreError",
    "StoreTimeout",
    "StoredCall",
    "StoredLoop",
    "Structured",
    "StructuredMeta",
    "StructuredOutputError",
    "SubAgentEvent",
    "Summary",
    "Text",
    "Thinking",
    "Timing",
    "Tool",
    "ToolActionRequest",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolExecutionEnd",
    "ToolExecutionStart",
    "ToolLike",
    "ToolProgress",
    "ToolResult",
    "ToolResultMessage",
    "ToolStep",
    "TurnEnd",
    "TurnStart",
    "TurnSummary",
    "Usage",
    "UsageEvent",
    "UserMessage",
    "VendorBlock",
    "aclose",
    "checked_answer",
    "checked_input",
    "client_tool",
    "coalesce",
    "from_json",
    "observe",
    "opened",
    "output_format",
    "output_value",
    "settled",
    "summarize",
    "to_json",
    "tool",
    "wait",
]

if TYPE_CHECKING:
    from . import mcp as mcp
    from . import otel as otel
    from . import stores as stores
    from . import temporal as temporal
    from . import testing as testing
    from . import web as web
else:

    def __getattr__(name):
        """`nessi.stores` and the extras are imported on first use."""
        if name in ("stores", "testing", "mcp", "otel", "web", "temporal"):
            return import_module(f"nessi.{name}")
        raise AttributeError(f"module 'nessi' has no attribute {name!r}")
