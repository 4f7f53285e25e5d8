"""Lets a test say which process ran it."""

import json
import os

LOG = ""
HEAD = ""
IS_HEAD = __file__.startswith(HEAD)
COLLECTED_IN = os.getpid()


def note(name):
    process = {"pid": os.getpid(), "collected_in": COLLECTED_IN, "is_fork": os.getpid() != COLLECTED_IN}
    with open(LOG, "a") as log:
        print(
            json.dumps({"name": name, "side": "head" if IS_HEAD else "base", "hash": hash("text"), **process}), file=log
        )
