import asyncio
import json
import os
import sys

import pytest

import nessi.mcp
from tests.support.server import Server, document

from .servers import RAW, call

ENTRY = {"command": sys.executable, "args": [RAW]}


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, indent=2, ensure_ascii=False)
        (tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
        return tmp_path / "mcp.json"

    return save


async def test_servers_with_the_same_tools_go_into_one_agent(saved):
    off = {"command": "${UNSET_FOR_NESSI}", "disabled": True}
    path = saved({"mcpServers": {"one": ENTRY | {"autoApprove": ["about"]}, "two": ENTRY, "off": off}})
    async with nessi.mcp.from_config(path, needs_approval=True) as servers:
        tools = [tool for server in servers for tool in server]
    assert [tool.name for tool in tools if tool.name.endswith("about")] == ["one__about", "two__about"]
    assert all(tool.needs_approval for tool in tools)


@pytest.mark.parametrize(
    ("encoding", "key"), [("utf-8", "mcpServers"), ("utf-8-sig", "servers"), ("utf-16", "servers")]
)
async def test_values_arrive_as_they_were_meant(saved, monkeypatch, encoding, key):
    monkeypatch.setenv("TOKEN", "t0k")
    args = [RAW, "Größe", 8080, "${TOKEN}", "${UNSET_FOR_NESSI:-fallback}", "$TOKEN"]
    entry = ENTRY | {"type": "stdio", "args": args, "env": {"KEY": "k-${env:TOKEN}"}, "cwd": None}
    async with nessi.mcp.from_config(saved({key: {"s": entry}}, encoding)) as [server]:
        about = (await call(server, "s__about")).result
    assert about["args"] == ["Größe", "8080", "t0k", "fallback", "$TOKEN"]
    assert about["env"]["KEY"] == "k-t0k"


async def test_one_server_that_fails_closes_the_others(saved):
    async with Server(document({}, 403)) as http:
        remote = {"type": "http", "url": http.url, "headers": {"X-Key": "k"}}
        with pytest.raises(nessi.mcp.ConnectError, match=r"server remote: .* 403"):
            await nessi.mcp.from_config(
                saved({"mcpServers": {"local": ENTRY, "remote": remote}})
            ).__aenter__()
    assert http.requests[0].headers["x-key"] == "k"
    assert "nessi-mcp" not in [task.get_name() for task in asyncio.all_tasks()]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON at line 1, column 1, at the end of the file"),
        ('{\n// mine\n"mcpServers": {} "a": 1}', "line 3, column 18, .*missing comma"),
        (r'{"servers": {"a": {"command": "C:\Users\secret"}}}', "column 34, .*backslash is written twice"),
        ('{"servers": {"a": {}, "a": {},}}', "'a' appears twice"),
        pytest.param("//" + " " * 300_000, "256 KB can have no comments", id="long"),
        ({"servers": {"a": ENTRY | {"envFile": "absent.env"}}}, "envFile .*absent.env: No such file"),
        ({"servers": {"a": ENTRY | {"sandboxEnabled": True}}}, "'sandboxEnabled': nessi has no such"),
        ({"servers": {"a": ENTRY | {"args": ["${input:api-key}"]}}}, "variable MCP_INPUT_API_KEY"),
        ({"servers": {"a": ENTRY | {"args": ["${config:a.b}"]}}}, "only inside the editor"),
        ({"servers": {"a": ENTRY | {"args": ["${env:UNSET_FOR_NESSI}/data"]}}}, "is not set"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ("[]", 'expected one object "mcpServers"'),
        ('{"mcpServers": {"a": {}, "a": {}}}', "'a' appears twice"),
        ({"mcpServers": {"a": "npx"}}, "'a' must .* be an object"),
        ({"mcpServers": {"a": {}}}, 'either "command" or "url"'),
        ({"mcpServers": {"a": ENTRY | {"args": "--key secret"}}}, "'a', 'args': .*valid list"),
        (
            {"mcpServers": {"a": ENTRY | {"disabledTools": ["x"]}}},
            "'disabledTools': nessi has no such setting",
        ),
        (
            {"mcpServers": {"a": ENTRY | {"env": {"K": "secret${UNSET_FOR_NESSI}"}}}},
            "'UNSET_FOR_NESSI' is not set",
        ),
        ({"mcpServers": {"a": {"type": "sse", "url": "http://127.0.0.1/sse"}}}, "'type': .*'stdio', 'http'"),
        ({"mcpServers": {"a": {"url": "secret"}}}, "'a': The URL"),
    ],
)
async def test_a_bad_file_is_refused_with_the_cause_and_without_its_keys(saved, content, cause):
    with pytest.raises(ValueError, match=rf"mcp\.json: .*{cause}") as caught:
        await nessi.mcp.from_config(saved(content)).__aenter__()
    assert "secret" not in str(caught.value)


