"""Customer support for two shops: triage and specialists, refunds that a manager approves, redaction and budgets.

    pip install ".[web]" fastapi
    NESSI_MODEL=ollama:llama3.1 uvicorn examples.support_bot:app --workers 2 --timeout-graceful-shutdown 5

Open http://127.0.0.1:8000/, sign in as ada with the password lovelace, and ask for a refund of order 1042.
In a private window, sign in as kim with the password manager, and lower the amount before you approve it.
Orders, budgets and conversations are files in the current folder, so you can restart the server at any point.
"""

import os
import re
import secrets
import sqlite3
from contextlib import closing
from typing import Any

from fastapi import HTTPException, Request
from fastapi.security import HTTPBasic

import nessi
from nessi.stores import SQLite
from nessi.web import Action, App

MODEL = nessi.ai.provider(os.environ.get("NESSI_MODEL", "ollama:llama3.1"))
# These stand in for the application's own users and data.
PASSWORDS = {"ada": "lovelace", "bob": "builder", "kim": "manager", "lee": "foreman"}
SHOPS = {"ada": "kitchen", "kim": "kitchen", "bob": "tools", "lee": "tools"}
MANAGERS = {"kitchen": "kim", "tools": "lee"}


def sql(statement: str, *values: object) -> list[dict[str, Any]]:
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(statement, values)]


sql("CREATE TABLE IF NOT EXISTS charges (id PRIMARY KEY, shop, amount)")
sql("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, item, euros, refunded)")
sql("INSERT OR IGNORE INTO orders VALUES (1042, 'ada', 'Kettle', 49, 0), (2001, 'bob', 'Hammer', 18, 0)")


def orders(ctx: nessi.ToolContext[str]) -> list[dict[str, Any]]:
    """List the customer's orders."""
    return sql("SELECT id, item, euros, refunded FROM orders WHERE customer = ?", ctx.deps)


@nessi.tool(needs_approval=True, approver="manager")
def refund(order: int, euros: int, ctx: nessi.ToolContext[str]) -> str:
    """Refund one of the customer's orders, in full or in part."""
    update = """UPDATE orders SET refunded = refunded + ?
        WHERE id = ? AND customer = ? AND ? BETWEEN 1 AND euros - refunded RETURNING id"""
    if not sql(update, euros, order, ctx.deps, euros):  # the customer comes from the sign-in, not the model
        raise nessi.ToolError(f"This customer has no order {order} with {euros} euros left to refund.")
    return f"Refunded {euros} euros."


class HideCards(nessi.Middleware[str]):
    def input(self, ctx: nessi.LoopContext[str], message: nessi.UserMessage) -> nessi.UserMessage:
        files = [part for part in message.content if isinstance(part, nessi.File)]
        return nessi.UserMessage([re.sub(r"\d(?:[ -]?\d){12,18}", "[card]", message.text), *files])


class ShopBudget:
    """A million tokens for each shop. It is in the database, so that all workers share it."""

    def __init__(self, request: Request, user: str) -> None:
        self.shop = SHOPS[user]

    def remaining(self) -> float:
        return 1e6 - float(sql("SELECT total(amount) n FROM charges WHERE shop = ?", self.shop)[0]["n"])

    def deduct(self, amount: float, request_id: str) -> None:
        sql("INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", request_id, self.shop, amount)


def agent(id: str, job: str, **options: Any) -> nessi.Agent[str]:
    def prompt(ctx: nessi.LoopContext[str]) -> str:
        return f"You work for the {SHOPS[ctx.deps]} shop, and help its customer {ctx.deps}. Your job: {job}"

    return nessi.Agent(MODEL, agent_id=id, description=job, system_prompt=prompt, **options)


clerk = agent("clerk", "Look an order up, and refund it.", tools=[orders, refund])
billing = agent("billing", "Orders and payments. Refunds go to the clerk.", tools=[orders, clerk.as_tool()])
technical = agent("technical", "Help with a product that does not work.", tools=[orders])
triage = agent("triage", "Hand over to a specialist.", team=[billing, technical], middleware=[HideCards()])


async def signed_in(request: Request) -> str:
    given = await HTTPBasic()(request)
    password = PASSWORDS.get(given.username) if given else None
    if not (given and password and secrets.compare_digest(given.password.encode(), password.encode())):
        raise HTTPException(401, "Wrong name or password.", {"www-authenticate": "Basic"})
    return given.username


def manages(request: Request, user: str, action: Action) -> bool:
    return user == MANAGERS[SHOPS[action.owner]] and user != action.owner


database = SQLite("conversations.db")
app = App(triage, database, user=signed_in, deps=lambda _, user: user, credits=ShopBudget, may_answer=manages)
