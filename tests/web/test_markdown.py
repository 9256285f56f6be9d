"""The trees that the page gets for Markdown."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from nessi import Agent
from nessi.testing import Scripted
from tests.web.harness import served


@pytest.fixture
async def client(database):
    async with served(Agent(Scripted()), database) as client:
        yield client


async def trees(client, *texts):
    async with await client.open("POST", "markdown", texts) as response:
        return await response.json()


def outline(nodes):
    return "".join(node if isinstance(node, str) else f"<{node[0]}>{outline(node[2:])}</>" for node in nodes)


def words(nodes):
    return "".join(node if isinstance(node, str) else words(node[2:]) for node in nodes)


async def test_maths_and_names_lose_no_sign(client):
    texts = [
        *("2*3*4", "3*x**2 + 2*x**3", "a*b*c", "(a+b)*(c+d)*(e+f)", "2*π*r", "x**-1 + y**-1", "2 * 3 * 4"),
        *("2*(3+4)*5*(1+2)", "z^*, w^*, v", "f(*args, **kwargs)", "src/**/*.py and lib/**/*.js"),
        *("__init__.py", "if __name__ == '__main__'", "a.__dict__ and b.__class__", "snake_case_name"),
        *(r"\(\frac{a}{b}\)", r"\[ \{x\}_1 * y_2 * \, z \]", r"$\{a\}_{1} *b* c_{2}$", "about ~5 to ~10"),
        *("$$\nx^2\n- 3x\n$$", "\\[\na\n=\nb \\\\\n+ c\n\\]", "So: $$\na\n\n- b\n$$", "$$\nx\n- cut \\{ off"),
        *("So\n$$a\n- b$$", "\\begin{align*}\na &= b \\\\\n- c\n\\end{align*}"),
    ]
    shown = [words(tree["blocks"]) for tree in await trees(client, *texts)]
    assert [each.replace("\n", "") for each in shown] == [each.replace("\n", "") for each in texts]


async def test_marks_that_are_meant_still_work(client):
    expected = {
        "*a* _b_ **c** ~~d~~ `<e>`": "<p><em>a</> <em>b</> <strong>c</> <s>d</> <code><e></></>",
        "**2*3*4** and **A**pple (*b*)": "<p><strong>2*3*4</> and <strong>A</>pple (<em>b</>)</>",
        "这是**重点**内容": "<p>这是<strong>重点</>内容</>",
        "From $5 **up** to $10, **$1**-**$2**": "<p>From $5 <strong>up</> to $10, <strong>$1</>-<strong>$2</></>",
        "`$$` is the pid\n\n- and `$$` again": "<p><code>$$</> is the pid</><ul><li><p>and <code>$$</> again</></></>",
        "Price: $$\n\n- cheap": "<p>Price: $$</><ul><li><p>cheap</></></>",
        "- $$\n  a\n  - b\n  $$\n- c": "<ul><li><p><span>$$\na\n- b\n$$</></></><li><p>c</></></>",
        "\\*a\\* **open": "<p>*a* **open</>",
        "<b>a</b> [b](javascript:c) main.py": "<p><b>a</b> [b](javascript:c) main.py</>",
        "![a](https://example.com/a.png) www.example.com": "<p><a>a</> <a>www.example.com</></>",
    }
    shown = [outline(tree["blocks"]) for tree in await trees(client, *expected)]
    assert shown == list(expected.values())


@pytest.mark.parametrize("mark", ["[", "*a ", "> ", "- ", "`", "[a](", "$$ ", "\\(", "$a ", "\\[\n", "![["])
async def test_a_tangled_text_is_given_whole_or_left_as_it_is(client, mark):
    (tree,) = await trees(client, "x\n\n" + mark * 5000 + " end")
    assert tree is None or "end" in str(tree["blocks"])


async def test_it_needs_a_sign_in_and_has_a_limit(client):
    assert await client.status("POST", "markdown", ["a"], headers={"x-user": ""}) == 401
    assert await client.status("POST", "markdown", ["a" * 250_001]) == 413
    assert await client.status("POST", "markdown", {"text": "a"}) == 400


@pytest.mark.parametrize(
    "text",
    [
        f"[a]: https://example.com/{'a' * 10_000}\n\n{'[a] ' * 2000}",
        f"[a]: https://example.com/{'a' * 10_000}\n\n{'![a] ' * 2000}",
        f"{'|' * 121}\n{'|-' * 120}|\n" + "a\n" * 300,
    ],
    ids=["links", "images", "cells"],
)
async def test_a_text_whose_tree_would_be_far_larger_is_left_as_it_is(client, text):
    large, small = await trees(client, text, "a|b\n-|-\nc\n\n[d] [d]\n\n[d]: https://example.com")
    assert (large is None, words(small["blocks"])) == (True, "abcd d")


async def test_one_user_takes_one_thread_at_a_time(client):
    jobs, overlaps = [], []

    class Threads(ThreadPoolExecutor):
        def submit(self, *work):
            overlaps.append(sum(not job.done() for job in jobs))
            jobs.append(super().submit(*work))
            return jobs[-1]

    asyncio.get_running_loop().set_default_executor(Threads())
    await asyncio.gather(*(trees(client, "*a* " * 5000) for _ in range(4)))
    assert overlaps == [0] * 4
