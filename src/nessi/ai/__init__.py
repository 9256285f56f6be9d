"""Model providers behind one interface: messages in, block events out. Knows nothing of the loop."""

from .._base.checks import needs_extra
from .._base.json import from_json, to_json
from .._base.sync import wait
from ._errors import NessiError, ProviderError, vendor_error
from ._events import (
    BaseEvent,
    BlockDelta,
    BlockEnd,
    BlockKind,
    BlockStart,
    Issue,
    IssueEvent,
    IssueKind,
    Retry,
    StreamEvent,
    UsageEvent,
)
from ._from_openai import from_openai
from ._history.repair import Round, Rules, repair
from ._http.framing import Lines, ServerSentEvents
from ._http.provider import Decoder, HttpProvider, ProviderOptions, aclose
from ._http.service import Host, Timeouts
from ._messages import (
    AssistantMessage,
    Block,
    Citation,
    File,
    HistoricalResult,
    Message,
    Part,
    StopReason,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    VendorBlock,
    result_text,
)
from ._outlet import Outlet
from ._prices import dollar_rates
from ._provider import EventStream, Provider, Wrapper, WritingProvider
from ._reply.assembly import Draft, Reply
from ._request import (
    Completion,
    Options,
    Rates,
    Request,
    RequestOptions,
    ResponseFormat,
    ToolSpec,
    VendorTool,
    code_execution,
    estimate_tokens,
    web_search,
)
from .providers._fallback import fallback
from .providers._limited import limited
from .providers._registry import provider
from .providers.anthropic import anthropic
from .providers.bedrock import bedrock
from .providers.gemini import gemini
from .providers.local._provider import local
from .providers.mistral import mistral
from .providers.ollama import ollama
from .providers.openai import openai
from .providers.openai_compatible import openai_compatible
from .providers.openai_compatible_transcription import (
    Transcription,
    TranscriptionProvider,
    openai_compatible_transcription,
)
from .providers.openrouter import openrouter
from .providers.vertex import vertex
from .providers.vllm import vllm

__all__ = [
    "AssistantMessage",
    "BaseEvent",
    "Block",
    "BlockDelta",
    "BlockEnd",
    "BlockKind",
    "BlockStart",
    "Citation",
    "Completion",
    "Decoder",
    "Draft",
    "EventStream",
    "File",
    "HistoricalResult",
    "Host",
    "HttpProvider",
    "Issue",
    "IssueEvent",
    "IssueKind",
    "Lines",
    "Message",
    "NessiError",
    "Options",
    "Outlet",
    "Part",
    "Provider",
    "ProviderError",
    "ProviderOptions",
    "Rates",
    "Reply",
    "Request",
    "RequestOptions",
    "ResponseFormat",
    "Retry",
    "Round",
    "Rules",
    "ServerSentEvents",
    "StopReason",
    "StreamEvent",
    "Text",
    "Thinking",
    "Timeouts",
    "ToolCall",
    "ToolResultMessage",
    "ToolSpec",
    "Transcription",
    "TranscriptionProvider",
    "Usage",
    "UsageEvent",
    "UserMessage",
    "VendorBlock",
    "VendorTool",
    "Wrapper",
    "WritingProvider",
    "aclose",
    "anthropic",
    "bedrock",
    "code_execution",
    "dollar_rates",
    "estimate_tokens",
    "fallback",
    "from_json",
    "from_openai",
    "gemini",
    "limited",
    "local",
    "mistral",
    "needs_extra",
    "ollama",
    "openai",
    "openai_compatible",
    "openai_compatible_transcription",
    "openrouter",
    "provider",
    "repair",
    "result_text",
    "to_json",
    "vendor_error",
    "vertex",
    "vllm",
    "wait",
    "web_search",
]
