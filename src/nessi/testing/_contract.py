"""What every store must do. Each check works on conversations of its own, and raises `AssertionError`."""

import asyncio
import reprlib
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import nessi
from nessi import Agent, ApprovalResponse, Record, SessionBusy, Store
from nessi.ai import Request
from nessi.records import Steered

from ._scripted import Scripted

type Opener = Callable[[str], Store]
type Check = Callable[[Opener], Awaitable[None]]

STORE_CHECKS: list[Check] = []
"""The separate checks of `check_store`, to parametrise a test with. Call one as `await check(open_store)`."""

_AWKWARD_TEXT = "NUL \0 \\u0000 \\ ' \" %s $1 \r\n \x1e \u2028 \ufeff é 😀"


async def check_store(open_store: Opener) -> None:
    """Check that a store of your own does what nessi relies on. The first failing check raises.

    Args:
        open_store: A function from a conversation's id to its store. A new id must give an empty store.
    """
    for check in STORE_CHECKS:
        try:
            await check(open_store)
        except Exception as error:
            error.add_note(f"In the store check {check.__name__}.")
            raise


def _check(check: Check) -> Check:
    STORE_CHECKS.append(check)
    return check


@_check
async def records_come_back_in_order_from_any_position(open_store: Opener) -> None:
    id, records = _new_id(), _records(*map(str, range(120)))
    _expect("A new log", list(await open_store(id).load(0)), [])
    for start, end in ((0, 1), (1, 3), (3, 120)):
        await open_store(id).append(records[start:end], start)
    for after in (0, 1, 9, 119, 120, 121):
        _expect(f"load({after})", list(await open_store(id).load(after)), records[after:])


@_check
async def an_append_at_another_length_raises_and_adds_nothing(open_store: Opener) -> None:
    store, kept = open_store(_new_id()), _records("a", "b")
    _expect("Success of an append at 1 to an empty log", await _appends(store, _records("x"), 1), False)
    await store.append(kept, 0)
    for length in (0, 1, 3):
        added = await _appends(store, _records("x", "y", "z"), length)
        _expect(f"Success of an append at {length} to a log of 2", added, False)
    _expect("The log after refused appends", list(await store.load(0)), kept)


@_check
async def one_of_racing_appends_wins_whole(open_store: Opener) -> None:
    id = _new_id()
    kept: list[Record] = []
    for turn in range(8):
        rivals = [_records(*[f"{turn} {rival}"] * (1 + rival % 3)) for rival in range(8)]
        won = await asyncio.gather(*(_appends(open_store(id), records, len(kept)) for records in rivals))
        _expect("The number of racing appends that succeeded", sum(won), 1)
        kept += rivals[won.index(True)]
        _expect("The log after a race", list(await open_store(id).load(0)), kept)


@_check
async def similar_and_odd_ids_are_separate_conversations(open_store: Opener) -> None:
    endings = ["", "a", "A", "a ", "a/../a", "%", "_", "'; --", "é", "e\u0301", "😀", "\n", "x" * 500]
    endings += ["\0", "\\x00", "\ud800", "\udc00", "\ufffd", "?"]
    start = _new_id()
    for ending in endings:
        await open_store(start + ending).append(_records(ascii(ending)), 0)
    for ending in endings:
        loaded = await open_store(start + ending).load(0)
        _expect(f"The log whose id ends in {ending!a}", list(loaded), _records(ascii(ending)))
    stores = [open_store(start + ending) for ending in endings]
    _expect("The number of keys", len({store.key for store in stores}), len(endings))


@_check
async def nul_and_other_awkward_data_are_kept(open_store: Opener) -> None:
    result = {_AWKWARD_TEXT: [_AWKWARD_TEXT, 2**63 + 1, 1.0, 1e300, None], "z": 1, "a": {}}
    # As JSON, since the order of keys and the form of numbers reach the model too.
    _expect("The result", nessi.to_json(await _stored_result(open_store, result)), nessi.to_json(result))


