"""A typed value. Its fields have defaults, so that a client which validates partial values can show them."""

from pydantic import BaseModel


class Row(BaseModel):
    city: str = ""
    days: int = 0
    outlook: str = ""


class Table(BaseModel):
    rows: list[Row] = []
    counts: str = ""
