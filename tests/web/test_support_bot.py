"""examples/support_bot.py, as two worker processes in front of a scripted Ollama."""

import base64
import os
import sqlite3
from contextlib import closing

from tests.support.outside import ROOT
from tests.support.server import Server, document
from tests.web.harness import approval, eventually, worker


def signed_in(name_and_password):
    return {"authorization": f"Basic {base64.b64encode(name_and_password.encode()).decode()}"}


def support_bot(folder, model):
    env = os.environ | {"NESSI_MODEL": "ollama:m", "OLLAMA_HOST": model.url}
    ada = signed_in("ada:lovelace")
    return worker("support_bot:app", ROOT / "examples", headers=ada, cwd=folder, env=env)


def reply(**message):
    counts = {"prompt_eval_count": 90, "eval_count": 10}
    return document(
        {
            "message": {"role": "assistant", "content": "", **message},
            "done": True,
            "done_reason": "stop",
            **counts,
        }
    )


def call(name, **args):
    return reply(tool_calls=[{"function": {"name": name, "arguments": args}}])


async def test_a_manager_lowers_a_sub_agents_refund_on_another_worker(tmp_path):
    def sql(statement):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as shop, shop:
            return shop.execute(statement).fetchall()

    kim, lee = {"headers": signed_in("kim:manager")}, {"headers": signed_in("lee:foreman")}
    script = [
        call("transfer_to_billing"),
        call("clerk", task="Refund order 1042."),
        call("refund", order=1042, euros=49),
        reply(content="I refunded 20 euros."),
        reply(content="You get 20 euros."),
        reply(content="Hello Bob."),
    ]
    async with Server(*script) as model, support_bot(tmp_path, model) as two:
        async with support_bot(tmp_path, model) as one:
            said = {"input": "Refund my kettle to 4111 1111 1111 1111."}
            [request] = (await one.run("messages", said))[-1]["pending"]
            await two.run("messages", {"input": "Any news?"})
            [entry] = await one.get("approvals", **kim)
        lowered = "POST", f"approvals/{entry['id']}", {"approved": True, "args": {"order": 1042, "euros": 20}}
        assert await two.status("POST", "conversations/c/answers", [approval(request)]) == 403
        assert await two.status(*lowered, headers=signed_in("kim:wrong")) == 401
        assert (await two.get("approvals", **lee), await two.status(*lowered, **lee)) == ([], 403)
        assert await two.status(*lowered, **kim) == 204
        await eventually(two.is_idle)
        assert sql("SELECT id, refunded FROM orders WHERE refunded") == [(1042, 20)]
        assert await two.said() == ["Refund my kettle to [card].", "Any news?", "You get 20 euros."]
        assert (await two.history())["agentId"] == "billing"
        prompts = [each.json["messages"][0]["content"] for each in model.requests]
        assert all("kitchen shop" in prompt and "customer ada" in prompt for prompt in prompts)

        assert sql("SELECT shop, count(*) FROM charges WHERE amount > 0 GROUP BY shop") == [("kitchen", 5)]
        sql("INSERT INTO charges VALUES ('much', 'kitchen', 1e6)")
        assert (await two.run("messages", {"input": "Hi"}))[-1]["reason"] == "no_credits"
        assert (await two.run("messages", {"input": "Hi"}, headers=signed_in("bob:builder")))[-1][
            "text"
        ] == "Hello Bob."
