import os


def new_id() -> str:
    return os.urandom(12).hex()
