"""For the tests of applications, and of stores of one's own."""

from ._contract import STORE_CHECKS, check_store
from ._recorded import Recorded
from ._scripted import Scripted

__all__ = ["STORE_CHECKS", "Recorded", "Scripted", "check_store"]
