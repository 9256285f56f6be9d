import pytest
import pytest_asyncio

import nessi
from nessi.stores import SQLite
from nessi.testing import Scripted


@pytest.fixture
async def database(tmp_path):
    async with SQLite(tmp_path / "web.db") as database:
        yield database


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @nessi.tool(needs_approval=True)
    async def refund(order: int) -> str:
        """Refund an order."""
        refunded.append(order)
        return f"Refunded order {order}."

    return refund


@pytest.fixture
def desk():
    """`desk(tool)` is an agent whose sub-agent's sub-agent calls `refund`, in any process."""

    def agent(name, call, answer, tool):
        model = Scripted(
            lambda request: call if len(request.messages) == 1 else answer,
            repeat=True,
        )
        return nessi.Agent(model, agent_id=name, tools=[tool])

    def desk(tool):
        clerk = agent("clerk", Scripted.call("refund", order=7), "Paid.", tool)
        billing = agent("billing", Scripted.call("clerk", task="Pay."), "Settled.", clerk.as_tool())
        return agent("desk", Scripted.call("billing", task="Refund."), "Done.", billing.as_tool())

    return desk


@pytest.fixture
def managed(refund):
    """The refund, which only a manager may approve."""
    return nessi.Tool(refund, approver="manager")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    from tests.web.browser import chromium

    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    from tests.web.browser import first_tab

    async with first_tab(browser) as page:
        yield page
