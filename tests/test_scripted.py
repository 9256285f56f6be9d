"""Mistakes in a script."""

import pytest

import nessi
from nessi.testing import Scripted


@pytest.mark.parametrize("reply", [{"n": 1}, 1, ["text", None], lambda request: None])
async def test_a_reply_that_no_model_could_write_says_how_to_script_an_output(reply):
    with pytest.raises(nessi.LoopError, match=r"Scripted cannot reply with .* JSON text"):
        await nessi.Agent(Scripted(reply), output=int).run("Count.")


def test_a_call_takes_a_name_and_not_the_function():
    with pytest.raises(TypeError, match="the tool's name"):
        Scripted.call(print)