async def test_a_legacy_encoding_is_named(saved):
    with pytest.raises(ValueError, match="not in UTF-8"):
        await nessi.mcp.from_config(saved({"mcpServers": {"Größe": ENTRY}}, "cp1252")).__aenter__()


VS_CODE = r"""
// Shared with the team, in C:\Users too.
{
  "inputs": [{"id": "api-key", "password": true}, {"id": "region", "default": "eu"},],
  "servers": {
    "s": {
      "command": PYTHON, /* not "node" */
      "args": [RAW, "${workspaceFolder}${/}a", "${workspaceFolderBasename}", "${userHome}", "~/b",
               "${input:api-key}", "${input:region}", "http://c/*,]*/", "C:\\Users", 1.10,],
      "envFile": "${workspaceFolder}/.env",
      "env": {"BOTH": "entry", "GONE": null, "ON": true, "OPTIONAL": "${env:UNSET_FOR_NESSI}", "PATH": "/more"},
      "dev": {"watch": "*.py"},
      "sandboxEnabled": false,
    },
    "inner": {"command": PYTHON, "args": [RAW], "cwd": ".vscode"},
  },
}
""".replace("PYTHON", json.dumps(sys.executable)).replace("RAW", json.dumps(RAW))


async def test_a_file_of_vs_code_is_read_as_the_editor_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("MCP_INPUT_API_KEY", "k3y")
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode/mcp.json").write_text(VS_CODE)
    variables = '# Keys\nexport KEY="a ${b}"\nBOTH=file\nGONE=file\n'
    (tmp_path / ".env").write_text(variables, "utf-8-sig", newline="\r\n")
    async with nessi.mcp.from_config(tmp_path / ".vscode/mcp.json") as [server, inner]:
        about = (await call(server, "s__about")).result
        assert (await call(inner, "inner__about")).result["cwd"] == str(tmp_path / ".vscode")
    assert about["cwd"] == str(tmp_path)
    assert about["args"] == [
        *(str(tmp_path / "a"), tmp_path.name, "/home/ada", "/home/ada/b"),
        *("k3y", "eu", "http://c/*,]*/", r"C:\Users", "1.10"),
    ]
    expected = {"KEY": "a ${b}", "BOTH": "entry", "GONE": None, "ON": "true", "OPTIONAL": ""}
    assert {name: about["env"].get(name) for name in expected} == expected
    assert about["env"]["PATH"] == os.environ["PATH"] + ":/more"


@pytest.mark.parametrize("place", [".cursor/mcp.json", ".config/Code/User/mcp.json"])
async def test_the_workspace_of_a_users_own_file_is_the_current_directory(tmp_path, monkeypatch, place):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / place).parent.mkdir(parents=True)
    path.write_text(json.dumps({"servers": {"s": ENTRY | {"args": [RAW, "${workspaceFolder}"]}}}))
    async with nessi.mcp.from_config(path) as [server]:
        assert (await call(server, "s__about")).result["args"] == [os.getcwd()]