@_check
async def lone_surrogates_are_replaced(open_store: Opener) -> None:
    _expect("The result", await _stored_result(open_store, {"\udc00": "a\ud800b"}), {"\ufffd": "a\ufffdb"})


@_check
async def a_result_of_ten_megabytes_is_kept(open_store: Opener) -> None:
    result = "".join(f"{number:09}é" for number in range(1_000_000))
    _expect("The result", await _stored_result(open_store, result), result)


@_check
async def a_loop_sees_what_other_store_objects_wrote(open_store: Opener) -> None:
    id, provider = _new_id(), Scripted("1", "2", "3")
    first = open_store(id)
    for store, text in ((first, "a"), (open_store(id), "b"), (first, "c")):
        await Agent(provider).run(text, store=store)
    _expect("The last request", _texts(provider.requests[-1].messages), ["a", "1", "b", "2", "c"])


@_check
async def state_shows_a_paused_loop_and_racing_approvals_run_its_call_once(open_store: Opener) -> None:
    id, paid = _new_id(), []

    @nessi.tool(needs_approval=True)
    async def pay() -> None:
        paid.append(True)

    async def approve(call_id: str) -> None:
        loop = Agent(Scripted("Paid."), tools=[pay]).run(store=open_store(id))
        loop.push(ApprovalResponse(call_id, True))
        with suppress(SessionBusy, nessi.LoopError):
            await loop

    _expect("The state of a new conversation", await open_store(id).state(), nessi.State(False, []))
    end = await Agent(Scripted(Scripted.call("pay")), tools=[pay]).run("Pay.", store=open_store(id))
    _expect("The calls that wait", [request.name for request in end.pending], ["pay"])
    _expect("The paused state", await open_store(id).state(), nessi.State(False, end.pending, end.loop_id))
    await asyncio.gather(*(approve(end.pending[0].call_id) for _ in range(8)))
    _expect("The number of runs of the tool", len(paid), 1)
    _expect("The last state", await open_store(id).state(), nessi.State(False, [], end.loop_id))
    if _shows_loops(open_store):  # otherwise a rival can take the running call for one that crashed
        _expect("The history", _texts(await open_store(id).messages()), ["Pay.", "", None, "Paid."])


@_check
async def a_running_loop_keeps_others_out(open_store: Opener) -> None:
    id, asked, may_answer = _new_id(), asyncio.Event(), asyncio.Event()

    async def answer(request: Request) -> str:
        asked.set()
        await may_answer.wait()
        return "First."

    store = open_store(id)
    rival = open_store(id) if _shows_loops(open_store) else store
    loop = asyncio.Task(Agent(Scripted(answer)).run("One.", store=store).result())
    loop.add_done_callback(lambda _: asked.set())
    try:
        await asked.wait()
        _expect("state().running during a loop", (await rival.state()).running, True)
        await _expect_busy("A second loop", Agent(Scripted("Second.")).run("Two.", store=rival))
        await _expect_busy("rewind() during a loop", rival.rewind("any"))
    finally:
        may_answer.set()
        await loop
    _expect("state().running after the loop", (await rival.state()).running, False)
    _expect("The history", _texts(await rival.messages()), ["One.", "First."])


@_check
async def a_claim_excludes_others_until_it_is_left(open_store: Opener) -> None:
    id = _new_id()
    if not _has_claim(open_store(id)):
        return

    async def claim(id: str) -> None:
        async with open_store(id).claim():
            pass

    with suppress(InterruptedError):
        async with open_store(id).claim():
            for _ in range(2):  # a refused claim must not free it
                await _expect_busy("A second claim", claim(id))
            _expect("is_claimed() during a claim", await open_store(id).is_claimed(), True)
            await claim(_new_id())
            raise InterruptedError
    _expect("is_claimed() after a claim", await open_store(id).is_claimed(), False)
    await claim(id)


