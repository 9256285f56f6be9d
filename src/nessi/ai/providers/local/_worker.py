"""The child process: fetches one model and serves it on loopback. `_server` describes the exchange."""

import json
import os
import secrets
import signal
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

import msgspec

from ...._base.checks import needs_extra
from ...._base.json import encode
from ._server import OUTCOME, Endpoint, Settings

# From SmolLM2's own template, which has no place for tools. A GGUF file keeps it in its first megabytes.
_SMOLLM_MARK = b"You are a helpful AI assistant named SmolLM"
_METADATA_BYTES = 8 << 20


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches children too
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding removes half-written files
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        with needs_extra("local"):
            from ._hub import fetch

            file = Path(settings.model) if os.path.isabs(settings.model) else fetch(settings.model)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python's handlers cannot run during the load
            os.dup2(1, 2)  # llama.cpp's complaints go to the parent, not to the terminal
            key = secrets.token_urlsafe(32)
            server = _start(file, settings, key)
        _report(_describe(server.listening_address, key))
    except Exception as error:
        _report(str(error) or type(error).__name__)
        sys.exit(1)
    while True:
        time.sleep(3600)


def _report(outcome: Endpoint | str) -> None:
    os.write(1, b"\n" + OUTCOME + encode(outcome) + b"\n")


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _start(file: Path, settings: Settings, key: str) -> Any:
    import joblib  # type: ignore[import-untyped]
    import xllamacpp  # type: ignore[import-untyped]

    with file.open("rb") as opened:
        metadata = opened.read(_METADATA_BYTES)
    if not metadata.startswith(b"GGUF"):
        raise ValueError(f"{file} is not a GGUF file")

    params = xllamacpp.CommonParams()
    params.model.path = str(file)
    params.n_ctx = settings.context_window
    threads = settings.threads or joblib.cpu_count(only_physical_cores=True)  # within a container's quota
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    params.cache_ram_mib = 1024  # for the prompts of other conversations; llama.cpp would take 8 GiB
    params.warmup = False
    params.verbosity = 1  # errors only
    if _SMOLLM_MARK in metadata:
        params.chat_template = Path(__file__).with_name("smollm2.jinja").read_text(encoding="utf-8")
        params.sampling.temp = 0  # at llama.cpp's 0.8, so small a model often misquotes a tool's result
    if settings.chat_template:
        params.chat_template = settings.chat_template

    # Any web page can reach loopback, and llama.cpp's CORS default lets it read the answer.
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [key]
    params.cors_origins, params.cors_origins_explicit = "http://127.0.0.1", True
    params.cors_credentials = False
    params.offline = True
    params.ui = params.endpoint_slots = False
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        time.sleep(0.2)  # llama.cpp gives its reasons from a thread of its own
        raise ValueError(f"llama.cpp could not load {file}") from None


def _describe(address: str, key: str) -> Endpoint:
    request = urllib.request.Request(f"{address}/props", headers={"authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        properties = json.load(response)
    return Endpoint(
        f"{address}/v1",
        key,
        context_window=properties["default_generation_settings"]["n_ctx"],
        supports_tools=properties["chat_template_caps"]["supports_tools"],
    )


if __name__ == "__main__":
    main()