@_check
async def rewind_takes_loops_back_and_deletes_no_record(open_store: Opener) -> None:
    id, agent = _new_id(), Agent(Scripted("1", "2", "3"))
    await agent.run("a", store=open_store(id))
    second = await agent.run("b", store=open_store(id))
    before = list(await open_store(id).load(0))
    await open_store(id).rewind(second.loop_id or "")
    await agent.run("c", store=open_store(id))
    _expect("The history", _texts(await open_store(id).messages()), ["a", "1", "c", "3"])
    _expect("The start of the log", list(await open_store(id).load(0))[: len(before)], before)


@_check
async def a_mailbox_keeps_its_letters_in_order_and_the_first_of_an_id(open_store: Opener) -> None:
    id = _new_id()
    store = open_store(id)
    await store.append(_records("a"), 0)
    box, other = store.mailbox("inbox"), (open_store(id) if _has_mailbox(store) else store).mailbox("inbox")
    bodies = [b"\0\xff", b"", b"c" * 100_000]
    numbers = [await box.post(str(place), body) or 0 for place, body in enumerate(bodies)]
    _expect("A post under an id that waits", await other.post("0", b"rival"), None)
    _expect("The letters", list(await other.read()), list(zip(numbers, bodies, strict=True)))
    _expect("The letters after the second", list(await other.read(numbers[1])), [(numbers[2], bodies[2])])
    _expect("The letters of another mailbox", list(await store.mailbox("other").read()), [])
    _expect(
        "The letters of another conversation", list(await open_store(_new_id()).mailbox("inbox").read()), []
    )
    await other.remove(numbers)
    _expect("Whether numbers rise", (await box.post("0", b"again") or 0) > numbers[2], True)
    _expect("The letters after a removal", [each.body for each in await box.read()], [b"again"])


@_check
async def the_inbox_rings_before_the_next_append_returns(open_store: Opener) -> None:
    id, rings = _new_id(), list[None]()
    store = open_store(id)
    await store.append(_records("a"), 0)
    unwatch = store.mailbox("inbox").watch(lambda: rings.append(None))
    try:
        await (open_store(id) if _has_mailbox(store) else store).mailbox("inbox").post("id", b"body")
        await store.append(_records("b"), 1)
        _expect("Whether the inbox has rung", bool(rings), True)
    finally:
        unwatch()


async def _stored_result(open_store: Opener, result: object) -> object:
    async def fetch() -> object:
        return result

    id = _new_id()
    await Agent(Scripted(Scripted.call("fetch"), "Done."), tools=[fetch]).run("Fetch.", store=open_store(id))
    return _texts(await open_store(id).messages())[2]


async def _appends(store: Store, records: list[Record], length: int) -> bool:
    try:
        await store.append(records, length)
    except Exception:
        return False
    return True


async def _expect_busy(what: str, attempt: Awaitable[object]) -> None:
    try:
        await attempt
    except SessionBusy:
        return
    raise AssertionError(f"{what} should raise SessionBusy.")


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what} should be {reprlib.repr(expected)}, and is {reprlib.repr(found)}.")


def _has_claim(store: Store) -> bool:
    return type(store).claim is not Store.claim


def _has_mailbox(store: Store) -> bool:
    return type(store).mailbox is not Store.mailbox


def _shows_loops(open_store: Opener) -> bool:
    """Only a claim or a key shows a running loop to another store object."""
    id = _new_id()
    one, other = open_store(id), open_store(id)
    return _has_claim(one) or one.key == other.key


def _new_id() -> str:
    return f"check-{uuid.uuid4().hex}"


def _records(*texts: str) -> list[Record]:
    return [Steered(text, at=1_800_000_000.125, writer="check") for text in texts]


def _texts(messages: Iterable[nessi.Message]) -> list[object]:
    return [each.result if isinstance(each, nessi.ToolResultMessage) else each.text for each in messages]
